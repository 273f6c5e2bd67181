#pragma once

#include <tensord/export.h>
#include <tensord/options.hpp>

#include <memory>

namespace tensord {

namespace detail {
class WatchState;
}

/// A name has a new revision, or is gone.
struct NameEvent {
  std::string name;
  std::uint64_t revision = 0;  ///< For a name that is gone, the last that the watch has reported.
  bool removed = false;        ///< Also by expiry or eviction, or because the user may no longer read it.

  bool operator==(const NameEvent&) const = default;
};

/// Follows the names under a prefix: first those that exist, and then their changes. If it is read slowly it skips
/// revisions, but it always ends up at the true state, also across a restart of the daemon.
///
/// Copies share it and any thread may call it. It does not pass to a forked child.
class TENSORD_API Watch {
 public:
  Watch() noexcept = default;

  /// Ends it, as the end of the last copy does. Calls that wait throw `closed`.
  void close() noexcept;

  /// The next event. Throws `timeout` if the watch is up to date by then, and `unavailable` after a full stop.
  NameEvent recv(Seconds timeout = kForever) const;
  /// Whether `recv` has returned all of the first listing. Until then it does not wait for a change.
  [[nodiscard]] bool synced() const;

 private:
  friend class Client;

  std::shared_ptr<detail::WatchState> state_;
};

}  // namespace tensord
