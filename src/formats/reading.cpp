#include <algorithm>
#include <atomic>
#include <climits>
#include <cstring>
#include <memory>
#include <mutex>
#include <optional>
#include <span>

#include "base/parallel.hpp"
#include "base/sizes.hpp"
#include "formats/checkpoint.hpp"
#include "tensor/convert.hpp"

namespace tensord::formats {
namespace {

// Small enough to share out evenly, and a multiple of every element's size.
constexpr std::uint64_t kChunkBytes = 4 * kMiB;
// More threads than this only compete for the memory bus.
constexpr unsigned kMaxThreads = 8;
// What is converted passes through this much memory, which stays in the core's cache.
constexpr std::uint64_t kScratchBytes = 96 * kKiB;
static_assert(kChunkBytes + IOV_MAX * kAlignment <= Checkpoint::kLongestPiece);

template <class Word>
void swap_each(std::span<std::byte> bytes, Word (*swapped)(Word)) {
  for (std::size_t at = 0; at < bytes.size(); at += sizeof(Word)) {
    Word word = 0;
    std::memcpy(&word, &bytes[at], sizeof word);
    word = swapped(word);
    std::memcpy(&bytes[at], &word, sizeof word);
  }
}

void swap_byte_order(std::span<std::byte> bytes, std::size_t width) {
  if (width == 2) swap_each<std::uint16_t>(bytes, [](std::uint16_t word) { return __builtin_bswap16(word); });
  if (width == 4) swap_each<std::uint32_t>(bytes, [](std::uint32_t word) { return __builtin_bswap32(word); });
  if (width == 8) swap_each<std::uint64_t>(bytes, [](std::uint64_t word) { return __builtin_bswap64(word); });
}

}  // namespace

// One reading of the data. Threads take chunks in order and a file is closed after its last, so each thread keeps about
// one file open.
class Checkpoint::Reading {
 public:
  Reading(const Checkpoint& checkpoint, const Deliver& deliver, const Progress& progress)
      : checkpoint_(checkpoint), deliver_(deliver), progress_(progress), files_(checkpoint.sources_.size()) {}

  void run() {
    for (std::size_t source = 0; source < files_.size(); ++source) plan(source);
    report(0);
    parallel_for(chunks_.size(), std::min(usable_cores(), kMaxThreads), [this](std::size_t at) { read(chunks_[at]); });
  }

 private:
  // A part of one tensor, by its place in the buffer.
  struct Piece : ByteRange {
    DType dtype;
    DType dtype_in_file;

    [[nodiscard]] bool is_converted() const { return dtype != dtype_in_file; }
    [[nodiscard]] std::uint64_t size_in_file() const {
      return is_converted() ? size() / (bits_of(dtype) / 8) * (bits_of(dtype_in_file) / 8) : size();
    }
  };

  // Consecutive bytes of one file. Unless they are converted, one system call spreads them over their places.
  struct Chunk {
    std::size_t source;
    std::uint64_t file_offset;
    std::uint64_t size = 0;
    std::uint64_t size_in_file = 0;
    std::vector<Piece> pieces;
    std::uint64_t padded_end = 0;
  };

  struct SharedFile {
    std::mutex opening;
    std::optional<InputFile> file;
    std::atomic<std::size_t> chunks_left = 0;
  };

  void plan(std::size_t index) {
    const Source& source = checkpoint_.sources_[index];
    std::uint64_t file_offset = source.data_start;
    Chunk* chunk = nullptr;
    for (std::size_t at = source.first_tensor; at < source.end_tensor; ++at) {
      const Layout& layout = checkpoint_.tensors_[at].layout;
      const DType in_file = checkpoint_.dtypes_in_files_[at];
      const std::uint64_t unit = layout.dtype() == in_file ? 1 : layout.item_size();
      for (ByteRange rest = layout.extent(); !rest.empty();) {
        if (chunk == nullptr || chunk->size + unit > kChunkBytes || chunk->pieces.size() == IOV_MAX) {
          chunk = &chunks_.emplace_back(Chunk{index, file_offset});
          ++files_[index].chunks_left;
        }
        const std::uint64_t size = std::min(rest.size(), round_down(kChunkBytes - chunk->size, unit));
        const Piece piece{{rest.begin, rest.begin + size}, layout.dtype(), in_file};
        chunk->pieces.push_back(piece);
        chunk->size += size;
        chunk->size_in_file += piece.size_in_file();
        rest.begin += size;
        file_offset += piece.size_in_file();
        chunk->padded_end =
            rest.empty() ? std::min(round_up(rest.end, kAlignment), checkpoint_.buffer_size_) : rest.begin;
      }
    }
    total_ += file_offset - source.data_start;
  }

  static void read_converted(std::byte* place, const Piece& piece, const InputFile& file, std::uint64_t file_offset,
                             std::size_t swap_width) {
    const std::uint64_t total = piece.size_in_file();
    const auto scratch = std::make_unique_for_overwrite<std::byte[]>(std::min(total, kScratchBytes));
    for (std::uint64_t done = 0; done < total; done += kScratchBytes) {
      const std::span bytes(scratch.get(), std::min(kScratchBytes, total - done));
      file.read_scattered(file_offset + done, {{bytes.data(), bytes.size()}});
      swap_byte_order(bytes, swap_width);
      const std::uint64_t elements = bytes.size() / (bits_of(piece.dtype_in_file) / 8);
      convert({place, piece.dtype, bytes.data(), piece.dtype_in_file, elements});
      place += elements * (bits_of(piece.dtype) / 8);
    }
  }

  // `place` is where the chunk's first byte goes.
  static void fill(std::byte* place, const Chunk& chunk, const InputFile& file, std::size_t swap_width) {
    const std::uint64_t first = chunk.pieces.front().begin;
    std::uint64_t file_offset = chunk.file_offset;
    for (auto piece = chunk.pieces.begin(); piece != chunk.pieces.end();) {
      const std::uint64_t start = file_offset;
      std::vector<iovec> places;
      for (; piece != chunk.pieces.end() && !piece->is_converted(); file_offset += piece++->size())
        places.push_back({place + (piece->begin - first), piece->size()});
      if (!places.empty()) {
        file.read_scattered(start, std::move(places));
        continue;
      }
      read_converted(place + (piece->begin - first), *piece, file, start, swap_width);
      file_offset += piece++->size_in_file();
    }
    for (std::size_t at = 0; at < chunk.pieces.size(); ++at) {
      const Piece& piece = chunk.pieces[at];
      const std::uint64_t next = at + 1 < chunk.pieces.size() ? chunk.pieces[at + 1].begin : chunk.padded_end;
      if (!piece.is_converted()) swap_byte_order({place + (piece.begin - first), piece.size()}, swap_width);
      std::fill(place + (piece.end - first), place + (next - first), std::byte{0});
    }
  }

  void read(const Chunk& chunk) {
    const Source& source = checkpoint_.sources_[chunk.source];
    SharedFile& shared = files_[chunk.source];
    if (const std::scoped_lock lock(shared.opening); !shared.file) shared.file.emplace(source.path, source.stamp);

    deliver_({chunk.pieces.front().begin, chunk.padded_end},
             [&](std::byte* place) { fill(place, chunk, *shared.file, source.swap_width); });
    if (--shared.chunks_left == 0) {
      shared.file->require_unchanged();
      shared.file.reset();
    }
    report(chunk.size_in_file);
  }

  void report(std::uint64_t bytes) {
    if (!progress_) return;
    const std::scoped_lock lock(reporting_);
    if (cancelled_) return;
    done_ += bytes;
    cancelled_ = true;  // It stays so if the call throws.
    progress_(done_, total_);
    cancelled_ = false;
  }

  const Checkpoint& checkpoint_;
  const Deliver& deliver_;
  const Progress& progress_;
  std::vector<SharedFile> files_;
  std::vector<Chunk> chunks_;
  std::uint64_t total_ = 0;

  std::mutex reporting_;
  std::uint64_t done_ = 0;
  bool cancelled_ = false;
};

void Checkpoint::read_into(std::byte* buffer, const Progress& progress) const {
  read_in_pieces([buffer](ByteRange range, const auto& fill) { fill(buffer + range.begin); }, progress);
}

void Checkpoint::read_in_pieces(const Deliver& deliver, const Progress& progress) const {
  Reading(*this, deliver, progress).run();
}

}  // namespace tensord::formats
