#include "daemon/supervisor/descriptor_queue.hpp"

#include <linux/sockios.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <array>

#include "base/fail.hpp"
#include "wire/socket.hpp"

namespace tensord::daemon {
namespace {

constexpr std::size_t kLongestLabel = 64;

bool put_item(const Fd& socket, std::string_view label, int descriptor) {
  return wire::send_some(socket.get(), label, {&descriptor, 1}, false) > 0;
}

std::optional<DescriptorQueue::Item> peek_item(const Fd& socket, std::size_t label_bytes) {
  std::array<char, kLongestLabel> label{};
  wire::Received received = wire::receive_some(socket.get(), {label.data(), label_bytes}, false, MSG_PEEK);
  if (received.bytes == 0) return std::nullopt;
  if (!received.descriptors || received.descriptors->empty())
    fail(Code::out_of_memory, "the daemon is out of descriptors; raise ulimit -n");
  return DescriptorQueue::Item{{label.data(), received.bytes}, std::move(received.descriptors->front())};
}

// The kernel closes its descriptor, and drops the rest of a packet.
void drop_item(const Fd& socket) {
  char first = 0;
  ::recv(socket.get(), &first, 1, MSG_DONTWAIT);
}

int bytes_waiting_in(const Fd& socket) {
  int bytes = 0;
  ::ioctl(socket.get(), SIOCINQ, &bytes);
  return bytes;
}

}  // namespace

void DescriptorQueue::push(const std::string& label, int descriptor) {
  if (last_page_ && put_item(last_page_, label, descriptor)) return;
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0)
    fail_errno("cannot make a socket pair");
  Fd page(ends[0]);
  const Fd reading_end(ends[1]);
  if (!put_item(page, label, descriptor) || !put_item(in_, "p", reading_end.get()))
    fail_errno("the keeper is stuck, and no more descriptors can wait for it; continue it");
  last_page_ = std::move(page);
}

std::optional<DescriptorQueue::Item> DescriptorQueue::front() {
  for (; open_first_page(); drop_first_page()) {
    if (std::optional<Item> item = peek_item(first_page_, kLongestLabel)) return item;
  }
  last_page_.reset();
  return std::nullopt;
}

void DescriptorQueue::pop() { drop_item(first_page_); }

void DescriptorQueue::sift(const std::function<bool(const Item&)>& stays) {
  // What stays goes to new pages.
  last_page_.reset();
  for (int pages = bytes_waiting_in(out_); pages > 0 && open_first_page(); --pages) {
    for (std::optional<Item> item; (item = peek_item(first_page_, kLongestLabel)); pop()) {
      if (stays(*item)) push(item->label, item->descriptor.get());
    }
    drop_first_page();
  }
}

bool DescriptorQueue::open_first_page() {
  if (first_page_) return true;
  if (std::optional<Item> page = peek_item(out_, 1)) first_page_ = std::move(page->descriptor);
  return static_cast<bool>(first_page_);
}

void DescriptorQueue::drop_first_page() {
  first_page_.reset();
  drop_item(out_);
}

}  // namespace tensord::daemon
