#pragma once

#include "channel/receiver_end.hpp"
#include "channel/recent_parts.hpp"

namespace tensord::detail {

// A request that has been received, and the replies to it. Unless it has had its last, its end declines it. Each method
// that replies returns false if the caller has gone, and throws if the program has given a last reply before.
class Question {
 public:
  Question(std::shared_ptr<ReceiverEnd> end, const std::shared_ptr<ChannelLink>& link, const Envelope& request);
  Question(const Question&) = delete;
  Question& operator=(const Question&) = delete;
  ~Question();

  bool reply(const Value& value, const SendOptions& options);
  bool reply_part(const Value& value, const SendOptions& options, Nanos timeout);
  bool end();
  bool fail(std::string_view text);
  [[nodiscard]] bool cancelled() const;

 private:
  enum class State : std::uint8_t {
    open,
    answered,
    given_up,  // For a caller that wants no more. The program need not know, and may go on replying.
  };

  // Null if there is nothing more to say.
  [[nodiscard]] std::shared_ptr<ReceiverEnd> require_unanswered() const;
  [[nodiscard]] bool is_cancelled(Locked lock, const ChannelLink* link) const;
  bool lend_last(ReceiverEnd& end, OutgoingMessage& message, Envelope::Reply kind);
  // A last reply without a value. `text` must fit into an envelope.
  bool say_last(ReceiverEnd& end, Envelope::Reply kind, std::string_view text, State state);
  // Returns the link if the caller is still there. It throws if another thread has answered meanwhile.
  [[nodiscard]] std::shared_ptr<ChannelLink> link_to_caller(Locked lock) const;
  void lend(Locked lock, ReceiverEnd& end, ChannelLink& link, OutgoingMessage& message, Envelope::Reply kind) const;
  void finish(Locked lock, ReceiverEnd& end, State state);

  const std::weak_ptr<ReceiverEnd> end_;
  // Until it is finished. A message that is kept after that must not keep its receiver in the channel.
  std::shared_ptr<ReceiverEnd> kept_end_;
  // A request that is kept must not keep the link of a sender that has left.
  const std::weak_ptr<ChannelLink> link_;
  const std::uint64_t sequence_;
  const std::uint8_t slot_;
  const bool wants_parts_;
  std::atomic<State> state_ = State::open;
  Guarded<RecentParts, Locked> parts_;
};

}  // namespace tensord::detail
