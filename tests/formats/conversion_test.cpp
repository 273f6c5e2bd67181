// Python's test_sources.py compares the values with torch's.

#include <bit>
#include <cmath>
#include <cstring>

#include "formats/files.hpp"
#include "tensor/convert.hpp"

namespace tensord::test {
namespace {

constexpr std::array kFloats{DType::float16, DType::bfloat16, DType::float32, DType::float64};

// `run` elements at a time.
std::string converted(std::string_view bytes, DType from, DType to, std::size_t run) {
  const std::size_t count = bytes.size() / (bits_of(from) / 8);
  std::string result(count * bits_of(to) / 8, '#');
  for (std::size_t at = 0; at < count; at += run) {
    convert({reinterpret_cast<std::byte*>(&result[at * bits_of(to) / 8]), to,
             reinterpret_cast<const std::byte*>(&bytes[at * bits_of(from) / 8]), from, std::min(run, count - at)});
  }
  return result;
}

// Runs of under eight elements take the portable way, also where the processor has a wider one.
TEST(Conversion, ShortAndLongRunsAgree) {
  const std::string bytes = random_bytes(1 << 16);
  for (const DType from : kFloats) {
    for (const DType to : kFloats) {
      const std::string few = converted(converted(bytes, from, to, 7), to, DType::float64, 7);
      const std::string many = converted(converted(bytes, from, to, 1001), to, DType::float64, 1001);
      for (std::size_t at = 0; at < few.size(); at += sizeof(double)) {
        double one = 0;
        std::memcpy(&one, &few[at], sizeof one);
        double other = 0;
        std::memcpy(&other, &many[at], sizeof other);
        const bool same = std::bit_cast<std::uint64_t>(one) == std::bit_cast<std::uint64_t>(other);
        ASSERT_TRUE(same || (std::isnan(one) && std::isnan(other))) << to_string(from) << " to " << to_string(to);
      }
    }
  }
}

TEST(Conversion, StreamingGivesTheSameAtEveryAlignment) {
  // No NaNs, whose payloads may differ.
  std::string bytes = random_bytes(800);
  for (char& byte : bytes) byte &= ~0x40;
  for (const DType from : kFloats) {
    for (const DType to : kFloats) {
      for (const std::size_t count : {7, 8, 9, 100}) {
        const std::string expected = converted(bytes.substr(0, count * bits_of(from) / 8), from, to, count);
        for (std::size_t offset = 0; offset < 32; ++offset) {
          std::string found(900, '#');
          convert({reinterpret_cast<std::byte*>(&found[offset]), to, reinterpret_cast<std::byte*>(bytes.data()), from,
                   count},
                  true);
          ASSERT_EQ(found, std::string(900, '#').replace(offset, expected.size(), expected));
        }
      }
    }
  }
}

using Converting = FileTest;

TEST_F(Converting, FloatsAreCutIntoChunksBetweenElementsAndTheRestIsLeftAlone) {
  const std::string halves = random_bytes(2'200'000);
  const std::size_t end = 3 + halves.size();
  const std::string header = cat("{", entry("before", "U8", "3", 0, 3), ",", entry("w", "BF16", "1100000", 3, end), ",",
                                 entry("after", "F8_E5M2", "2", end, end + 2), "}");
  const std::string path = dir_.write("m.safetensors", safetensors(header, cat("abc", halves, "yz")));
  const formats::Checkpoint checkpoint(path, DType::float32);
  std::uint64_t reported = 0;
  const std::string buffer = read_buffer(checkpoint, [&](std::uint64_t done, std::uint64_t) { reported = done; });
  const auto bytes_at = [&](std::size_t index) {
    const Layout& layout = checkpoint.tensors()[index].layout;
    return buffer.substr(layout.offset(), layout.nbytes());
  };
  EXPECT_EQ(bytes_at(0), "abc");
  EXPECT_TRUE(bytes_at(1) == converted(halves, DType::bfloat16, DType::float32, halves.size()));
  EXPECT_EQ(bytes_at(2), "yz");
  EXPECT_EQ(reported, end + 2);
  EXPECT_NE(checkpoint.origin().fingerprint(), formats::Checkpoint(path).origin().fingerprint());
}

}  // namespace
}  // namespace tensord::test
