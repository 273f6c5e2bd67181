#pragma once

#include <list>
#include <tensord/channel.hpp>

#include "base/at_exit.hpp"
#include "channel/channel_link.hpp"
#include "channel/sleeper.hpp"
#include "connection/time_limit.hpp"
#include "connection/wakeup.hpp"
#include "session/fork.hpp"
#include "session/session.hpp"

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
  // False if try_wait() would find nothing. It never waits for the daemon's news.
  static bool may_be_settled(const PendingAnswer& pending) noexcept;
  static Value& value_of(Message& message) { return message.value_; }
  static void mark_present(Message& message, std::uint64_t sequence) {
    message.sequence_ = sequence;
    message.present_ = true;
  }
  static void ask(Message& message, std::shared_ptr<Question> question) { message.question_ = std::move(question); }
};

// What a sender and a receiver have in common: being in a channel, following its links, and waiting. The session's lock
// guards it. Of the threads that wait, one sleeps for all.
class End {
 public:
  End(ClientState& client, wire::Join join, Seconds spin);
  End(const End&) = delete;
  End& operator=(const End&) = delete;

  void close() noexcept;
  // Throws in the child of a fork.
  [[nodiscard]] Session& session() const {
    if (left_behind()) fail_left_behind();
    return *session_;
  }
  // Whether it stayed with the parent of a fork. It must then be neither used nor destroyed.
  [[nodiscard]] bool left_behind() const { return fork_depth.load(std::memory_order_relaxed) != fork_depth_; }

 protected:
  ~End() { close(); }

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
    Lock lock(session().channel_mutex());
    catch_up(lock);
    return lock;
  }
  // The same without the news, so that it never waits.
  Lock enter_at_once() {
    Lock lock(session().channel_mutex());
    require_open();
    return lock;
  }
  [[nodiscard]] bool has_news() const { return news_.load(std::memory_order_acquire) != news_seen_; }

  // Tries until the attempt succeeds or the time is up. `reasons` are shared::kForMessage and kForRoom.
  template <class Attempt>
  bool wait(Lock& lock, Nanos timeout, std::uint32_t reasons, Attempt attempt) {
    return attempt() || wait_slowly(lock, timeout, reasons, std::ref(attempt));
  }
  // After this thread has changed what others may be waiting for.
  [[gnu::noinline]] void wake_others();

  // Makes the message, and lets go of the lock. If the link is damaged, it cuts that and returns false with the lock.
  // If it throws, `taken.link` is still set if the message can be opened again.
  bool open(Lock& lock, Taken& taken, Message& message);
  // Leaves a link that has garbage in it.
  [[gnu::noinline]] void cut(Lock& lock, ChannelLink& link);
  // Lets go of a closed link once there is nothing more to take from it.
  [[gnu::noinline]] void drop(ChannelLink& link, bool damaged = false);
  [[gnu::noinline]] void arm_descriptor(std::uint32_t reasons) const;
  [[gnu::noinline]] void clear_descriptor();

  const std::shared_ptr<ClientState> client_;
  const std::shared_ptr<Session> session_;
  const wire::Join join_;
  std::vector<std::shared_ptr<ChannelLink>> links_;
  std::unique_ptr<Sleeper> sleeper_;
  bool ever_linked_ = false;
  std::atomic<bool> closed_ = false;
  // Messages that were missed, apart from those that the present links count.
  std::uint64_t missed_ = 0;
  // Taken messages that an interruption kept from being opened.
  std::vector<Taken> unopened_;

 private:
  void catch_up(Lock& lock) {
    if (closed_ || has_news() || session_->lost()) refresh(lock);
    while (!session_->departed_links.empty()) {
      session_->departed_links.free_all(lock, *session_);
      refresh(lock);
    }
  }
  [[gnu::noinline]] void require_open() const;
  void require_descriptors() const;
  [[gnu::noinline]] void refresh(Lock& lock);
  bool try_refresh(Lock& lock, std::uint64_t news);
  void follow_list(const std::vector<wire::LinkRecord>& records);
  void close_link(ChannelLink& link);
  std::shared_ptr<ChannelLink> open_link(const wire::LinkRecord& record);
  bool wait_slowly(Lock& lock, Nanos timeout, std::uint32_t reasons, const std::function<bool()>& attempt);
  void lead(Lock& lock, Nanos deadline);
  [[gnu::noinline]] void follow(Lock& lock, Nanos deadline);
  void wake_followers();
  [[gnu::noinline]] void require_daemon() const;
  [[noreturn]] void fail_left_behind() const;

  const std::uint32_t fork_depth_ = fork_depth;
  const std::atomic<std::uint64_t>& news_;
  std::uint64_t news_seen_ = UINT64_MAX;  // The daemon's count never gets there.
  std::uint64_t id_ = 0;
  std::uint64_t last_link_ = 0;
  std::uint32_t refreshing_ = 0;
  std::uint64_t refreshes_done_ = 0;

  std::list<Wakeup> followers_;
  std::uint32_t wanted_ = 0;    // The reasons of all who have waited since nobody did.
  std::uint32_t watching_ = 0;  // The reasons of the thread that sleeps, if one does.
};

template <class Kind, class... Arguments>
std::shared_ptr<Kind> make_end(Arguments&&... arguments) {
  std::shared_ptr<Kind> end(new Kind(std::forward<Arguments>(arguments)...), [](Kind* made) {
    if (!made->left_behind()) delete made;
  });
  end->session().add_end(end);
  return end;
}

}  // namespace tensord::detail
