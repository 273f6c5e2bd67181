#include "channel/sleeper.hpp"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include "base/descriptors.hpp"
#include "base/fail.hpp"
#include "base/interrupt.hpp"
#include "channel/channel_link.hpp"

namespace tensord::detail {
namespace {

// A peer can clear a wake word that it shares, and a daemon that is gone for good wakes nobody.
constexpr Nanos kLongestSleep = kSecond;

void add_to(const KeptFd& epoll, int descriptor, std::uint32_t events) {
  epoll_event event{.events = events, .data = {.fd = descriptor}};
  if (::epoll_ctl(epoll.get(), EPOLL_CTL_ADD, descriptor, &event) != 0)
    fail_errno("cannot watch a channel's descriptor");
}

}  // namespace

// Edge-triggered, so that a socket whose peer has closed it does not stay ready.
Sleeper::Sleeper(Nanos spin, Fd daemon_socket)
    : spin_(spin),
      spinner_(spin),
      daemon_socket_(std::move(daemon_socket)),
      epoll_(KeptFd::marked(new_epoll())),
      interruption_(KeptFd::marked(new_eventfd())) {
  add(daemon_socket_);
  add_to(epoll_, interruption_.get(), EPOLLIN | EPOLLET);
}

void Sleeper::add(Locked lock, const ChannelLink& link) { add(link.socket(lock)); }

void Sleeper::add(const KeptFd& socket) {
  add_to(epoll_, socket.get(), EPOLLIN | EPOLLET);
  sockets_[socket.number()] = &socket;
}

// Closing it would not be enough, because the daemon has the same socket open.
void Sleeper::remove(Locked lock, const ChannelLink& link) {
  ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, link.socket(lock).get(), nullptr);
  sockets_.erase(link.socket(lock).number());
}

void Sleeper::forget_links(Locked /*lock*/) {
  must_forget_links_ = is_waiting_;
  if (!is_waiting_) links_.clear();
}

void Sleeper::begin(Locked lock, std::uint32_t reasons, const std::vector<std::shared_ptr<ChannelLink>>& links) {
  reasons_ = reasons;
  scheduler_ = usable_scheduler();
  if (links_ != links) links_ = links;
  is_waiting_ = true;
  watched_.clear();
  watch(lock, interruptions_, interruptions_.load(std::memory_order_relaxed));
}

bool Sleeper::wait(Nanos deadline) { return poll(deadline) || sleep(deadline); }

bool Sleeper::sleep(Nanos deadline) {
  if (spin_ == kNever && scheduler_ == nullptr) return false;
  const Nanos slice = scheduler_ == nullptr && is_interruptible() ? kSleepSlice : kLongestSleep;
  const Nanos duration = deadline == kNever ? slice : std::min(slice, time_until(deadline, monotonic_now()));
  if (uses_futex()) {
    sleep_on_futex(duration);
  } else {
    sleep_in_epoll(duration);
  }
  return changed();
}

bool Sleeper::changed() const {
  for (const Watched& watched : watched_) {
    if (watched.word->load() == watched.seen) continue;
    if (watched.borrower != nullptr) watched.borrower->prefetch_loans_of(*watched.entry);
    return true;
  }
  return false;
}

bool Sleeper::poll(Nanos deadline) {
  const auto changes_soon = [this] { return soon([this] { return changed(); }, 1 + 256 / watched_.size()); };
  // A task must not keep its thread from the others for long.
  if (scheduler_ != nullptr) deadline = std::min(deadline, monotonic_now() + kMillisecond);
  if (spin_ != kNever) return spinner_.poll(changes_soon, deadline);
  // The clock is first read after a look, and then seldom: what comes meanwhile must wait for it.
  constexpr std::size_t kLooksBetweenClocks = 8;
  if (changes_soon()) return true;
  for (const Nanos end = std::min(deadline, monotonic_now() + kSleepSlice); monotonic_now() < end;) {
    if (soon(changes_soon, kLooksBetweenClocks)) return true;
  }
  return false;
}

void Sleeper::sleep_on_futex(Nanos duration) {
  std::atomic<std::uint32_t>& wake_word = links_.front()->own_wake_word().word;
  const std::uint32_t asked = reasons_ | shared::kByFutex;
  const std::uint32_t value = wake_word.fetch_or(asked) | asked;
  if (!changed()) shared::futex_wait(wake_word, value, duration);
}

void Sleeper::sleep_in_epoll(Nanos duration) {
  for (const auto& link : links_) arm_descriptor(*link, reasons_);
  if (changed()) return;
  if (scheduler_ != nullptr) scheduler_->sleep(0, epoll_.get(), monotonic_now() + std::exchange(duration, 0));
  find_ready(static_cast<int>((duration + kMillisecond - 1) / kMillisecond), ready_);
}

void Sleeper::find_ready(int milliseconds, std::vector<int>& ready) const {
  std::array<epoll_event, 64> events;
  const int count = ::epoll_wait(epoll_.get(), events.data(), events.size(), milliseconds);
  for (int index = 0; index < count; ++index) ready.push_back(events[index].data.fd);
}

// Returns whether any of them was a socket. Another thread may have closed one meanwhile.
bool Sleeper::drain(Locked /*lock*/, std::vector<int>& ready) {
  std::erase_if(ready, [this](int descriptor) { return !sockets_.contains(descriptor); });
  std::array<char, 256> bytes;
  for (const int socket : ready) ::recv(sockets_.at(socket)->get(), bytes.data(), bytes.size(), MSG_DONTWAIT);
  const bool any = !ready.empty();
  ready.clear();
  return any;
}

void Sleeper::end(Locked lock) {
  is_waiting_ = false;
  if (must_forget_links_) forget_links(lock);
  // What it takes from the sockets may be what the event loop waits for.
  if (!ready_.empty() && drain(lock, ready_) && has_descriptor(lock)) raise_descriptor(lock);
}

bool Sleeper::daemon_is_there() const {
  pollfd socket{.fd = daemon_socket_.get()};
  return ::poll(&socket, 1, 0) <= 0;
}

void Sleeper::interrupt(Locked /*lock*/) {
  ++interruptions_;
  if (!uses_futex()) return static_cast<void>(::eventfd_write(interruption_.get(), 1));
  shared::WakeWord& wake_word = links_.front()->own_wake_word();
  wake_word.word.fetch_add(shared::kWakeStep);
  shared::futex_wake_all(wake_word.word);
}

int Sleeper::descriptor(Locked lock) {
  if (outer_.get() >= 0) return outer_.number();
  KeptFd outer = KeptFd::marked(new_epoll());
  flag_ = KeptFd::marked(new_eventfd());
  add_to(outer, epoll_.get(), EPOLLIN);
  add_to(outer, flag_.get(), EPOLLIN);
  outer_ = std::move(outer);
  raise_descriptor(lock);
  return outer_.get();
}

void Sleeper::raise_descriptor(Locked /*lock*/) const { ::eventfd_write(flag_.get(), 1); }

bool Sleeper::clear_descriptor(Locked lock) {
  eventfd_t count = 0;
  ::eventfd_read(flag_.get(), &count);
  std::vector<int> ready;
  find_ready(0, ready);
  const bool any = !ready.empty();
  drain(lock, ready);
  return any;
}

void Sleeper::arm_descriptor(const ChannelLink& link, std::uint32_t reasons) {
  link.own_wake_word().word.fetch_or(reasons | shared::kBySocket);
}

}  // namespace tensord::detail
