#include "tensor/vectors.hpp"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include <algorithm>
#include <cstring>

namespace tensord {

#if defined(__x86_64__)

InstructionSet best_instruction_set() {
  return __builtin_cpu_supports("avx2") ? InstructionSet::avx2 : InstructionSet::baseline;
}

// NOLINTBEGIN(portability-simd-intrinsics)
void stream_bytes(std::byte* to, const std::byte* from, std::size_t size, std::int64_t ahead) {
  // Streaming a part of a cache line is slow.
  constexpr std::size_t kLine = 64;
  std::size_t done = std::min(size, -reinterpret_cast<std::uintptr_t>(to) % kLine);
  if (done != 0) std::memcpy(to, from, done);
  for (; size - done >= kLine; done += kLine) {
    prefetch(from + done, ahead);
#pragma GCC unroll 4
    for (std::size_t part = 0; part < kLine; part += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + done + part),
                       _mm_loadu_si128(reinterpret_cast<const __m128i_u*>(from + done + part)));
    }
  }
  if (done != size) std::memcpy(to + done, from + done, size - done);
}

void finish_streaming() { _mm_sfence(); }
// NOLINTEND(portability-simd-intrinsics)

#else

InstructionSet best_instruction_set() { return InstructionSet::baseline; }
void stream_bytes(std::byte* to, const std::byte* from, std::size_t size, std::int64_t /*ahead*/) {
  std::memcpy(to, from, size);
}
void finish_streaming() {}

#endif

}  // namespace tensord
