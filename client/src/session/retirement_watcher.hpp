#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

namespace tensord::detail {

class Session;

// Has a session hear of retired segments while its program is idle or waiting, so that it unmaps them and their memory
// can be used again. Its thread sleeps on the ledger, and does not keep the session alive. Any thread may call it.
class RetirementWatcher {
 public:
  // Does nothing if it is running. If no thread can be started, the session still hears with each reply.
  void start(const std::shared_ptr<Session>& session) noexcept;
  // Call it with the ledger's word when the session ends.
  void stop(std::atomic<std::uint32_t>& retirements) const noexcept;
  // The child of a fork lacks the thread.
  void forget_thread() { started_ = false; }

 private:
  std::atomic<bool> started_ = false;
};

}  // namespace tensord::detail
