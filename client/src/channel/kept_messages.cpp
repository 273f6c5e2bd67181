#include "channel/kept_messages.hpp"

#include "buffers/pool_storage.hpp"

namespace tensord::detail {

KeptMessage& KeptMessages::keep(Locked lock, const Lendable& message, List& list) {
  if (spare_.empty()) spare_.emplace_back();
  KeptMessage& kept = spare_.front();
  kept.handles.assign(message.parts().begin(), message.parts().end());
  for (const StorageRef& part : kept.handles) ++pool_storage_in(*part).loans(lock).kept;
  kept.copy(message, kept.handles);
  list.splice(list.end(), spare_, spare_.begin());
  ++count_;
  return kept;
}

KeptMessages::List::iterator KeptMessages::end(Locked lock, List& list, List::iterator message) {
  for (StorageRef& part : message->handles) {
    --pool_storage_in(*part).loans(lock).kept;
    ended_handles_.push_back(std::move(part));
  }
  message->handles.clear();
  --count_;
  const auto next = std::next(message);
  spare_.splice(spare_.begin(), list, message);
  return next;
}

void KeptMessages::drop_ended_handles(Lock& lock) {
  while (!ended_handles_.empty()) {
    StorageRef handle = std::move(ended_handles_.back());
    ended_handles_.pop_back();
    const Unlocked unlocked(lock);
    handle = {};
  }
}

}  // namespace tensord::detail
