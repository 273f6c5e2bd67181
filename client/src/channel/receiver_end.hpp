#pragma once

#include "channel/end.hpp"
#include "channel/own_load.hpp"

namespace tensord::detail {

// The receiving end of a channel: it takes messages from its senders in turn.
class ReceiverEnd final : public End, public std::enable_shared_from_this<ReceiverEnd> {
 public:
  ReceiverEnd(ClientState& client, std::string_view channel, const ReceiverOptions& options, const Group& group);

  // Takes the next message if that is there and needs nothing of the daemon. It never waits.
  bool receive_at_once(Message& message);
  // The message stays empty if the time is up. `adds_to_batch` says that the program has yet to work on what it has
  // received last.
  [[gnu::noinline]] void receive(Message& message, Nanos timeout, bool adds_to_batch = false);
  std::uint64_t dropped();
  int descriptor();
  [[noreturn, gnu::cold]] void fail_nothing_came() const;

 private:
  // Its replies are calls on this end.
  friend class Question;

  [[nodiscard]] bool finished(Locked lock) const { return until_closed_ && links_.all_gone(lock); }
  bool take_known(Locked lock, Message& message);
  [[gnu::noinline, gnu::flatten]] bool take_next(Lock& lock, Taken& taken);
  [[gnu::noinline, gnu::flatten]] bool open_taken(Lock& lock, Taken& taken, Message& message);
  // Leaves the descriptor readable if a call would find something, and otherwise has it become so when one would.
  [[gnu::noinline]] void update_descriptor(Locked lock);

  const bool until_closed_;
  OwnLoad load_;
  Guarded<std::size_t, Locked> turn_;
  Guarded<bool, Locked> raised_;
};

}  // namespace tensord::detail
