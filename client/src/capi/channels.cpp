// Senders, receivers and their messages.

#include "capi/boundary.hpp"

struct tensord_sender {
  tensord::Sender sender;
};

struct tensord_receiver {
  tensord::Receiver receiver;
};

struct tensord_pending_answer {
  tensord::PendingAnswer pending;
};

struct tensord_answer_stream {
  tensord::AnswerStream stream;
};

// The value is only in `value`, so that it is one handle on its buffers and not two.
struct tensord_message {
  explicit tensord_message(tensord::Message from) : message(std::move(from)), value(std::move(message).value()) {}

  tensord::Message message;
  const tensord_value value;
};

namespace tensord::capi {
namespace {

const Sender& sender_of(const tensord_sender* handle) { return need(handle, "the sender")->sender; }
const Receiver& receiver_of(const tensord_receiver* handle) { return need(handle, "the receiver")->receiver; }
const PendingAnswer& pending_of(const tensord_pending_answer* handle) {
  return need(handle, "the pending answer")->pending;
}
const AnswerStream& stream_of(const tensord_answer_stream* handle) { return need(handle, "the stream")->stream; }
const Message& message_of(const tensord_message* handle) { return need(handle, "the message")->message; }

tensord_message* handle_or_null(Message message) { return message ? new tensord_message(std::move(message)) : nullptr; }

}  // namespace
}  // namespace tensord::capi

using namespace tensord;
using namespace tensord::capi;

tensord_code tensord_client_sender(const tensord_client* client, const char* channel,
                                   const tensord_sender_options* options, tensord_sender** sender) {
  return tensord_client_sender_with_retries(client, channel, options, 0, sender);
}

tensord_code tensord_client_sender_with_retries(const tensord_client* client, const char* channel,
                                                const tensord_sender_options* options, uint32_t retries,
                                                tensord_sender** sender) {
  return produce_handle(sender, [&] {
    return of(client).sender(need(channel, "the channel's name"), from_c(options), Retries{retries});
  });
}

void tensord_sender_close(tensord_sender* sender) {
  if (sender != nullptr) sender->sender.close();
  delete sender;
}

tensord_code tensord_sender_send(const tensord_sender* sender, const tensord_value* value,
                                 const tensord_send_options* options, uint32_t* reached) {
  return produce_if_wanted(reached, [&] { return sender_of(sender).send(of(value), from_c(options)); });
}

tensord_code tensord_sender_send_tensor(const tensord_sender* sender, const tensord_tensor* tensor,
                                        const tensord_send_options* options, uint32_t* reached) {
  return produce_if_wanted(reached, [&] {
    return options == nullptr ? sender_of(sender).send(of(tensor))
                              : sender_of(sender).send(of(tensor), from_c(options));
  });
}

tensord_code tensord_sender_request(const tensord_sender* sender, const tensord_value* value,
                                    const tensord_send_options* options, tensord_message** answer) {
  return produce_handle(answer, [&] { return sender_of(sender).request(of(value), from_c(options)); });
}

tensord_code tensord_sender_begin_request(const tensord_sender* sender, const tensord_value* value,
                                          const tensord_send_options* options, tensord_pending_answer** pending) {
  return produce_handle(pending, [&] { return sender_of(sender).begin_request(of(value), from_c(options)); });
}

tensord_code tensord_sender_stream(const tensord_sender* sender, const tensord_value* value,
                                   const tensord_send_options* options, tensord_answer_stream** stream) {
  return produce_handle(stream, [&] { return sender_of(sender).stream(of(value), from_c(options)); });
}

tensord_code tensord_sender_fd(const tensord_sender* sender, int* fd) {
  return produce(fd, [&] { return sender_of(sender).fd(); });
}

tensord_code tensord_sender_clear_fd(const tensord_sender* sender) {
  return attempt([&] { sender_of(sender).clear_fd(); });
}

tensord_code tensord_pending_answer_wait(const tensord_pending_answer* pending, double timeout,
                                         tensord_message** answer) {
  return produce_handle(answer, [&] { return pending_of(pending).wait(Seconds(timeout)); });
}

tensord_code tensord_pending_answer_try_wait(const tensord_pending_answer* pending, double timeout,
                                             tensord_message** answer) {
  return produce(answer, [&] { return handle_or_null(pending_of(pending).try_wait(Seconds(timeout))); });
}

void tensord_pending_answer_close(tensord_pending_answer* pending) { delete pending; }

tensord_code tensord_answer_stream_next(const tensord_answer_stream* stream, double timeout, tensord_message** part) {
  return produce(part, [&] { return handle_or_null(stream_of(stream).next(Seconds(timeout))); });
}

tensord_code tensord_answer_stream_try_next(const tensord_answer_stream* stream, double timeout,
                                            tensord_message** part) {
  return produce(part, [&] { return handle_or_null(stream_of(stream).try_next(Seconds(timeout))); });
}

tensord_code tensord_answer_stream_ended(const tensord_answer_stream* stream, bool* ended) {
  return produce(ended, [&] { return stream_of(stream).ended(); });
}

void tensord_answer_stream_close(tensord_answer_stream* stream) { delete stream; }

tensord_code tensord_client_receiver(const tensord_client* client, const char* channel,
                                     const tensord_receiver_options* options, tensord_receiver** receiver) {
  return tensord_client_receiver_in_group(client, channel, options, nullptr, receiver);
}

tensord_code tensord_client_receiver_in_group(const tensord_client* client, const char* channel,
                                              const tensord_receiver_options* options, const char* group,
                                              tensord_receiver** receiver) {
  return produce_handle(receiver, [&] {
    return of(client).receiver(need(channel, "the channel's name"), from_c(options), Group{or_empty(group)});
  });
}

void tensord_receiver_close(tensord_receiver* receiver) {
  if (receiver != nullptr) receiver->receiver.close();
  delete receiver;
}

tensord_code tensord_receiver_recv(const tensord_receiver* receiver, double timeout, tensord_message** message) {
  return produce_handle(message, [&] { return receiver_of(receiver).recv(Seconds(timeout)); });
}

tensord_code tensord_receiver_try_recv(const tensord_receiver* receiver, double timeout, tensord_message** message) {
  return produce(message, [&] { return handle_or_null(receiver_of(receiver).try_recv(Seconds(timeout))); });
}

tensord_code tensord_receiver_recv_batch(const tensord_receiver* receiver, size_t max_size, double max_wait,
                                         double timeout, tensord_message** messages, size_t* count) {
  return produce(count, [&] {
    need(messages, "the array for the messages");
    std::vector<std::unique_ptr<tensord_message>> handles;
    for (Message& message : receiver_of(receiver).recv_batch(max_size, Seconds(max_wait), Seconds(timeout)))
      handles.push_back(std::make_unique<tensord_message>(std::move(message)));
    for (std::size_t index = 0; index < handles.size(); ++index) messages[index] = handles[index].release();
    return handles.size();
  });
}

tensord_code tensord_receiver_dropped(const tensord_receiver* receiver, uint64_t* dropped) {
  return produce(dropped, [&] { return receiver_of(receiver).dropped(); });
}

tensord_code tensord_receiver_fd(const tensord_receiver* receiver, int* fd) {
  return produce(fd, [&] { return receiver_of(receiver).fd(); });
}

void tensord_message_close(tensord_message* message) { delete message; }

tensord_code tensord_message_value(const tensord_message* message, const tensord_value** value) {
  return produce(value, [&] { return &need(message, "the message")->value; });
}

tensord_code tensord_message_tensor(const tensord_message* message, tensord_tensor** result) {
  if (message != nullptr) return tensord_value_tensor(&message->value, result);
  return produce(result, [&]() -> tensord_tensor* { fail(Code::invalid_argument, "the message is null"); });
}

tensord_code tensord_message_sequence(const tensord_message* message, uint64_t* sequence) {
  return produce(sequence, [&] { return message_of(message).sequence(); });
}

tensord_code tensord_message_is_request(const tensord_message* message, bool* is_request) {
  return produce(is_request, [&] { return message_of(message).is_request(); });
}

tensord_code tensord_message_reply(const tensord_message* message, const tensord_value* value,
                                   const tensord_send_options* options, bool* delivered) {
  return produce_if_wanted(delivered, [&] { return message_of(message).reply(of(value), from_c(options)); });
}

tensord_code tensord_message_reply_more(const tensord_message* message, const tensord_value* value,
                                        const tensord_send_options* options, double timeout, bool* delivered) {
  return produce_if_wanted(
      delivered, [&] { return message_of(message).reply(of(value), from_c(options), More{Seconds(timeout)}); });
}

tensord_code tensord_message_end(const tensord_message* message, bool* delivered) {
  return produce_if_wanted(delivered, [&] { return message_of(message).end(); });
}

tensord_code tensord_message_fail(const tensord_message* message, const char* text, bool* delivered) {
  return produce_if_wanted(delivered, [&] { return message_of(message).fail(need(text, "the text")); });
}

tensord_code tensord_message_cancelled(const tensord_message* message, bool* cancelled) {
  return produce(cancelled, [&] { return message_of(message).cancelled(); });
}
