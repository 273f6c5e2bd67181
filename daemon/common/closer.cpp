#include "daemon/common/closer.hpp"

#include <fcntl.h>
#include <linux/sockios.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <array>
#include <deque>
#include <mutex>
#include <system_error>
#include <thread>

#include "base/mapped_file.hpp"
#include "shared/ledger.hpp"

namespace tensord::daemon {

struct Closer::Queue {
  struct Item {
    Fd descriptor;
    bool drain = false;
  };

  void run() {
    std::unique_lock lock(mutex);
    while (!items.empty()) {
      Item item = std::move(items.front());
      lock.unlock();
      // With no room for them, the kernel closes the descriptors that come with the bytes.
      std::array<char, 4096> bytes;
      while (item.drain && ::recv(item.descriptor.get(), bytes.data(), bytes.size(), MSG_DONTWAIT) > 0) {
      }
      item.descriptor.reset();
      lock.lock();
      items.pop_front();
    }
    running = false;
  }

  std::mutex mutex;
  std::deque<Item> items;
  bool running = false;
};

Closer::Closer() : queue_(std::make_shared<Queue>()) {}

void Closer::close(std::vector<Fd>& descriptors) {
  for (Fd& descriptor : descriptors) {
    if (descriptor && !is_sealed_memfd(descriptor.get(), shared::kLedgerBytes)) push(std::move(descriptor), false);
  }
  descriptors.clear();
}

void Closer::discard_input(const Fd& socket) {
  ::shutdown(socket.get(), SHUT_RDWR);
  int bytes = 0;
  if (::ioctl(socket.get(), SIOCINQ, &bytes) == 0 && bytes > 0)
    push(Fd(::fcntl(socket.get(), F_DUPFD_CLOEXEC, 0)), true);
}

std::size_t Closer::backlog() const {
  const std::lock_guard lock(queue_->mutex);
  return queue_->items.size();
}

void Closer::push(Fd descriptor, bool drain) {
  const std::lock_guard lock(queue_->mutex);
  queue_->items.push_back({std::move(descriptor), drain});
  if (std::exchange(queue_->running, true)) return;
  try {
    std::thread([queue = queue_] { queue->run(); }).detach();
  } catch (const std::system_error&) {
    // The next descriptor tries again.
    queue_->running = false;
  }
}

}  // namespace tensord::daemon
