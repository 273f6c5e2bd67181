#pragma once

#include "base/at_exit.hpp"
#include "base/fail.hpp"
#include "base/mapped_file.hpp"
#include "broker/broker.hpp"
#include "shared/control.hpp"

namespace tensord::test {

// A broker with the memory that a server would map for it.
class Rig {
 public:
  explicit Rig(broker::Settings settings) : broker(with_tables(std::move(settings))) {}

  broker::ClientId add_client(const broker::Peer& peer, bool knows_sparse = false) {
    MappedFile memory = MappedFile::zeros(shared::kLedgerBytes);
    const broker::ClientId id = broker.add_client(peer, new_secret(), shared::Ledger(memory.data()), now, knows_sparse);
    ledgers_[id] = std::move(memory);
    return id;
  }

  // The child inherits these holds, each with its length.
  broker::ClientId fork(broker::ClientId parent, const std::map<shared::HoldId, std::uint64_t>& holds) {
    MappedFile memory = MappedFile::zeros(shared::kLedgerBytes);
    const shared::Ledger ledger(memory.data());
    for (const auto& [hold, length] : holds) ledger.grant(hold, length, shared::kElsewhere | shared::kWatched);
    const AtExit published([this] { broker.publish(); });
    const broker::ClientId id = broker.fork_client(parent, {new_secret(), secrets_}, ledger, now);
    ledgers_[id] = std::move(memory);
    return id;
  }

  void kill(broker::ClientId client) {
    broker.remove_client(client, now);
    ledgers_.erase(client);
  }

  [[nodiscard]] shared::Ledger ledger(broker::ClientId client) const {
    return shared::Ledger(ledgers_.at(client).data());
  }
  [[nodiscard]] shared::ControlCell* control_table(broker::PoolId pool) const {
    return reinterpret_cast<shared::ControlCell*>(tables_.at(pool).data());
  }
  std::string new_secret() { return cat("sixteen bytes or more ", ++secrets_); }

 private:
  broker::Settings with_tables(broker::Settings settings) {
    for (std::size_t pool = 0; pool < settings.pools.size(); ++pool) {
      tables_.push_back(MappedFile::zeros(shared::kControlTableBytes));
      settings.control_tables.push_back(reinterpret_cast<shared::ControlCell*>(tables_.back().data()));
    }
    return settings;
  }

  std::vector<MappedFile> tables_;
  std::map<broker::ClientId, MappedFile> ledgers_;
  std::uint64_t secrets_ = 0;

 public:
  broker::Broker broker;
  Nanos now = kSecond;
};

}  // namespace tensord::test
