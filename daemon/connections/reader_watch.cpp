#include "daemon/connections/reader_watch.hpp"

#include <linux/sockios.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>

#include <array>
#include <span>

#include "base/descriptors.hpp"

namespace tensord::daemon {

bool all_read(int socket) {
  // This counts the kernel's memory, hundreds of bytes for each write. While it wakes us for the last one, 1 is left.
  int bytes = 0;
  return ::ioctl(socket, SIOCOUTQ, &bytes) != 0 || bytes <= 1;
}

ReaderWatch::ReaderWatch(EventLoop& loop) : epoll_(new_epoll()), watch_(loop, epoll_.get(), [this] { on_events(); }) {
  watch_.await_readable();
}

bool ReaderWatch::add(int socket, Task callback) {
  if (callbacks_.contains(socket)) return true;
  epoll_event event{.events = EPOLLOUT | EPOLLET, .data = {.fd = socket}};
  if (::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, socket, &event) != 0) return false;
  callbacks_.emplace(socket, std::move(callback));
  return true;
}

void ReaderWatch::remove(int socket) {
  if (callbacks_.erase(socket) != 0) ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, socket, nullptr);
}

void ReaderWatch::on_events() {
  std::array<epoll_event, 64> events{};
  const int count = ::epoll_wait(epoll_.get(), events.data(), events.size(), 0);
  for (const epoll_event& event : std::span(events).first(std::max(count, 0))) {
    // A copy, because it may remove itself.
    if (const auto found = callbacks_.find(event.data.fd); found != callbacks_.end()) Task(found->second)();
  }
  watch_.await_readable();
}

}  // namespace tensord::daemon
