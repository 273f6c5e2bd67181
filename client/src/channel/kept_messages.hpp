#pragma once

#include <list>

#include "channel/outgoing_message.hpp"
#include "threads/session_lock.hpp"

namespace tensord::detail {

// A message that a sender may have to give to another member of a group. Its handles keep its buffers meanwhile.
struct KeptMessage : Lendable {
  std::vector<StorageRef> handles;
  std::uint64_t position = 0;  // In the link of the member that has it.
  std::uint32_t retries_left = 0;
  bool wants_parts = false;

  [[nodiscard]] bool is_request() const { return envelope.has(Envelope::kRequest); }
};

// Makes and ends a sender's kept messages. It uses their memory again, so that sending needs no heap.
class KeptMessages {
 public:
  using List = std::list<KeptMessage>;

  // At the end of the list.
  KeptMessage& keep(Locked lock, const Lendable& message, List& list);
  // Returns the one that followed it. Its handles go in let_go().
  List::iterator end(Locked lock, List& list, List::iterator message);
  void let_go(Lock& lock) {
    if (!ended_handles_.empty()) drop_ended_handles(lock);
  }
  [[nodiscard]] bool any(Locked /*lock*/) const { return count_ != 0 || !ended_handles_.empty(); }

 private:
  [[gnu::noinline]] void drop_ended_handles(Lock& lock);

  List spare_;
  std::size_t count_ = 0;
  std::vector<StorageRef> ended_handles_;
};

}  // namespace tensord::detail
