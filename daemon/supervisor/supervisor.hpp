#pragma once

#include <map>
#include <memory>
#include <string>

#include "base/time.hpp"
#include "daemon/supervisor/keeper_line.hpp"

namespace tensord::daemon {

// What a descriptor in the store is. Its name there is this letter and an id in base 64, which like the journal must
// mean the same to every later daemon.
enum class Kept : char {
  listener = 'a',
  replacement = 'r',  // For a listener that was deleted.
  place = 'p',
  inotify = 'i',
  lock = 'k',
  backlog = 'q',  // 0 and 1.
  blame = 'b',
  config = 'f',
  journal = 'j',        // 0 and 1.
  control_table = 'c',  // By pool.
  segment = 's',
  lifeline = 'l',  // By client.
  ledger = 'e',    // By client.
  // By end: the two sides of its socket pair.
  news_out = 'n',
  news_in = 'o',
  member_load = 'w',  // By end.
  // By link: its memory, and the two sides of its socket pair.
  link = 'm',
  link_sender = 'x',
  link_receiver = 'y',
};

// Whoever has started this process: systemd, the keeper, or nobody that it can talk to. The first two can have a store
// of descriptors, which they hand to each daemon that they start.
//
// A descriptor goes into the store before the record that needs it goes into the journal, and leaves it after the
// record that ends it. So the next daemon may find too many, but not too few.
class Supervisor {
 public:
  // Takes over what the environment says was inherited. Unless `trust_systemd`, systemd's variables are meant for the
  // program that started this one, and are removed.
  explicit Supervisor(bool trust_systemd);

  [[nodiscard]] bool has_store() const { return capacity_ != 0; }
  // Null unless it is the keeper.
  [[nodiscard]] KeeperLine* keeper() const { return keeper_.get(); }
  // How many descriptors may be in the store. It would drop more without a word.
  [[nodiscard]] std::uint64_t capacity() const { return capacity_; }
  // How often it wants to be told "WATCHDOG=1", or kNever.
  [[nodiscard]] Nanos heartbeat() const { return heartbeat_; }

  // Each gives an inherited descriptor, or none. It stays in the store.
  Fd take_listener() { return std::move(listener_); }
  Fd take(Kept kind, std::uint64_t id = 0);
  std::map<std::uint64_t, Fd> take_all(Kept kind);

  // Without a store these do nothing.
  void keep(Kept kind, std::uint64_t id, int descriptor) const;
  void forget(Kept kind, std::uint64_t id) const;
  // Removes all that was inherited and not taken.
  void forget_the_rest();

  // A message of sd_notify(3), such as "READY=1".
  void tell(const std::string& message) const;

 private:
  void connect_to_keeper(Fd socket);
  void remove(const std::string& name) const;

  std::unique_ptr<KeeperLine> keeper_;
  Fd listener_;
  std::map<std::string, Fd> inherited_;
  std::uint64_t capacity_ = 0;
  Nanos heartbeat_ = kNever;
};

// Lets this process have as many descriptors as it may, and says how many.
std::uint64_t raise_descriptor_limit();

}  // namespace tensord::daemon
