#pragma once

#include <tensord/channel.hpp>

#include "base/at_exit.hpp"
#include "channel/end_links.hpp"
#include "channel/waiters.hpp"
#include "connection/time_limit.hpp"
#include "session/session.hpp"
#include "threads/fork_exclusion.hpp"

namespace tensord::detail {

// The private parts of the public channel classes.
struct ChannelAccess {
  static Sender sender(std::shared_ptr<SenderEnd> end) {
    Sender sender;
    sender.end_ = std::move(end);
    return sender;
  }
  static Receiver receiver(std::shared_ptr<ReceiverEnd> end) {
    Receiver receiver;
    receiver.end_ = std::move(end);
    return receiver;
  }
  static PendingAnswer pending(std::shared_ptr<Request> request) {
    PendingAnswer pending;
    pending.state_ = std::move(request);
    return pending;
  }
  static AnswerStream stream(std::shared_ptr<Request> request) {
    AnswerStream stream;
    stream.state_ = std::move(request);
    return stream;
  }
  // False if try_wait() or try_next() would find nothing. It never waits for the daemon's news.
  static bool may_be_settled(const PendingAnswer& pending) noexcept;
  static bool may_be_settled(const AnswerStream& stream) noexcept;
  static bool has_most_requests(const Sender& sender);
  // recv_batch(), for a caller that keeps what has come if it is interrupted. `batch` may have messages already.
  static void fill_batch(const Receiver& receiver, std::vector<Message>& batch, std::size_t max_size, Seconds max_wait,
                         Seconds timeout);
  // try_recv() for a further message of a batch.
  static Message add_to_batch(const Receiver& receiver, Nanos timeout = 0);
  // The usual cases of send() and try_recv(), which never wait or ask the daemon. If they return false, they have sent
  // or taken nothing.
  static bool send_at_once(const Sender& sender, const Tensor& tensor);
  static bool receive_at_once(const Receiver& receiver, Message& message);
  // try_recv() into an empty message, or recv() if it `must_come`.
  static void receive(const Receiver& receiver, Message& message, Nanos timeout, bool must_come);
  static Value& value_of(Message& message) { return message.value_; }
  static void mark_present(Message& message, std::uint64_t sequence) {
    message.sequence_ = sequence;
    message.present_ = true;
  }
  static void ask(Message& message, std::shared_ptr<Question> question) { message.question_ = std::move(question); }
};

// What a sender and a receiver have in common: being in a channel, and the steps of a call there. A call enters, which
// takes the session's lock and catches up with the daemon, waits until it can go on, and may open a message.
class End {
 public:
  End(ClientState& client, wire::Join join, Seconds spin);
  End(const End&) = delete;
  End& operator=(const End&) = delete;

  void close() noexcept;
  // Lets go of the messages that it has kept for a group, and that have been taken. Call it without the lock.
  virtual void end_taken() noexcept {}
  // Throws in the child of a fork.
  [[nodiscard]] Session& session() const {
    if (left_behind()) fail_left_behind();
    return *session_;
  }
  // Whether it stayed with the parent of a fork. It must then be neither used nor destroyed.
  [[nodiscard]] bool left_behind() const { return fork_depth.load(std::memory_order_relaxed) != fork_depth_; }

 protected:
  // Waiting for the daemon's reply lets the caller know that the other side sees the change, but is not worth much
  // time.
  static constexpr Nanos kWaitToLeave = 200 * kMillisecond;

  // A kind of end that overrides these two closes in its own destructor.
  ~End() { close(); }
  virtual void before_closing(Lock& /*lock*/) noexcept {}
  virtual void after_closing(Lock& /*lock*/) noexcept {}

  // For the length of a call. Its requests to the daemon keep its timeout, and stop when the end is closed.
  class Call {
   public:
    Call(const End& end, Nanos timeout, Nanos grace_without_timeout = kPatience)
        : limit_(timeout, grace_without_timeout),
          closed_(call_context().closed),
          outer_(std::exchange(closed_, &end.closed_)) {}
    Call(const Call&) = delete;
    Call& operator=(const Call&) = delete;
    ~Call() { closed_ = outer_; }

   private:
    const TimeLimit limit_;
    const std::atomic<bool>*& closed_;
    const std::atomic<bool>* const outer_;
  };

  // Throws unless it is open, and catches up with the daemon's news.
  Lock enter() {
    Lock lock = session().lock();
    catch_up(lock);
    return lock;
  }
  // The same without the news, so that it never waits.
  Lock enter_at_once() {
    Lock lock = session().lock();
    require_open();
    return lock;
  }
  // Whether catch_up() has nothing to do.
  [[nodiscard]] bool is_current(Locked lock) const {
    return !closed_ && !has_news(lock) && !session_->lost() && !session_->channels().has_departed(lock);
  }
  void catch_up(Lock& lock) {
    if (closed_ || has_news(lock) || session_->lost()) refresh(lock);
    while (session_->channels().has_departed(lock)) {
      session_->channels().free_departed(lock);
      refresh(lock);
    }
  }
  [[nodiscard]] bool has_news(Locked lock) const { return !links_.has_seen(lock, links_.news()); }
  [[nodiscard]] Sleeper& sleeper() const { return waiters_->sleeper(); }

  // Tries until the attempt succeeds or the time is up. `reasons` are shared::kForMessage and kForRoom.
  template <class Attempt>
  bool wait(Lock& lock, Nanos timeout, std::uint32_t reasons, Attempt attempt) {
    for (std::optional<Nanos> deadline; !attempt();) {
      if (!deadline) deadline = deadline_of(timeout);
      if (!await_change(lock, *deadline, reasons)) return try_last(lock, reasons, std::ref(attempt));
    }
    return true;
  }

  // Makes the message, and lets go of the lock. If the link is damaged, it cuts that and returns false with the lock.
  // If it throws, `taken.link` is still set if the message can be opened again.
  bool open(Lock& lock, Taken& taken, Message& message);
  // Leaves a link that has garbage in it.
  [[gnu::noinline]] void cut(Lock& lock, ChannelLink& link);
  // Lets go of a closed link once there is nothing more to take from it.
  void drop(Locked lock, ChannelLink& link) { links_.drop(lock, sleeper(), link, false); }

  const std::shared_ptr<ClientState> client_;
  const std::shared_ptr<Session> session_;
  const wire::Join join_;
  EndLinks links_;
  // Null only until the constructor has the daemon's socket, and there is no link until then.
  std::unique_ptr<Waiters> waiters_;
  MappedFile load_memory_;  // Empty unless it is a member of a group.
  std::atomic<bool> closed_ = false;
  // Taken messages that an interruption kept from being opened.
  Guarded<std::vector<Taken>, Locked> unopened_;

 private:
  [[gnu::noinline]] void refresh(Lock& lock);
  [[gnu::noinline]] static Nanos deadline_of(Nanos timeout);
  // Returns false if the time was up already. It may return early.
  [[gnu::noinline, gnu::flatten]] bool await_change(Lock& lock, Nanos deadline, std::uint32_t reasons);
  [[gnu::noinline]] bool try_last(Lock& lock, std::uint32_t reasons, const std::function<bool()>& attempt);
  void lead(Lock& lock, Nanos deadline, std::uint32_t reasons);
  bool leave(Lock& lock, const wire::Leave& request) noexcept;

  [[gnu::noinline]] void require_open() const;
  void require_descriptors() const;
  [[gnu::noinline]] void require_daemon() const;
  [[noreturn, gnu::cold]] void fail_left_behind() const;

  const std::uint32_t fork_depth_ = fork_depth;
  std::uint64_t id_ = 0;
  // How many calls are asking the daemon for the links.
  Guarded<std::uint32_t, Locked> refreshing_;
  Guarded<unsigned, Locked> waits_;
};

template <class Kind, class... Arguments>
std::shared_ptr<Kind> make_end(Arguments&&... arguments) {
  std::shared_ptr<Kind> end(new Kind(std::forward<Arguments>(arguments)...), [](Kind* made) {
    if (!made->left_behind()) delete made;
  });
  Session& session = end->session();
  session.channels().add_end(session.lock(), end);
  return end;
}

}  // namespace tensord::detail
