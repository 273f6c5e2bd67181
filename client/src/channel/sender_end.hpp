#pragma once

#include "channel/end.hpp"
#include "channel/work_queue.hpp"

namespace tensord::detail {

// The sending end of a channel: it gives each message to every receiver outside a group, and to each group's queue.
class SenderEnd final : public End, public std::enable_shared_from_this<SenderEnd> {
 public:
  SenderEnd(ClientState& client, std::string_view channel, const SenderOptions& options, Retries retries);
  ~SenderEnd() { close(); }

  // Sends a tensor as it is to the only receiver, if that needs no waiting. Otherwise it sends nothing.
  bool send_at_once(const Tensor& tensor);
  // With an `answer` it is a request, which stays open until forget(), or until its last reply has been read.
  [[gnu::noinline]] std::uint32_t send(OutgoingMessage& message, Nanos timeout, Answer* answer = nullptr);
  // The next reply. Empty if the time is up, or if the answer has ended without another, which closes the request.
  Message await(Answer& answer, Nanos timeout);
  // False if await() would find nothing. It never waits for the daemon's news.
  bool may_be_settled(Answer& answer);
  bool is_open(const Answer& answer);
  void forget(Answer& answer) noexcept;
  bool has_most_requests() { return requests_.full(enter_at_once()); }

  int descriptor() { return sleeper().descriptor(enter_at_once()); }
  void clear();
  void end_taken() noexcept override;

  void require_streams() const;
  [[noreturn]] void fail_no_answer_yet() const;

 private:
  // Takes the replies, and follows the members of groups as they come and go.
  void advance(Lock& lock) {
    collect_answers(lock);
    if (!queues_(lock).empty() || listings_seen_(lock) != links_.listings(lock)) advance_queues(lock);
  }
  void collect_answers(Lock& lock);
  // Returns false if it has let go of the link, and so changed the list.
  [[gnu::noinline]] bool collect_answers(Lock& lock, ChannelLink& link);
  [[gnu::noinline]] void advance_queues(Locked lock);
  [[gnu::noinline]] void add_members(Locked lock);
  bool is_settled(Lock& lock, const Answer& answer);
  // Null unless there is one receiver, and advance() has nothing to do.
  [[nodiscard]] ChannelLink* only_link(Locked lock) const;
  bool can_send(Locked lock, const OutgoingMessage& message, bool asks);
  static bool offer(Locked lock, ChannelLink& link, const OutgoingMessage& message, const Answer* answer);
  [[gnu::noinline]] void note_dropped_requests(Locked lock, ChannelLink& link);
  void close_request(Locked lock, Answer& answer) noexcept;
  void open_part(Lock& lock, Answer& answer, Message& message);
  void open_last(Lock& lock, Answer& answer, Message& message);
  bool open_reply(Lock& lock, Taken& reply, Message& message);
  void break_off(Locked lock, Answer& answer, const Taken& reply);

  // A program may never call again, and yet its kept messages must be passed on or let go, and so must the parts that
  // still come for a stream which it has closed.
  [[gnu::noinline]] void start_tending(Locked lock);
  bool tend();
  [[nodiscard]] bool has_abandoned(Locked lock);
  [[nodiscard]] bool needs_advance(Locked lock) const;
  void before_closing(Lock& lock) noexcept override;
  void after_closing(Lock& lock) noexcept override;

  [[noreturn, gnu::noinline]] void fail_to_send(Locked lock, const OutgoingMessage& message) const;
  [[noreturn]] void fail_unanswered(const Answer& answer) const;

  const std::uint32_t min_receivers_;
  const std::uint32_t retries_;
  Guarded<std::uint64_t, Locked> sent_;
  OpenRequests requests_;
  KeptMessages kept_;
  Guarded<std::list<WorkQueue>, Locked> queues_;
  Guarded<std::uint64_t, Locked> listings_seen_;
  // While a thread tends the queues: for how many of its rounds nothing has been kept.
  Guarded<std::optional<int>, Locked> idle_rounds_;
};

// One request, from when it is sent until its PendingAnswer or AnswerStream goes.
class Request {
 public:
  Request(std::shared_ptr<SenderEnd> sender, bool wants_parts) : end(std::move(sender)) {
    answer.wants_parts = wants_parts;
  }
  Request(const Request&) = delete;
  Request& operator=(const Request&) = delete;
  ~Request() { end->forget(answer); }

  const std::shared_ptr<SenderEnd> end;
  Answer answer;
};

}  // namespace tensord::detail
