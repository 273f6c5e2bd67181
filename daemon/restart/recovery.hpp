#pragma once

#include <set>

#include "daemon/clients/client_registry.hpp"

namespace tensord::daemon {

// A daemon's first event. It matches what the journal says with the descriptors that came from the store, gives both to
// the parts that will own them, and has the store drop the rest. What the store has lost is reported, and memory that
// a lost client may still use is never given out again.
//
// Every other part must have taken its descriptors from the supervisor before.
class Recovery {
 public:
  struct Parts {
    Supervisor& supervisor;
    const std::vector<Pool>& pools;
    SegmentStore& segments;
    LinkStore& links;
    broker::Broker& broker;
    Committer& committer;
    ClientRegistry& clients;
  };
  explicit Recovery(const Parts& parts) : parts_(parts) {}

  // `identity` is that of this daemon's POSIX segments.
  void run(broker::State state, const std::string& identity, bool restarted);

 private:
  void recover_segments(const broker::State& state, const std::string& identity);
  void recover_clients(const broker::State& state);

  Parts parts_;
  broker::RecoveredResources found_;
  // The clients whose descriptors the store has lost, each with an empty ledger in the place of its own.
  std::map<broker::ClientId, MappedFile> unreachable_;
};

}  // namespace tensord::daemon
