#pragma once

#include <functional>
#include <optional>

#include "channel/channel_registry.hpp"
#include "connection/connection_lock.hpp"
#include "session/buffer_lifecycle.hpp"
#include "session/fenced_releases.hpp"

namespace tensord::detail {

// Makes the child of a fork a client of its own, with holds on the buffers that its parent has in use.
//
// Before the fork, the parent makes the child a lifeline, a ledger and a connection, and sends the daemon their other
// ends. It waits for no reply, so a daemon that is stopped or restarting does not stop a fork. Afterwards each side
// closes the other's descriptors. Where that fails, as when the parent is out of descriptors, the child keeps the
// parent's presence instead, and the parent never releases what the child has.
class ForkHandoff {
 public:
  // The references are kept. In the child, it replaces the connection.
  ForkHandoff(std::shared_ptr<Connection>& connection, HoldTable& holds, Guarded<Mappings, Locked>& mappings,
              BufferLifecycle& buffers, Guarded<FencedReleases, Locked>& fenced, ChannelRegistry& channels)
      : connection_(connection),
        holds_(holds),
        mappings_(mappings),
        buffers_(buffers),
        fenced_(fenced),
        channels_(channels) {}

  // It keeps the lock, and the connection's, until one of the other two is called.
  void prepare(Lock lock) noexcept;
  void finish_in_parent() noexcept;
  void finish_in_child() noexcept;

  // Takes a storage whose last handle has gone if a child still needs it, and returns whether it did. A thread then
  // repeats `retry` until that returns true.
  bool keep_for_child(Locked lock, PoolStorage& storage, std::function<bool()> retry) noexcept;
  // For `retry`: what was kept, to be released again, or nothing while it is too early.
  std::optional<std::vector<PoolStorage*>> take_kept(Locked lock) noexcept;

 private:
  // What a parent makes for its child.
  struct ChildSession {
    MappedFile ledger;
    std::shared_ptr<Connection> connection;
    // The holds that it gets on what the parent has on loan.
    std::vector<std::pair<PoolStorage*, shared::HoldId>> borrowed;
  };

  [[nodiscard]] std::vector<PoolStorage*> inheritable(Locked lock) const;
  void obtain_holds_for_loans(Locked lock);
  bool prepare_child(Locked lock);
  bool fill_ledger(Locked lock, ChildSession& child, wire::Fork& fork);
  void switch_connection(Locked lock, std::optional<ChildSession>& child) noexcept;

  std::shared_ptr<Connection>& connection_;
  HoldTable& holds_;
  Guarded<Mappings, Locked>& mappings_;
  BufferLifecycle& buffers_;
  Guarded<FencedReleases, Locked>& fenced_;
  ChannelRegistry& channels_;

  // Only during a fork.
  Lock lock_;
  ConnectionLock connection_lock_;
  std::optional<ChildSession> child_;

  std::vector<PoolStorage*> kept_;
  bool retries_in_background_ = false;
};

}  // namespace tensord::detail
