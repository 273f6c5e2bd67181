#include <poll.h>

#include "capi/fixture.hpp"

namespace tensord::test {
namespace {

constexpr double kWait = kPatient.count();

class CChannels : public CClient {
 protected:
  void SetUp() override {
    CClient::SetUp();
    const std::int32_t number = 7;
    ASSERT_OK(tensord_client_from_data(client, &number, nullptr, 0, TENSORD_INT32, nullptr, &tensor));
    ASSERT_OK(tensord_value_from_tensor(tensor, &value));
    ASSERT_OK(tensord_client_sender(client, "c", nullptr, &sender));
  }

  ~CChannels() override {
    tensord_message_close(message);
    tensord_sender_close(sender);
    tensord_receiver_close(receiver);
  }

  // Closes the message first, because its tensor must outlive it.
  std::int32_t take_number() {
    tensord_tensor* taken = nullptr;
    const void* data = nullptr;
    EXPECT_EQ(tensord_message_tensor(message, &taken), TENSORD_OK);
    tensord_message_close(std::exchange(message, nullptr));
    const std::int32_t number =
        tensord_tensor_data(taken, &data) == TENSORD_OK ? *static_cast<const std::int32_t*>(data) : -1;
    tensord_tensor_close(taken);
    return number;
  }

  tensord_sender* sender = nullptr;
  tensord_receiver* receiver = nullptr;
  tensord_message* message = nullptr;
};

TEST_F(CChannels, LatestKeepsTheNewestWithItsMetaAndThenEnds) {
  tensord_receiver_options options = TENSORD_RECEIVER_OPTIONS_INIT;
  options.policy = TENSORD_POLICY_LATEST;
  options.until_closed = true;
  ASSERT_OK(tensord_client_receiver(client, "c", &options, &receiver));
  pollfd ready{.events = POLLIN};
  ASSERT_OK(tensord_receiver_fd(receiver, &ready.fd));
  ASSERT_OK(tensord_receiver_try_recv(receiver, 0, &message));
  EXPECT_EQ(message, nullptr);

  const tensord_meta_entry entry{"camera", "left"};
  tensord_send_options sending = TENSORD_SEND_OPTIONS_INIT;
  sending.meta = &entry;
  sending.meta_count = 1;
  std::uint32_t reached = 0;
  ASSERT_OK(tensord_sender_send_tensor(sender, tensor, nullptr, nullptr));
  ASSERT_OK(tensord_sender_send(sender, value, &sending, &reached));
  EXPECT_EQ(reached, 1);
  EXPECT_EQ(::poll(&ready, 1, 60'000), 1);

  tensord_channel_info** channels = nullptr;
  std::size_t count = 0;
  ASSERT_OK(tensord_client_channels(client, &channels, &count));
  ASSERT_TRUE(count == 1 && channels[0]->sender_count == 1 && channels[0]->receiver_count == 1);
  EXPECT_STREQ(channels[0]->name, "c");
  EXPECT_EQ(channels[0]->senders[0]->messages, 2);
  EXPECT_EQ(channels[0]->receivers[0]->policy, TENSORD_POLICY_LATEST);
  tensord_free(channels);
  tensord_sender_close(std::exchange(sender, nullptr));

  const tensord_value* received = nullptr;
  const tensord_meta_entry* meta = nullptr;
  std::uint64_t sequence = 0;
  std::uint64_t dropped = 0;
  ASSERT_OK(tensord_receiver_recv(receiver, kWait, &message));
  ASSERT_OK(tensord_message_value(message, &received));
  ASSERT_OK(tensord_value_meta(received, &meta, &count));
  ASSERT_OK(tensord_message_sequence(message, &sequence));
  ASSERT_OK(tensord_receiver_dropped(receiver, &dropped));
  ASSERT_EQ(count, 1);
  EXPECT_STREQ(meta->value, "left");
  EXPECT_EQ(sequence, 1);
  EXPECT_EQ(dropped, 1);
  EXPECT_EQ(take_number(), 7);
  EXPECT_EQ(tensord_receiver_recv(receiver, kWait, &message), TENSORD_CLOSED);
}

TEST_F(CChannels, ARequestIsAnsweredOrUnavailable) {
  EXPECT_EQ(tensord_sender_request(sender, value, nullptr, &message), TENSORD_UNAVAILABLE);
  ASSERT_OK(tensord_client_receiver(client, "c", nullptr, &receiver));
  for (const bool answers : {true, false}) {
    tensord_pending_answer* pending = nullptr;
    bool is_request = false;
    bool delivered = false;
    ASSERT_OK(tensord_sender_begin_request(sender, value, nullptr, &pending));
    ASSERT_OK(tensord_pending_answer_try_wait(pending, 0, &message));
    EXPECT_EQ(message, nullptr);
    ASSERT_OK(tensord_receiver_recv(receiver, kWait, &message));
    ASSERT_OK(tensord_message_is_request(message, &is_request));
    EXPECT_TRUE(is_request);
    if (answers) {
      ASSERT_OK(tensord_message_reply(message, value, nullptr, &delivered));
    }
    EXPECT_EQ(delivered, answers);
    tensord_message_close(message);
    EXPECT_EQ(tensord_pending_answer_wait(pending, kWait, &message), answers ? TENSORD_OK : TENSORD_UNAVAILABLE);
    EXPECT_EQ(message != nullptr ? take_number() : 0, answers ? 7 : 0);
    tensord_pending_answer_close(pending);
  }
}

TEST_F(CChannels, BadArgumentsAreRefused) {
  tensord_receiver_options options = TENSORD_RECEIVER_OPTIONS_INIT;
  options.policy = 2;
  EXPECT_EQ(tensord_client_receiver(client, "c", &options, &receiver), TENSORD_INVALID_ARGUMENT);
  EXPECT_EQ(tensord_client_receiver(client, nullptr, nullptr, &receiver), TENSORD_INVALID_ARGUMENT);
  EXPECT_EQ(tensord_receiver_recv(nullptr, 0, &message), TENSORD_INVALID_ARGUMENT);
  EXPECT_EQ(tensord_sender_send(sender, nullptr, nullptr, nullptr), TENSORD_INVALID_ARGUMENT);
  EXPECT_EQ(tensord_message_reply(nullptr, value, nullptr, nullptr), TENSORD_INVALID_ARGUMENT);
}

TEST_F(CChannels, DetailsHaveEachReceiversGroup) {
  ASSERT_OK(tensord_client_receiver_in_group(client, "c", nullptr, "g", &receiver));
  tensord_channel_details** channels = nullptr;
  std::size_t count = 0;
  ASSERT_OK(tensord_client_channel_details(client, &channels, &count));
  ASSERT_TRUE(count == 1 && channels[0]->sender_count == 1 && channels[0]->receiver_count == 1);
  EXPECT_STREQ(channels[0]->name, "c");
  EXPECT_STREQ(channels[0]->senders[0]->group, "");
  EXPECT_STREQ(channels[0]->receivers[0]->group, "g");
  EXPECT_EQ(channels[0]->receivers[0]->info->depth, 8);
  tensord_free(channels);
}

TEST_F(CChannels, AMemberTakesABatchAndAnswersInParts) {
  tensord_sender_close(std::exchange(sender, nullptr));
  ASSERT_OK(tensord_client_sender_with_retries(client, "c", nullptr, 1, &sender));
  ASSERT_OK(tensord_client_receiver_in_group(client, "c", nullptr, "g", &receiver));
  std::array<tensord_answer_stream*, 3> streams{};
  for (tensord_answer_stream*& stream : streams) ASSERT_OK(tensord_sender_stream(sender, value, nullptr, &stream));
  std::array<tensord_message*, 4> batch{};
  std::size_t count = 0;
  ASSERT_OK(tensord_receiver_recv_batch(receiver, batch.size(), 0, kWait, batch.data(), &count));
  ASSERT_EQ(count, 3);

  ASSERT_OK(tensord_answer_stream_try_next(streams[0], 0, &message));
  EXPECT_EQ(message, nullptr);
  bool yes = false;
  ASSERT_OK(tensord_message_reply_more(batch[0], value, nullptr, 0, &yes));
  EXPECT_TRUE(yes);
  ASSERT_OK(tensord_message_end(batch[0], nullptr));
  ASSERT_OK(tensord_answer_stream_next(streams[0], kWait, &message));
  EXPECT_EQ(take_number(), 7);
  ASSERT_OK(tensord_answer_stream_next(streams[0], kWait, &message));
  ASSERT_OK(tensord_answer_stream_ended(streams[0], &yes));
  EXPECT_TRUE(message == nullptr && yes);

  ASSERT_OK(tensord_message_fail(batch[1], "too long", nullptr));
  EXPECT_EQ(tensord_answer_stream_next(streams[1], kWait, &message), TENSORD_FAILED);
  EXPECT_STREQ(tensord_last_error(), "too long");

  ASSERT_OK(tensord_message_cancelled(batch[2], &yes));
  EXPECT_FALSE(yes);
  for (tensord_answer_stream* stream : streams) tensord_answer_stream_close(stream);
  ASSERT_OK(tensord_message_cancelled(batch[2], &yes));
  EXPECT_TRUE(yes);
  for (tensord_message* request : batch) tensord_message_close(request);
}

}  // namespace
}  // namespace tensord::test
