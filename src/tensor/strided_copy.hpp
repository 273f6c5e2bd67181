#pragma once

#include <array>
#include <optional>

#include "tensor/layout.hpp"
#include "tensor/shuffle.hpp"

namespace tensord {

class Transposer;

// A copy between two layouts of one dtype and shape, which have elements and do not overlap. It orders and joins the
// loops, chooses how the innermost two are done, and shares a large copy among threads.
class StridedCopy {
 public:
  StridedCopy(const Layout& to, const Layout& from, InstructionSet set);

  // The layouts' offsets count from these.
  void run(std::byte* to_buffer, const std::byte* from_buffer) const;

 private:
  void add_axes(const Layout& to, const Layout& from);
  void choose_plane();
  [[nodiscard]] bool try_shuffle(std::size_t rows, std::size_t columns);
  // Makes these two axes the innermost, and keeps the order of the others.
  void move_inside(std::size_t rows, std::size_t columns);
  void reverse(CopyAxis& axis);
  [[nodiscard]] bool writes_each_byte_once() const;
  [[nodiscard]] bool streams() const { return bytes_ >= kLeastStreamedBytes; }
  [[nodiscard]] CopyPlane plane() const { return {axes_[count_ - 2], axes_[count_ - 1], block_}; }

  void run_on_threads(std::byte* to_buffer, const std::byte* from_buffer, unsigned threads) const;
  void run_here(std::byte* to_buffer, const std::byte* from_buffer) const;
  void run_from(std::size_t depth, std::byte* to, const std::byte* from, Transposer& transposer) const;

  // Outermost first. The first two have one element, so that there always is a plane.
  std::array<CopyAxis, kMaxRank + 2> axes_;
  std::size_t count_ = 2;
  std::int64_t block_;
  std::int64_t to_offset_;
  std::int64_t from_offset_;
  std::uint64_t bytes_;
  InstructionSet set_;
  bool is_divisible_ = false;
  std::optional<Shuffle> shuffle_;
};

}  // namespace tensord
