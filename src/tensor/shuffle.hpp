#pragma once

#include <array>
#include <optional>

#include "tensor/plane.hpp"
#include "tensor/vectors.hpp"

namespace tensord {

// Copies a plane that has a few rows, such as an image's channels, by permuting the bytes of vectors. A group of
// columns is loaded as up to four vectors, and stored as up to four. That covers HWC to CHW and back, reversed or
// dropped channels, mirror images and short steps.
//
// It writes only the plane's blocks. It may read the gaps between a row's blocks, but nothing beyond the row's ends.
class Shuffle {
 public:
  static constexpr std::int64_t kVectorBytes = 16;
  static constexpr std::size_t kMostVectors = 4;

  // What is done for each group.
  struct Steps {
    // Offsets from the group's first block.
    std::array<std::int64_t, kMostVectors> loads{};
    std::array<std::int64_t, kMostVectors> stores{};
    // By store, load and byte of the store: that byte's place in the load, or 0xff if it comes from another.
    std::array<std::array<std::array<std::uint8_t, kVectorBytes>, kMostVectors>, kMostVectors> picks{};
  };
  using Kernel = void (*)(std::byte* to, const std::byte* from, CopyAxis groups, const Steps& steps, bool streams);

  // Nothing if the plane is not of that kind, or the instruction set cannot permute bytes.
  static std::optional<Shuffle> plan(const CopyPlane& plane, InstructionSet set);

  // The plane is the one that was planned, with any number of columns. With `streams`, the caller must finish the
  // streaming.
  void copy(std::byte* to, const std::byte* from, const CopyPlane& plane, bool streams) const;

 private:
  Shuffle() = default;

  Steps steps_;
  Kernel kernel_ = nullptr;
  std::int64_t group_ = 0;
  // How many columns must lie beyond a group, towards higher addresses, for its loads to stay within the rows.
  std::int64_t margin_ = 0;
};

}  // namespace tensord
