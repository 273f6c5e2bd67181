#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <tensord/options.hpp>
#include <tensord/value.hpp>

namespace tensord {

namespace detail {
struct ChannelAccess;
class Question;
class ReceiverEnd;
class SenderEnd;
class Request;
}  // namespace detail

/// What happens when a receiver has `depth` of a sender's messages queued.
enum class Policy {
  block,   ///< The sender waits, and nothing is lost.
  latest,  ///< The oldest is dropped, and the sender never waits.
};

/// "block" or "latest".
TENSORD_API std::string_view to_string(Policy policy);

struct SenderOptions {
  std::uint32_t min_receivers = 0;  ///< Sending waits until there are this many.
  /// A receiver that has this many of the sender's messages queued or kept counts as full. 1 to 4,096.
  std::optional<std::uint32_t> max_held{};
  Seconds spin{100e-6};  ///< As for a receiver.
};

struct ReceiverOptions {
  Policy policy = Policy::block;
  std::optional<std::uint32_t> depth{};  ///< For each sender: 1 to 4,096. By default 8, or 1 for `latest`.
  /// Throw `closed` once there has been a sender, all have gone, and nothing is queued.
  bool until_closed = false;
  /// How long a wait may poll before it sleeps. Polling stops by itself while it does not pay, but `kForever` never
  /// sleeps.
  Seconds spin{100e-6};
};

struct SendOptions {
  Meta meta{};
  Seconds timeout = kForever;  ///< How long to wait for receivers and for their room; in `request`, for the answer too.
  Placement placement{};       ///< For the data that has to be copied in.
};

/// Makes a receiver a member of a group. Each message goes to one member of each group: the one with the least work.
struct Group {
  std::string name{};  ///< Empty for none.
};

/// How often a sender gives a request to another member, after one has dropped it or gone without a reply.
struct Retries {
  std::uint32_t count = 0;
};

/// Makes a reply a part of the answer, which more will follow.
struct More {
  Seconds timeout{0};  ///< How long to wait while the caller has too many parts unread.
};

struct EndInfo {
  std::uint64_t id = 0;
  /// With `pid` and `command`, as in ClientInfo; 0 or empty for another user's.
  std::uint64_t client = 0;
  std::int32_t pid = 0;
  std::uint32_t uid = 0;
  std::string command;
  double age = 0;              ///< Seconds since it joined.
  std::uint64_t messages = 0;  ///< Sent or received. A sender's count moves only while it has a receiver.
  // The rest is for receivers.
  Policy policy = Policy::block;
  std::uint32_t depth = 0;
  std::uint64_t queued = 0;
  std::uint64_t kept = 0;  ///< Received and not yet released.
  std::uint64_t dropped = 0;
};

struct ChannelInfo {
  std::string name;
  std::vector<EndInfo> senders;
  std::vector<EndInfo> receivers;
};

struct EndDetails : EndInfo {
  std::string group;  ///< Empty for a sender, and for a receiver that is in none.
};

struct ChannelDetails {
  std::string name;
  std::vector<EndDetails> senders;
  std::vector<EndDetails> receivers;
};

/// A value that came over a channel. Its tensors are read-only, and stay valid as long as any handle on them is kept.
class TENSORD_API Message {
 public:
  Message() noexcept = default;

  explicit operator bool() const noexcept { return present_; }
  /// Drops this handle. When the last handle on a request goes unanswered, its sender gets `unavailable`.
  void close() noexcept { *this = Message(); }

  [[nodiscard]] const Value& value() const& noexcept { return value_; }
  [[nodiscard]] Value value() && noexcept { return std::move(value_); }
  [[nodiscard]] Tensor tensor() const { return value_.tensor(); }
  [[nodiscard]] const Meta& meta() const& noexcept { return value_.meta(); }
  [[nodiscard]] Meta meta() && noexcept { return std::move(value_).meta(); }
  /// How many messages its sender had sent before it. An answer has its request's.
  [[nodiscard]] std::uint64_t sequence() const noexcept { return sequence_; }

  [[nodiscard]] bool is_request() const noexcept { return question_ != nullptr; }
  /// Gives a request its only or last reply. It never waits for the caller, and returns false if that has gone.
  bool reply(const Value& value, const SendOptions& options = {}) const;
  /// Gives a part of the answer to a `stream`. Throws `timeout` if the stream is full, and returns false if the request
  /// is cancelled. It fails a plain `request`, which then counts as cancelled.
  bool reply(const Value& value, const SendOptions& options, More more) const;
  /// Ends a stream without a further part. Returns false if the request is cancelled.
  bool end() const;
  /// Has the caller throw `failed` with this text, after the parts so far. Returns false if the request is cancelled.
  bool fail(std::string_view text) const;
  /// Whether the caller of a request wants no more of its answer.
  [[nodiscard]] bool cancelled() const;

 private:
  friend struct detail::ChannelAccess;

  Value value_;
  std::uint64_t sequence_ = 0;
  std::shared_ptr<detail::Question> question_;
  bool present_ = false;
};

/// A request that has been sent. Dropping it cancels the request, and discards the answer.
class TENSORD_API PendingAnswer {
 public:
  PendingAnswer() noexcept = default;

  /// Returns the answer, once. Throws `failed`, `unavailable` if none can come any more, or `timeout`, after which it
  /// can be called again.
  Message wait(Seconds timeout = kForever) const;
  /// The same, with an empty message instead of `timeout`.
  Message try_wait(Seconds timeout = Seconds(0)) const;
  void close() noexcept { state_.reset(); }

 private:
  friend struct detail::ChannelAccess;

  std::shared_ptr<detail::Request> state_;
};

/// A request whose answer comes in parts. Dropping it cancels the request.
class TENSORD_API AnswerStream {
 public:
  AnswerStream() noexcept = default;

  /// The next part, or an empty message after the last. Throws `failed`, `unavailable` if the answer has broken off, or
  /// `timeout`, after which it can be called again.
  Message next(Seconds timeout = kForever) const;
  /// The same, with an empty message instead of `timeout` too.
  Message try_next(Seconds timeout = Seconds(0)) const;
  /// Whether the whole answer has been read.
  [[nodiscard]] bool ended() const;
  void close() noexcept { state_.reset(); }

 private:
  friend struct detail::ChannelAccess;

  std::shared_ptr<detail::Request> state_;
};

/// The sending end of a channel. Copies share it and any thread may call it. It does not pass to a forked child.
class TENSORD_API Sender {
 public:
  Sender() noexcept = default;

  /// Leaves the channel, as the end of the last copy does. What was sent stays valid and is still delivered.
  void close() noexcept;

  /// Gives the value to every receiver, or to one of each group, and returns how many it reached. Throws `timeout`,
  /// having reached nobody.
  ///
  /// A pool tensor is not copied but frozen, as by `put`. Anything else is copied once.
  std::uint32_t send(const Value& value, const SendOptions& options = {}) const;
  std::uint32_t send(const Tensor& tensor) const;

  /// Sends the value and returns the first answer. Throws `unavailable` as soon as all whom it reached have dropped it
  /// or ended.
  Message request(const Value& value, const SendOptions& options = {}) const;
  /// The same without waiting for the answer. A sender can have 256 of these at once.
  [[nodiscard]] PendingAnswer begin_request(const Value& value, const SendOptions& options = {}) const;
  /// The same for an answer in parts. These count among the 256.
  [[nodiscard]] AnswerStream stream(const Value& value, const SendOptions& options = {}) const;

  /// For an event loop. After a call has timed out, this descriptor becomes readable when it may no longer do so. Then
  /// call `clear_fd()`, and try all such calls again with a timeout of 0. Do not read or close it.
  [[nodiscard]] int fd() const;
  void clear_fd() const;

 private:
  friend struct detail::ChannelAccess;

  std::shared_ptr<detail::SenderEnd> end_;
};

/// The receiving end of a channel. Copies share it and any thread may call it. It does not pass to a forked child.
class TENSORD_API Receiver {
 public:
  Receiver() noexcept = default;

  /// Leaves the channel, as the end of the last copy does, and drops what is queued. Received tensors stay valid.
  void close() noexcept;

  /// The next message: in order for each sender, and from the senders in turn. Throws `timeout` or `closed`.
  Message recv(Seconds timeout = kForever) const;
  /// The same, with an empty message instead of `timeout`.
  Message try_recv(Seconds timeout = Seconds(0)) const;
  /// Waits for a message as `recv` does, and then for up to `max_wait` until it has `max_size`.
  std::vector<Message> recv_batch(std::size_t max_size = 32, Seconds max_wait = Seconds(0.005),
                                  Seconds timeout = kForever) const;

  /// How many messages it has missed.
  [[nodiscard]] std::uint64_t dropped() const;

  /// For `poll`, epoll and Asio: readable while a message is queued, and now and then without one, so follow it with
  /// `try_recv()`. Do not read or close it.
  [[nodiscard]] int fd() const;

 private:
  friend struct detail::ChannelAccess;

  std::shared_ptr<detail::ReceiverEnd> end_;
};

}  // namespace tensord
