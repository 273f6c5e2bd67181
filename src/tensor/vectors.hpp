#pragma once

#include <cstddef>
#include <cstdint>

#include "base/sizes.hpp"

// What the processor offers for moving many bytes.
namespace tensord {

// `baseline` is what every processor of the architecture has: SSE2 on x86-64, and NEON on aarch64.
enum class InstructionSet { baseline, avx2 };

// The processor has every set up to this one.
InstructionSet best_instruction_set();

// A result of this size does not stay in the caches anyway. Streaming it past them saves reading what it overwrites.
inline constexpr std::uint64_t kLeastStreamedBytes = 16 * kMiB;

// Left to itself, a processor fetches too little ahead of a loop to use the memory's bandwidth.
inline constexpr std::int64_t kReadAheadBytes = 16 * kKiB;

// Starts to fetch what lies that far from `place`. It need not exist.
inline void prefetch(const std::byte* place, std::int64_t distance) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): a pointer may not leave its object.
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(place) + distance), 0, 2);
}

// A memcpy that streams, where the processor can. `ahead` leads from each byte to one that will soon be read.
void stream_bytes(std::byte* to, const std::byte* from, std::size_t size, std::int64_t ahead = kReadAheadBytes);
// A thread that has streamed calls this before any other may look at the result.
void finish_streaming();

}  // namespace tensord
