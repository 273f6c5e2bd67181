#pragma once

#include <memory>

#include "tensor/plane.hpp"
#include "tensor/vectors.hpp"

namespace tensord {

// Copies planes whose destination is contiguous along each row and whose source is contiguous along each column, by
// transposing squares of vectors. It touches only the planes' blocks. Each thread needs its own.
class Transposer {
 public:
  [[nodiscard]] static bool suits(const CopyPlane& plane);

  // With `streams`, the caller must finish the streaming.
  Transposer(InstructionSet set, bool streams) : set_(set), streams_(streams) {}

  // The plane suits.
  void copy(std::byte* to, const std::byte* from, const CopyPlane& plane);

 private:
  InstructionSet set_;
  bool streams_;
  std::unique_ptr<std::byte[]> staging_;
};

}  // namespace tensord
