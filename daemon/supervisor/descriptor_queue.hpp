#pragma once

#include <functional>
#include <optional>
#include <string>

#include "base/fd.hpp"

namespace tensord::daemon {

// A queue of labelled descriptors that lies in the kernel, and so lasts as long as anyone has its two sockets.
//
// One socket holds only a few hundred messages. So each byte in this pair carries a page, which is the reading end of a
// SOCK_SEQPACKET pair, and each message in a page is a label with its descriptor. An item is read before it is removed,
// so a process that is killed may leave it there twice, but never loses it. Nothing here blocks.
class DescriptorQueue {
 public:
  struct Item {
    std::string label;
    Fd descriptor;
  };

  // The ends of a pair of stream sockets: new ones, or those of an earlier queue.
  DescriptorQueue(Fd in, Fd out) : in_(std::move(in)), out_(std::move(out)) {}

  // These throw if the queue is full or the process is out of descriptors.
  void push(const std::string& label, int descriptor);
  [[nodiscard]] std::optional<Item> front();
  // Follows a front() that gave an item.
  void pop();
  // Shows `stays` each item in order, and removes those that it turns down.
  void sift(const std::function<bool(const Item&)>& stays);

 private:
  bool open_first_page();
  void drop_first_page();

  Fd in_;
  Fd out_;
  Fd first_page_;  // Its reading end.
  Fd last_page_;   // Its writing end.
};

}  // namespace tensord::daemon
