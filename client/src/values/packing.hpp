#pragma once

#include "tensors/tensor_access.hpp"

namespace tensord::detail {

// Where tensors go when they are copied into one buffer. Those that share bytes, as tied weights do, still share them
// there; any other becomes contiguous.
class Packing {
 public:
  explicit Packing(std::vector<TensorState*> tensors);

  [[nodiscard]] std::uint64_t length() const { return length_; }
  // Copies the tensors, and makes each a view of the buffer.
  void move_into(const StorageRef& buffer, void* stream) const;

 private:
  // The tensors [first, end) of `tensors_`. They overlap within `addresses` or, if that is empty, are all the same
  // view.
  struct Group {
    std::size_t first = 0;
    std::size_t end = 0;
    ByteRange addresses;
    std::uint64_t offset = 0;
  };

  std::vector<TensorState*> tensors_;
  std::vector<Group> groups_;
  std::uint64_t length_ = 0;
};

}  // namespace tensord::detail
