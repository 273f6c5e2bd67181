#include <tensord/watch.hpp>

#include "base/at_exit.hpp"
#include "base/interrupt.hpp"
#include "base/text.hpp"
#include "connection/time_limit.hpp"
#include "session/client_state.hpp"
#include "watch/name_tracker.hpp"
#include "wire/limits.hpp"

namespace tensord {
namespace detail {

// What the copies of a Watch share. No lock is held during a request, since a task may sleep in it. So several callers
// may ask the same at once, and only the first reply is taken.
class WatchState {
 public:
  // It stays with this one of the client's sessions, so that it cannot slip over a full stop unnoticed.
  WatchState(ClientState& client, Session& session, std::string_view prefix)
      : client_(client.shared_from_this()), session_(session), prefix_(prefix), tracker_(std::in_place, prefix_) {}
  WatchState(const WatchState&) = delete;
  WatchState& operator=(const WatchState&) = delete;
  ~WatchState() { close(); }

  // Goes on until it is known whether there are any names.
  void begin() {
    const auto is_ready = [this](const WatchLock& lock) {
      return tracker_(lock).has_event() || tracker_(lock).synced();
    };
    while (!is_ready(WatchLock(mutex_))) ask(0);
  }

  NameEvent recv(Seconds timeout) {
    const TimeLimit limit(timeout);
    const Nanos deadline = later_by(monotonic_now(), from_seconds(timeout.count()));
    for (bool is_up_to_date = false;;) {
      require_open();
      if (const WatchLock lock(mutex_); tracker_(lock).has_event()) return tracker_(lock).take_event();
      const Nanos left = time_until(deadline, monotonic_now());
      if (is_up_to_date && left == 0) fail(Code::timeout, "timed out: no name under ", quote(prefix_), " has changed");
      check_interrupt();
      is_up_to_date = ask(left);
    }
  }

  bool synced() {
    require_own_process();
    return tracker_(WatchLock(mutex_)).synced();
  }

  void close() noexcept {
    if (fork_depth_ == fork_depth && !closed_.exchange(true)) unwatch();
  }

 private:
  class Mutex : public std::mutex {};
  using WatchLock = std::unique_lock<Mutex>;

  // One request. Returns whether the daemon had nothing further to tell.
  bool ask(Nanos timeout) {
    WatchLock lock(mutex_);
    if (tracker_(lock).has_event()) return false;
    const std::uint64_t replies = tracker_(lock).replies();
    wire::Call request = tracker_(lock).next_request(timeout);
    lock.unlock();
    Response response = call(std::move(request));
    lock.lock();
    if (tracker_(lock).replies() != replies) return false;
    auto* page = std::get_if<wire::Names>(&response.reply.result);
    if (page == nullptr) return tracker_(lock).take(std::move(response.as<wire::NameChanges>()));
    tracker_(lock).take(std::move(*page));
    return false;
  }

  Response call(wire::Call request) {
    const std::atomic<bool>* outer = std::exchange(call_context().closed, &closed_);
    const AtExit done([&] {
      call_context().closed = outer;
      // The request may have begun the watch after close() had ended it.
      if (fork_depth_ == fork_depth && closed_) unwatch();
    });
    try {
      Response response = session_.call(std::move(request));
      require_own_process();
      return response;
    } catch (const Error& error) {
      require_open();
      // A client closes the session that it replaces.
      if (error.code() != Code::closed || !session_.gone()) throw;
    }
    fail(Code::unavailable, "the daemon that this watch followed has made a full stop; make a new watch");
  }

  void unwatch() noexcept {
    const std::uint64_t number = tracker_(WatchLock(mutex_)).number();
    session_.connection().notify(wire::Unwatch{number});
  }

  void require_own_process() const {
    if (fork_depth_ != fork_depth) fail(Code::closed, "the watch stayed with the parent of a fork; make a new one");
  }

  void require_open() const {
    require_own_process();
    if (closed_ || client_->is_closed()) fail(Code::closed, "the watch of ", quote(prefix_), " is closed");
  }

  const std::shared_ptr<ClientState> client_;
  Session& session_;
  const std::string prefix_;
  const std::uint32_t fork_depth_ = fork_depth;
  std::atomic<bool> closed_ = false;
  Mutex mutex_;
  Guarded<NameTracker, Held<Mutex>> tracker_;
};

}  // namespace detail

namespace {

detail::WatchState& state_of_watch(const std::shared_ptr<detail::WatchState>& state) {
  if (!state) fail(Code::closed, "the watch is empty; get one from Client::watch()");
  return *state;
}

}  // namespace

Watch Client::watch(std::string_view prefix) const {
  wire::check_text("prefix", prefix);
  detail::ClientState& client = detail::ClientState::of(*this);
  detail::Session& session = client.session();
  if (!session.has_feature(wire::kWatch)) fail(Code::unsupported, "this daemon is too old to watch names; upgrade it");
  Watch made;
  made.state_ = std::make_shared<detail::WatchState>(client, session, prefix);
  made.state_->begin();
  return made;
}

void Watch::close() noexcept {
  if (state_) state_->close();
}

NameEvent Watch::recv(Seconds timeout) const { return state_of_watch(state_).recv(timeout); }

bool Watch::synced() const { return state_of_watch(state_).synced(); }

}  // namespace tensord
