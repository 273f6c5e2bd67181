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
#include "formats/direct_reader.hpp"
#include "formats/page_cache.hpp"
#include "tensor/convert.hpp"
#include "tensor/vectors.hpp"

namespace tensord::formats {
namespace {

// Small enough to share out evenly, and a multiple of every element's size.
constexpr std::uint64_t kChunkBytes = DirectReader::kLongestPart;
// More threads than this only compete for the memory bus.
constexpr unsigned kMaxThreads = 8;
// So that the disk has work while a chunk is being copied.
constexpr unsigned kFewestThreadsForDisk = 4;
// A smaller file goes through the page cache.
constexpr std::uint64_t kLeastDirectBytes = 4 * kMiB;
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
// one file open. A chunk that is not in the page cache is read past it, so that the pool has the only copy in memory.
class Checkpoint::Reading {
 public:
  Reading(const Checkpoint& checkpoint, const Deliver& deliver, const Progress& progress)
      : checkpoint_(checkpoint), deliver_(deliver), progress_(progress), files_(checkpoint.sources_.size()) {}

  void run() {
    for (std::size_t source = 0; source < files_.size(); ++source) plan(source);
    report(0);
    const bool uses_disk = std::ranges::any_of(chunks_, &Chunk::is_uncached);
    const unsigned threads = std::clamp(usable_cores(), uses_disk ? kFewestThreadsForDisk : 1, kMaxThreads);
    parallel_for(chunks_.size(), threads, [this](std::size_t at) { read(chunks_[at]); });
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
    bool is_uncached = false;
  };

  struct SharedFile {
    std::mutex opening;
    std::optional<InputFile> file;
    Fd direct;
    bool has_uncached_chunk = false;
    std::atomic<std::size_t> chunks_left = 0;
  };

  void plan(std::size_t index) {
    const Source& source = checkpoint_.sources_[index];
    std::uint64_t file_offset = source.data_start;
    const std::size_t first_chunk = chunks_.size();
    Chunk* chunk = nullptr;
    for (std::size_t at = source.first_tensor; at < source.end_tensor; ++at) {
      const Layout& layout = checkpoint_.tensors_[at].layout;
      const DType in_file = checkpoint_.dtypes_in_files_[at];
      const std::uint64_t unit = layout.dtype() == in_file ? 1 : layout.item_size();
      const std::uint64_t unit_in_file = layout.dtype() == in_file ? 1 : bits_of(in_file) / 8;
      const auto room = [&] {
        return std::min((kChunkBytes - chunk->size) / unit, (kChunkBytes - chunk->size_in_file) / unit_in_file) * unit;
      };
      for (ByteRange rest = layout.extent(); !rest.empty();) {
        if (chunk == nullptr || room() == 0 || chunk->pieces.size() == IOV_MAX) {
          chunk = &chunks_.emplace_back(Chunk{index, file_offset});
          ++files_[index].chunks_left;
        }
        const std::uint64_t size = std::min(rest.size(), room());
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
    if (source.stamp.size >= kLeastDirectBytes) mark_uncached(index, std::span(chunks_).subspan(first_chunk));
  }

  // One page stands for its chunk. All are looked at before any is read, since reading one fetches some of the next.
  void mark_uncached(std::size_t index, std::span<Chunk> chunks) {
    const Source& source = checkpoint_.sources_[index];
    std::vector<std::uint64_t> middles;
    for (const Chunk& chunk : chunks) middles.push_back(chunk.file_offset + chunk.size_in_file / 2);
    const std::vector<bool> uncached = find_uncached(InputFile(source.path, source.stamp), middles);
    for (std::size_t at = 0; at < chunks.size(); ++at) chunks[at].is_uncached = uncached[at];
    files_[index].has_uncached_chunk = std::ranges::any_of(chunks, &Chunk::is_uncached);
  }

  [[nodiscard]] bool streams() const { return checkpoint_.buffer_size_ >= kLeastStreamedBytes; }

  void read_converted(std::byte* place, const Piece& piece, const InputFile& file, std::uint64_t file_offset,
                      std::size_t swap_width) const {
    const std::uint64_t total = piece.size_in_file();
    const auto scratch = std::make_unique_for_overwrite<std::byte[]>(std::min(total, kScratchBytes));
    for (std::uint64_t done = 0; done < total; done += kScratchBytes) {
      const std::span bytes(scratch.get(), std::min(kScratchBytes, total - done));
      file.read_scattered(file_offset + done, {{bytes.data(), bytes.size()}});
      swap_byte_order(bytes, swap_width);
      const std::uint64_t elements = bytes.size() / (bits_of(piece.dtype_in_file) / 8);
      convert({place, piece.dtype, bytes.data(), piece.dtype_in_file, elements}, streams());
      place += elements * (bits_of(piece.dtype) / 8);
    }
  }

  // `place` is where the chunk's first byte goes.
  void fill_from_file(std::byte* place, const Chunk& chunk, const InputFile& file, std::size_t swap_width) const {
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
    for (const Piece& piece : chunk.pieces) {
      if (!piece.is_converted()) swap_byte_order({place + (piece.begin - first), piece.size()}, swap_width);
    }
  }

  void fill_from_memory(std::byte* place, const Chunk& chunk, std::span<std::byte> bytes,
                        std::size_t swap_width) const {
    swap_byte_order(bytes, swap_width);
    const std::byte* from = bytes.data();
    for (const Piece& piece : chunk.pieces) {
      std::byte* const to = place + (piece.begin - chunk.pieces.front().begin);
      if (piece.is_converted()) {
        convert({to, piece.dtype, from, piece.dtype_in_file, piece.size() / (bits_of(piece.dtype) / 8)}, streams());
      } else {
        stream_bytes(to, from, piece.size());
      }
      from += piece.size_in_file();
    }
    finish_streaming();
  }

  static void zero_gaps(std::byte* place, const Chunk& chunk) {
    const std::uint64_t first = chunk.pieces.front().begin;
    for (std::size_t at = 0; at < chunk.pieces.size(); ++at) {
      const std::uint64_t next = at + 1 < chunk.pieces.size() ? chunk.pieces[at + 1].begin : chunk.padded_end;
      std::fill(place + (chunk.pieces[at].end - first), place + (next - first), std::byte{0});
    }
  }

  void read(const Chunk& chunk) {
    const Source& source = checkpoint_.sources_[chunk.source];
    SharedFile& shared = files_[chunk.source];
    if (const std::scoped_lock lock(shared.opening); !shared.file) {
      shared.file.emplace(source.path, source.stamp);
      if (shared.has_uncached_chunk) shared.direct = shared.file->open_direct();
    }

    const auto deliver = [&](const auto& fill) {
      deliver_({chunk.pieces.front().begin, chunk.padded_end}, [&](std::byte* place) {
        fill(place);
        zero_gaps(place, chunk);
      });
    };
    const bool went_direct =
        chunk.is_uncached && shared.direct &&
        direct_reader_.read(shared.direct, chunk.file_offset, chunk.size_in_file, [&](std::span<std::byte> bytes) {
          deliver([&](std::byte* place) { fill_from_memory(place, chunk, bytes, source.swap_width); });
        });
    if (!went_direct) deliver([&](std::byte* place) { fill_from_file(place, chunk, *shared.file, source.swap_width); });
    if (--shared.chunks_left == 0) {
      shared.file->require_unchanged();
      shared.file.reset();
      shared.direct.reset();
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
  DirectReader direct_reader_;

  std::mutex reporting_;
  std::uint64_t done_ = 0;
  bool cancelled_ = false;
};

bool Checkpoint::may_start_threads() const {
  return usable_cores() > 1 ||
         std::ranges::any_of(sources_, [](const Source& source) { return source.stamp.size >= kLeastDirectBytes; });
}

void Checkpoint::read_into(std::byte* buffer, const Progress& progress) const {
  read_in_pieces([buffer](ByteRange range, const auto& fill) { fill(buffer + range.begin); }, progress);
}

void Checkpoint::read_in_pieces(const Deliver& deliver, const Progress& progress) const {
  Reading(*this, deliver, progress).run();
}

}  // namespace tensord::formats
