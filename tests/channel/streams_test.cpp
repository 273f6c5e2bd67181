// Answers that come in parts, fail, or are no longer wanted.

#include <thread>

#include "channel/fixture.hpp"

namespace tensord::test {
namespace {

// Replies until the stream is full, and returns how many parts that was.
int fill(const Client& client, const Message& request) {
  for (int parts = 0; true; ++parts) {
    try {
      request.reply(numbered(client, parts), {}, More());
    } catch (const Error& error) {
      EXPECT_EQ(error.code(), Code::timeout);
      return parts;
    }
  }
}

TEST_F(Channel, AStreamHasEveryPartInOrderHoweverManyItsCallerKeeps) {
  constexpr int kParts = 6000;
  const Receiver rx = other.receiver("c");
  std::jthread model([&] {
    const Message request = rx.recv(kPatient);
    for (int part = 0; part < kParts; ++part) ASSERT_TRUE(request.reply(numbered(other, part), {}, More{kPatient}));
    EXPECT_TRUE(request.end());
    EXPECT_ERROR(invalid_argument, "already", request.reply(request.value(), {}, More()));
  });
  const AnswerStream stream = client.sender("c").stream(numbered(client, 0));
  std::vector<Message> parts;
  while (Message part = stream.next(kPatient)) parts.push_back(std::move(part));
  ASSERT_EQ(parts.size(), kParts);
  for (int part = 0; part < kParts; ++part) ASSERT_EQ(number_of(parts[part]), part);
  EXPECT_TRUE(stream.ended());
  EXPECT_FALSE(stream.next());
}

TEST_F(Channel, AReplyWithoutMoreIsTheLastPart) {
  const Receiver rx = other.receiver("c");
  const AnswerStream stream = client.sender("c").stream(numbered(client, 0));
  EXPECT_ERROR(timeout, "no answer", stream.next(kBrief));
  EXPECT_FALSE(stream.try_next() || stream.ended());
  rx.recv(kPatient).reply(numbered(other, 5));
  EXPECT_EQ(number_of(stream.next(kPatient)), 5);
  EXPECT_TRUE(stream.ended());
}

TEST_F(Channel, SlowCallersFillTheirOwnStreamsAndNoOther) {
  const Receiver rx = other.receiver("c");
  const Sender tx = client.sender("c");
  const AnswerStream prompt = tx.stream(numbered(client, 0));
  const Message for_prompt = rx.recv(kPatient);
  std::vector<std::pair<AnswerStream, Message>> slow;
  for (int count = 0; count < 255; ++count) {
    AnswerStream stream = tx.stream(numbered(client, 0));
    slow.emplace_back(std::move(stream), rx.recv(kPatient));
    const int parts = fill(other, slow.back().second);
    EXPECT_TRUE(count > 0 || parts == 256) << parts;
    EXPECT_FALSE(prompt.try_next());
    ASSERT_TRUE(for_prompt.reply(numbered(other, count), {}, More())) << count;
    ASSERT_EQ(number_of(prompt.next(kPatient)), count);
  }
  // A last reply never waits.
  for (const auto& [stream, request] : slow) EXPECT_TRUE(request.reply(numbered(other, 1'000'000)));
  for (int part = 0; part < 256; ++part) ASSERT_EQ(number_of(slow.front().first.next(kPatient)), part);
  EXPECT_EQ(number_of(slow.front().first.next(kPatient)), 1'000'000);
}

TEST_F(Channel, ACallerThatLeavesCancelsItsRequestAndFreesItsParts) {
  const Receiver rx = other.receiver("c");
  Sender tx = client.sender("c");
  AnswerStream stream = tx.stream(numbered(client, 0));
  Message request = rx.recv(kPatient);
  fill(other, request);
  EXPECT_FALSE(request.cancelled());
  std::jthread waiting([&] { EXPECT_FALSE(request.reply(numbered(other, 0), {}, More{kPatient})); });
  stream.close();
  waiting.join();
  EXPECT_TRUE(request.cancelled());
  EXPECT_FALSE(request.reply(numbered(other, 0), {}, More()) || request.end());

  // Its slot is used again.
  PendingAnswer pending = tx.begin_request(numbered(client, 0));
  request = rx.recv(kPatient);
  EXPECT_FALSE(request.cancelled());
  pending.close();
  EXPECT_TRUE(request.cancelled());

  pending = tx.begin_request(numbered(client, 0));
  request = rx.recv(kPatient);
  tx.close();
  EXPECT_TRUE(request.cancelled());
  request.close();
  EXPECT_TRUE(comes_to_use(client, 0));
}

TEST_F(Channel, LargePartsFillAStreamSoonerAndGoWithoutAFurtherCallOnceItIsClosed) {
  const Receiver rx = other.receiver("c");
  const Sender tx = client.sender("c");
  AnswerStream stream = tx.stream(numbered(client, 0));
  Message request = rx.recv(kPatient);
  Tensor frame = numbered(other, 0, kFrame);
  for (int part = 0; part < 32; ++part) request.reply(frame, {}, More());
  EXPECT_ERROR(timeout, "yet to read", request.reply(frame, {}, More()));
  stream.close();
  request.close();
  frame.close();
  EXPECT_TRUE(comes_to_use(client, 0));
}

TEST_F(Channel, AFailureReachesTheCallerWithItsTextAfterTheParts) {
  const Receiver rx = other.receiver("c");
  const Sender tx = client.sender("c");
  const auto failure_of = [&](const std::string& text) -> std::string {
    const AnswerStream stream = tx.stream(numbered(client, 0));
    const Message request = rx.recv(kPatient);
    request.reply(numbered(other, 1), {}, More());
    EXPECT_TRUE(request.fail(text));
    EXPECT_EQ(number_of(stream.next(kPatient)), 1);
    try {
      stream.next(kPatient);
    } catch (const Error& error) {
      EXPECT_EQ(error.code(), Code::failed);
      EXPECT_FALSE(stream.ended());
      return error.what();
    }
    return "no failure";
  };
  for (const std::size_t size : {0, 1, 480, 481, 65536})
    EXPECT_EQ(failure_of(std::string(size, 'x')), std::string(size, 'x'));
  EXPECT_EQ(failure_of("too\nlong: é"), "too\nlong: é");
  EXPECT_EQ(failure_of("\xff"), "\\xff");
  EXPECT_EQ(failure_of(std::string(65532, 'x') + "ééé"), std::string(65532, 'x') + "...");

  const PendingAnswer pending = tx.begin_request(numbered(client, 0));
  rx.recv(kPatient).fail("no");
  EXPECT_ERROR(failed, "no", pending.wait(kPatient));
  EXPECT_TRUE(comes_to_use(client, 0));
}

TEST_F(Channel, AnAnswerInPartsFailsAPlainRequestAndNotItsReceiver) {
  const Receiver rx = other.receiver("c");
  const PendingAnswer pending = client.sender("c").begin_request(numbered(client, 0));
  const Message request = rx.recv(kPatient);
  EXPECT_FALSE(request.reply(request.value(), {}, More()));
  EXPECT_TRUE(request.cancelled());
  EXPECT_FALSE(request.reply(request.value()));
  EXPECT_ERROR(failed, "stream()", pending.wait(kPatient));
}

TEST_F(Channel, TheFirstReceiverThatRepliesGivesTheWholeStreamAndDroppingItIsNoEnd) {
  const std::array receivers{other.receiver("c"), other.receiver("c")};
  const AnswerStream stream = client.sender("c").stream(numbered(client, 0));
  const Message late = receivers[0].recv(kPatient);
  Message early = receivers[1].recv(kPatient);
  early.reply(numbered(other, 1), {}, More());
  EXPECT_EQ(number_of(stream.next(kPatient)), 1);
  late.reply(numbered(other, 100), {}, More());
  EXPECT_FALSE(stream.try_next());
  EXPECT_TRUE(late.cancelled());
  early.close();
  EXPECT_ERROR(unavailable, "no more of its answer", stream.next(kPatient));
}

}  // namespace
}  // namespace tensord::test
