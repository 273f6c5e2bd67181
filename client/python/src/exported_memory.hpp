#pragma once

#include <tensord/tensor.hpp>

#include <map>
#include <optional>

#include "buffers/storage.hpp"
#include "threads/fork_exclusion.hpp"

namespace tensord::python {

// Notes, for as long as it lives, that another library may write a pool's host memory. An array of that library knows
// only an address, and this leads back from there to the buffer. Other tensors are not noted.
class ExportedMemory {
 public:
  // Some handle on the tensor's buffer must outlive it.
  explicit ExportedMemory(const Tensor& tensor);
  ExportedMemory(const ExportedMemory&) = delete;
  ExportedMemory& operator=(const ExportedMemory&) = delete;
  ~ExportedMemory();

  // These bytes as a tensor of uint8, or an empty handle if no noted buffer has them all.
  static Tensor at(std::uintptr_t address, std::uint64_t length);

 private:
  using ByAddress = std::multimap<std::uintptr_t, detail::Storage*>;
  static ByAddress& all(const detail::ForkExclusion& lock);

  std::optional<ByAddress::iterator> entry_;
};

// Comes before an export that torch may take. It needs the GIL.
void prepare_torch_pickling() noexcept;

}  // namespace tensord::python
