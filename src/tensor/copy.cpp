#include "tensor/copy.hpp"

#include <algorithm>
#include <cstring>
#include <memory>

#include "base/parallel.hpp"
#include "base/sizes.hpp"
#include "tensor/strided_copy.hpp"
#include "tensor/vectors.hpp"

namespace tensord {
namespace {

ByteRange addresses(const std::byte* buffer, const Layout& layout) {
  const auto base = reinterpret_cast<std::uintptr_t>(buffer);
  return {base + layout.extent().begin, base + layout.extent().end};
}

}  // namespace

void copy_bytes(std::byte* to, const std::byte* from, std::uint64_t size) {
  // One core cannot use all of the memory's bandwidth. A piece is long enough to be worth starting a thread.
  constexpr std::uint64_t kShortestPiece = 16 * kMiB;
  constexpr std::uint64_t kMostPieces = 4;
  const std::uint64_t distance = to < from ? from - to : to - from;
  if (size < 2 * kShortestPiece || distance < size) return static_cast<void>(std::memmove(to, from, size));
  const auto pieces =
      static_cast<unsigned>(std::min<std::uint64_t>({size / kShortestPiece, kMostPieces, usable_cores()}));
  const std::uint64_t piece = round_up(size / pieces + 1, kAlignment);
  parallel_for(pieces, pieces, [&](std::size_t index) {
    stream_bytes(to + index * piece, from + index * piece, std::min(piece, size - index * piece));
    finish_streaming();
  });
}

void copy_elements(std::byte* to_buffer, const Layout& to, const std::byte* from_buffer, const Layout& from) {
  if (to.elements() == 0) return;
  if (to.contiguous() && from.contiguous()) {
    copy_bytes(to_buffer + to.offset(), from_buffer + from.offset(), to.nbytes());
  } else if (addresses(to_buffer, to).overlaps(addresses(from_buffer, from))) {
    const Layout dense(from.dtype(), from.shape());
    const auto staging = std::make_unique_for_overwrite<std::byte[]>(dense.nbytes());
    copy_elements(staging.get(), dense, from_buffer, from);
    copy_elements(to_buffer, to, staging.get(), dense);
  } else {
    StridedCopy(to, from, best_instruction_set()).run(to_buffer, from_buffer);
  }
}

}  // namespace tensord
