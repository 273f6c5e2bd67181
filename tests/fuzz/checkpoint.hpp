#pragma once

#include <memory>

#include "formats/checkpoint.hpp"
#include "formats/recognize.hpp"
#include "fuzz/harness.hpp"

// Opening a file that has just been written waits for the clock's next tick, which would be most of the fuzzer's time.
// NOLINTNEXTLINE(misc-definitions-in-headers): each fuzzer has one source.
extern "C" int __wrap_nanosleep(const timespec* /*pause*/, timespec* /*left*/) { return 0; }

namespace tensord::fuzz {

// Loads the bytes as a file, if they have this format.
inline void load(std::string_view bytes, formats::Format format) {
  const Fd file = file_with(bytes);
  if (formats::recognize(formats::InputFile(path_of(file))) != format) return;
  const formats::Checkpoint checkpoint(path_of(file));
  const auto buffer = std::make_unique<std::byte[]>(checkpoint.buffer_size());
  checkpoint.read_into(buffer.get(), {});
  std::uint64_t total = 0;
  for (const formats::StoredTensor& tensor : checkpoint.tensors()) {
    INSIST(tensor.layout.extent().end <= checkpoint.buffer_size());
    total += tensor.layout.nbytes();
  }
  INSIST(total < bytes.size());
}

}  // namespace tensord::fuzz
