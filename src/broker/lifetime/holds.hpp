#pragma once

#include "broker/core/context.hpp"

namespace tensord::broker {

class Loans;

// How many holds one event adds or ends for a client that forks or has died. It takes a millisecond or two.
inline constexpr std::size_t kHoldsAtOnce = 1024;

// Clients' references to buffers, and their words in the ledgers.
//
// A client releases a hold by changing its ledger, which the daemon does not see at once. That matters only where the
// hold may be the last thing to keep memory from others. Such a hold is watched, which makes its client send a release
// signal, and two rules say when:
//   - Each hold on a buffer that has been shared and has no daemon reference is watched.
//   - While an allocation waits for room, each hold that could make room for it is watched.
// Every other release is collected at the client's next request, by aging, or when someone asks.
//
// Holds and Loans call each other, which is the broker's only cycle: a lent hold that ends has its loans taken over,
// and a takeover that ends can end holds. Neither frees a buffer. They list it, and the Collector frees it.
class Holds {
 public:
  Holds(Context& context, Loans& loans) : context_(context), loans_(loans) {}

  Outcome serve(Call& call, const wire::Open& open) const;
  void serve(ClientId client, const wire::Release& released);

  // Throws unless the caller has it.
  [[nodiscard]] const Hold& hold_of(const Call& call, HoldId hold) const;
  [[nodiscard]] wire::Grant describe(const Hold& hold) const;
  // A new hold. The buffer is new, or its other holds are already marked as shared.
  wire::Grant grant(ClientId client, Part part);
  // The same for one that the client's ledger lists already.
  void add(ClientId client, HoldId hold, Part part);
  // Comes before the client is told where the buffer lies.
  void note_mapped(ClientId client, BufferId buffer);

  // Comes before anyone else gains a reference to the hold's buffer.
  void mark_shared(ClientId client, HoldId hold);
  // The same for all holds on a buffer that is on loan. It also stops the buffer's reuse from a cache.
  void mark_all_shared(BufferId buffer);

  // Ends the hold if it is not in use, and otherwise makes sure that its release is heard of.
  void watch(ClientId client, HoldId hold);
  // Ends the hold unless `seen` says that it is in use, or the client has changed its word since.
  bool revoke(ClientId client, HoldId hold, shared::HoldWord seen);
  // Ends the hold, if there is one, whatever its word says.
  void release(ClientId client, HoldId hold);
  // Ends the holds that the client has released through its ledger.
  void collect_releases(ClientId client);
  // Ends the released and the cached holds on a buffer, other than those of `caller`.
  void collect_releases_on(BufferId buffer, ClientId caller);

  // Follows the record by which a name, a ticket, a gradient or a takeover let go of these buffers.
  void daemon_refs_dropped(const StoredValue& value);
  // The same for a name, which the buffers that only clients keep now remember.
  void name_dropped(const std::string& name, std::uint64_t revision, const StoredValue& value);
  // Removes and returns a buffer that has lost its last holder during this event, or 0.
  BufferId take_unheld() {
    if (unheld_.empty()) return 0;
    const BufferId buffer = unheld_.back();
    unheld_.pop_back();
    return buffer;
  }

 private:
  void drop(ClientId client, HoldId hold, shared::HoldWord last);

  Context& context_;
  Loans& loans_;
  // A list and no recursion, because a chain of gradients can be long.
  std::vector<BufferId> unheld_;
};

}  // namespace tensord::broker
