#pragma once

#include "broker/lifetime/holds.hpp"

namespace tensord::broker {

// Gives a forked child holds of its own on what its parent had, kHoldsAtOnce in each event. Until that is finished,
// nothing that either of them does may be handled. The parent is not told that its Fork was handled until then, and so
// releases nothing through its ledger.
class Inheritance {
 public:
  Inheritance(Context& context, Holds& holds) : context_(context), holds_(holds) {}

  // Takes the first step, which for most parents is the only one.
  void begin(ClientId parent, ClientId child);
  void step(ClientId child);
  // The child of an unfinished fork that this client is a part of, or 0.
  [[nodiscard]] ClientId unfinished_with(ClientId client) const;
  // All steps at once.
  void finish_with(ClientId client) {
    if (!context_.state().forks.empty()) finish_unfinished_with(client);
  }

 private:
  // Returns whether that was all.
  bool copy_some(ClientId parent, ClientId child);
  void finish_unfinished_with(ClientId client);

  Context& context_;
  Holds& holds_;
  std::map<ClientId, std::size_t> next_slots_;  // By child. After a restart it starts again.
};

}  // namespace tensord::broker
