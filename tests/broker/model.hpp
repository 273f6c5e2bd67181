#pragma once

#include <optional>

#include "base/fail.hpp"
#include "broker/broker.hpp"
#include "support/trials.hpp"

namespace tensord::test {

using broker::BufferId;
using broker::ClientId;
using broker::HoldId;
using broker::PoolId;
using broker::RequestId;
using broker::SegmentId;
using broker::StoredValue;

// What the protocol promises, with no counts and no indexes: each question is answered by looking at everything.
// It does not predict where a buffer goes. It is told, and checks that the place is allowed.
struct Model {
  // The broker may end a hold that is not in use whenever it likes, and one whose word is garbage may be anything.
  enum class Use { in_use, cached, released, garbage };
  // Which holds count: those that must exist, those that may still keep memory from others, or all that are left.
  enum class Count { sure, possible, all };

  struct Hold {
    broker::Part part;
    Use use = Use::in_use;
  };
  struct Request {
    wire::Call call;
    Nanos since = 0;
    std::optional<wire::Result> result;  // Once it has taken effect.
  };
  struct Watch {
    std::string prefix;
    std::uint64_t position = 0;
    // The revisions that its client believes the names to have, and all names that it was ever allowed to see.
    std::map<std::string, std::uint64_t> view;
    std::set<std::string> allowed;
  };
  struct Client {
    broker::Peer peer;
    std::string secret;
    std::map<HoldId, Hold> holds;
    std::map<RequestId, Request> unanswered;
    std::map<RequestId, Request> unacknowledged;
    std::set<SegmentId> imports;
    std::map<std::uint64_t, Watch> watches;
    bool owes_nudge = false;
    bool spoiled_ring = false;
  };
  struct Buffer {
    wire::Grant grant;
    broker::Uid user = 0;
    bool length_known = true;
  };
  struct Segment {
    PoolId pool = 0;
    std::uint64_t size = 0;
    bool committed = false;
    bool used = false;
    bool tainted = false;
    bool may_be_tainted = false;
  };

  // Checks an event's output and takes it in.
  void observe(const broker::Output& output, const broker::State& actual);
  void expire();
  void resign(ClientId client, const std::string& name);
  void cancel(ClientId client, RequestId request);
  void remove_client(ClientId client);
  // The imports that the client watches and that are gone.
  [[nodiscard]] std::vector<SegmentId> returned(const Client& client) const;

  broker::Settings settings;
  Nanos now = 0;
  // Until then, allocations may be waiting to ask the system again.
  Nanos system_refuses_until = 0;
  std::uint64_t revision = 0;
  std::map<ClientId, Client> clients;
  std::map<SegmentId, Segment> segments;
  std::map<BufferId, Buffer> buffers;
  std::map<std::string, broker::Name> names;
  std::map<std::string, ClientId> makers;
  std::map<std::string, broker::Ticket> tickets;
  // By sponsor that has ended, the latest claim of one of its tickets.
  std::map<ClientId, Nanos> last_claims;
  std::map<broker::GradientKey, StoredValue> gradients;

 private:
  struct Turn;

  [[nodiscard]] bool may_write(const broker::Peer& peer, PoolId pool) const;
  [[nodiscard]] bool may_read(const broker::Peer& peer, PoolId pool) const;
  [[nodiscard]] bool controls(const broker::Peer& peer, const std::string& name) const;
  [[nodiscard]] std::map<std::string, std::uint64_t> visible(const broker::Peer& peer, const std::string& prefix) const;
  void widen_watches();
  void add_with_gradients(BufferId buffer, std::set<BufferId>& found) const;
  [[nodiscard]] std::set<BufferId> held(Count count) const;
  // Other clients and stored values that hold the buffer, and with `own` the client's other holds too.
  [[nodiscard]] std::size_t others(ClientId client, HoldId hold, Count count, bool own, bool writers_only) const;
  [[nodiscard]] bool surely_fits(const broker::Peer& peer, const wire::Allocate& allocate) const;
  void check_answer(const broker::Answer& answer, bool last);
  void check_evictions(const broker::State& actual);
  void check_holders(const broker::State& actual);
  void check_places(const broker::State& actual) const;
  void check_waiters() const;
};

}  // namespace tensord::test
