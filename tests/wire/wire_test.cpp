#include <gtest/gtest.h>

#include "support/expect.hpp"
#include "wire/filler.hpp"
#include "wire/frames.hpp"
#include "wire/limits.hpp"

namespace tensord::wire {
namespace {

template <class Message>
bool survives(const Message& message) {
  Message decoded;
  return decode(encode(message), decoded) && decoded == message;
}

class Codec : public testing::Test {
 protected:
  template <class... Choices>
  std::vector<std::variant<Choices...>> every_choice(const std::variant<Choices...>& /*kind*/) {
    return {Choices{}..., fill<Choices>(any_)...};
  }

  std::uint64_t count_ = 0;
  Filler any_{&count_};
};

TEST_F(Codec, KeepsEveryFieldOfEveryCall) {
  ASSERT_TRUE(fill<Put>(any_).value.content.index_in_buffer && fill<Put>(any_).replace_up_to != 0);
  for (const Call& call : every_choice(Call())) {
    EXPECT_TRUE(survives(Request{any_, any_, any_, call})) << "call " << call.index();
  }
}

TEST_F(Codec, KeepsEveryFieldOfEveryResult) {
  for (const Result& result : every_choice(Result())) {
    EXPECT_TRUE(survives(Reply{any_, any_, any_, result})) << "result " << result.index();
  }
}

TEST_F(Codec, KeepsEveryFieldOfAnIndexAndOfAnnotations) {
  EXPECT_TRUE(survives(fill<Index>(any_)));
  EXPECT_TRUE(survives(fill<Annotations>(any_)));
}

TEST_F(Codec, IgnoresUnknownFieldsAndRefusesTruncatedOnes) {
  const Request request{.id = 7, .call = Remove{"name"}};
  const std::string bytes = encode(request);
  Request decoded;
  ASSERT_TRUE(decode(bytes + "\xf8\x07\x01", decoded));
  EXPECT_TRUE(decoded == request);
  EXPECT_FALSE(decode(bytes.substr(0, bytes.size() - 1), decoded));
}

std::vector<std::string> feed(FrameDecoder& decoder, std::string_view bytes, std::size_t at_once) {
  std::vector<std::string> frames;
  while (!bytes.empty()) {
    const std::span<char> space = decoder.space();
    const std::size_t count = bytes.copy(space.data(), std::min(at_once, space.size()));
    decoder.filled(count);
    bytes.remove_prefix(count);
    while (const auto frame = decoder.next()) frames.emplace_back(*frame);
  }
  return frames;
}

TEST(Frames, AreTheSameHoweverTheStreamIsCut) {
  std::string stream;
  std::vector<std::string> expected;
  for (const std::size_t length : {0, 1, 4090, 0, 70000, 3, 5000}) {
    const Request request = length == 0 ? Request{} : Request{.call = Remove{std::string(length, 'n')}};
    append_frame(request, stream);
    expected.push_back(encode(request));
  }
  for (const std::size_t at_once : {1, 3, 4096, 1000000}) {
    FrameDecoder decoder(kMaxRequestBytes);
    EXPECT_TRUE(feed(decoder, stream, at_once) == expected) << at_once << " bytes at once";
  }
}

TEST(Frames, AreRefusedOneBytePastTheLimitFromTheirHeaderAlone) {
  const auto frames_in = [](const std::string& bytes) {
    FrameDecoder decoder(0x0102);
    return feed(decoder, bytes, 1);
  };
  const std::string body(0x0102, 'x');
  EXPECT_EQ(frames_in(std::string("\x02\x01\0\0", 4) + body), std::vector{body});
  EXPECT_ERROR(invalid_argument, "announces 259 bytes", frames_in(std::string("\x03\x01\0\0", 4)));
  EXPECT_ERROR(invalid_argument, "announces 4294967295 bytes", frames_in("\xff\xff\xff\xff"));
}

TEST(Frames, TakeMemoryOnlyForBytesThatHaveArrived) {
  FrameDecoder decoder(kMaxRequestBytes);
  EXPECT_TRUE(feed(decoder, std::string("\0\0\x40\0", 4), 4).empty());
  EXPECT_LE(decoder.space().size(), 16 * kKiB);
  EXPECT_EQ(feed(decoder, std::string(4 * kMiB, 'x'), kMiB).size(), 1);
  EXPECT_LE(decoder.space().size(), 16 * kKiB);
}

}  // namespace
}  // namespace tensord::wire
