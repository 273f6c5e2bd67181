#include "tensor/strided_copy.hpp"

#include <algorithm>
#include <cstdlib>

#include "base/parallel.hpp"
#include "base/sizes.hpp"
#include "tensor/transpose.hpp"

namespace tensord {

StridedCopy::StridedCopy(const Layout& to, const Layout& from, InstructionSet set)
    : block_(to.item_size()),
      to_offset_(static_cast<std::int64_t>(to.offset())),
      from_offset_(static_cast<std::int64_t>(from.offset())),
      bytes_(to.nbytes()),
      set_(set) {
  add_axes(to, from);
  is_divisible_ = writes_each_byte_once();
  choose_plane();
}

// The destination is written in the order of its addresses.
void StridedCopy::add_axes(const Layout& to, const Layout& from) {
  std::size_t end = count_;
  for (std::size_t axis = 0; axis < to.rank(); ++axis) {
    if (to.shape()[axis] == 1) continue;
    CopyAxis& added = axes_[end++] = {to.shape()[axis], to.strides()[axis], from.strides()[axis]};
    if (added.to_stride < 0) reverse(added);
  }
  std::sort(axes_.begin() + count_, axes_.begin() + end,
            [](const CopyAxis& a, const CopyAxis& b) { return a.to_stride > b.to_stride; });

  for (std::size_t at = count_; at < end; ++at) {
    const CopyAxis inner = axes_[at];
    CopyAxis& outer = axes_[count_ - 1];
    if (outer.extent > 1 && outer.to_stride == inner.extent * inner.to_stride &&
        outer.from_stride == inner.extent * inner.from_stride) {
      outer = {outer.extent * inner.extent, inner.to_stride, inner.from_stride};
    } else {
      axes_[count_++] = inner;
    }
  }
  if (const CopyAxis& inner = axes_[count_ - 1]; inner.to_stride == block_ && inner.from_stride == block_) {
    block_ *= inner.extent;
    --count_;
  }
}

void StridedCopy::reverse(CopyAxis& axis) {
  to_offset_ += (axis.extent - 1) * axis.to_stride;
  from_offset_ += (axis.extent - 1) * axis.from_stride;
  axis = {axis.extent, -axis.to_stride, -axis.from_stride};
}

bool StridedCopy::writes_each_byte_once() const {
  std::int64_t span = block_;
  for (std::size_t at = count_ - 1; at >= 2; --at) {
    if (axes_[at].to_stride < span) return false;
    span += (axes_[at].extent - 1) * axes_[at].to_stride;
  }
  return true;
}

void StridedCopy::choose_plane() {
  // Below this, planning a shuffle takes longer than it saves.
  constexpr std::int64_t kFewestShuffledBlocks = 2048;
  if (count_ == 2) return;
  const std::size_t inner = count_ - 1;
  // The axis along which the source is densest belongs into the plane, so that both sides stay in the cache.
  std::size_t densest = inner;
  for (std::size_t at = 2; at < inner; ++at) {
    if (axes_[at].from_stride != 0 && std::abs(axes_[at].from_stride) < std::abs(axes_[densest].from_stride))
      densest = at;
  }
  const bool may_shuffle = is_divisible_ && static_cast<std::int64_t>(bytes_) / block_ >= kFewestShuffledBlocks;
  // The channels are innermost in the source, or in the destination.
  if (may_shuffle && ((densest != inner && try_shuffle(densest, inner)) || try_shuffle(inner, inner - 1))) return;
  if (densest == inner) {
    if (may_shuffle) std::ignore = try_shuffle(0, inner);
    return;
  }
  if (axes_[densest].from_stride < 0) reverse(axes_[densest]);
  move_inside(densest, inner);
}

bool StridedCopy::try_shuffle(std::size_t rows, std::size_t columns) {
  // Calling the kernel for a shorter row takes longer than it saves.
  constexpr std::int64_t kFewestColumns = 16;
  if (axes_[columns].extent < kFewestColumns) return false;
  shuffle_ = Shuffle::plan({axes_[rows], axes_[columns], block_}, set_);
  if (shuffle_) move_inside(rows, columns);
  return shuffle_.has_value();
}

void StridedCopy::move_inside(std::size_t rows, std::size_t columns) {
  const auto move_last = [&](std::size_t at) {
    std::rotate(axes_.begin() + at, axes_.begin() + at + 1, axes_.begin() + count_);
  };
  move_last(rows);
  move_last(columns > rows ? columns - 1 : columns);
}

void StridedCopy::run(std::byte* to_buffer, const std::byte* from_buffer) const {
  // On a busy machine, waiting for a thread can cost a time slice. More threads only compete for the memory bus.
  constexpr std::uint64_t kBytesForEachThread = 8 * kMiB;
  constexpr std::uint64_t kMostThreads = 8;
  const std::uint64_t wanted = is_divisible_ ? std::min(bytes_ / kBytesForEachThread, kMostThreads) : 1;
  const unsigned threads = wanted > 1 ? std::min(static_cast<unsigned>(wanted), usable_cores()) : 1;
  if (threads == 1) return run_here(to_buffer, from_buffer);
  run_on_threads(to_buffer, from_buffer, threads);
}

// One axis is cut into more pieces than there are threads, because some of them start late.
void StridedCopy::run_on_threads(std::byte* to_buffer, const std::byte* from_buffer, unsigned threads) const {
  // A plane is cut between tiles. A shuffle has fewer rows than this, so they stay together.
  constexpr std::int64_t kTile = 128;
  const std::int64_t pieces = std::int64_t{8} * threads;
  const auto grain_of = [&](std::size_t axis) { return axis + 2 < count_ || block_ >= kTile ? 1 : kTile; };
  const auto pieces_of = [&](std::size_t axis) { return std::min(axes_[axis].extent / grain_of(axis), pieces); };
  std::size_t cut = 0;
  for (std::size_t axis = 1; axis < count_; ++axis) {
    if (pieces_of(axis) > pieces_of(cut)) cut = axis;
  }
  const CopyAxis whole = axes_[cut];
  const auto length = static_cast<std::int64_t>(round_up((whole.extent + pieces - 1) / pieces, grain_of(cut)));
  parallel_for((whole.extent + length - 1) / length, threads, [&](std::size_t index) {
    const std::int64_t first = static_cast<std::int64_t>(index) * length;
    StridedCopy piece = *this;
    piece.axes_[cut].extent = std::min(length, whole.extent - first);
    piece.to_offset_ += first * whole.to_stride;
    piece.from_offset_ += first * whole.from_stride;
    piece.run_here(to_buffer, from_buffer);
  });
}

void StridedCopy::run_here(std::byte* to_buffer, const std::byte* from_buffer) const {
  Transposer transposer(set_, streams());
  run_from(0, to_buffer + to_offset_, from_buffer + from_offset_, transposer);
  if (streams()) finish_streaming();
}

void StridedCopy::run_from(std::size_t depth, std::byte* to, const std::byte* from, Transposer& transposer) const {
  if (depth + 2 < count_) {
    const CopyAxis& axis = axes_[depth];
    for (std::int64_t index = 0; index < axis.extent; ++index)
      run_from(depth + 1, to + index * axis.to_stride, from + index * axis.from_stride, transposer);
  } else if (shuffle_) {
    shuffle_->copy(to, from, plane(), streams());
  } else if (Transposer::suits(plane())) {
    transposer.copy(to, from, plane());
  } else {
    copy_blocks(to, from, plane(), streams());
  }
}

}  // namespace tensord
