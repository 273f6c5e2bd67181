#include "broker/core/context.hpp"

#include <cassert>

#include "broker/state/invariants.hpp"
#include "shared/control.hpp"

namespace tensord::broker {

Context::Context(Settings settings)
    : settings_(std::move(settings)),
      state_(settings_.pools.size()),
      counters_{std::vector<Counters::Pool>(settings_.pools.size())} {}

void Context::reconfigure(const std::vector<PoolConfig>& pools, const UserLimits& limits, Nanos linger) {
  assert(pools.size() == settings_.pools.size());
  settings_.pools = pools;
  settings_.limits = limits;
  settings_.linger = linger;
}

void Context::set_pools(std::vector<PoolConfig> pools, std::vector<shared::ControlCell*> control_tables) {
  assert(pools.size() >= settings_.pools.size() && control_tables.size() == pools.size());
  state_.pools.resize(pools.size());
  counters_.pools.resize(pools.size());
  settings_.pools = std::move(pools);
  settings_.control_tables = std::move(control_tables);
  settings_.pools_awaited = false;
}

void Context::commit(Record record) {
  assert(leaves_nothing_behind(state_, record));
  if (watcher_ != nullptr) watcher_->before(record);
  state_.apply(record, Origin::broker);
  assert(users_are_settled(state_));
  assert(pools_are_settled(state_));
  assert(indexes_are_settled(state_));
  output_.records.push_back(std::move(record));
}

void Context::restore(State state, Ledgers ledgers) {
  assert(ledgers.size() == state.clients.size());
  state_ = std::move(state);
  ledgers_ = std::move(ledgers);
}

shared::ControlCell& Context::control_cell(const Buffer& buffer) const {
  return settings_.control_tables[buffer.pool][buffer.cell];
}

void Context::tell(EndId end) {
  const auto found = state_.channels.ends.find(end);
  if (found == state_.channels.ends.end()) return;
  ledger(found->second.client).header().channel_news.fetch_add(1);
  output_.wakes.push_back(end);
}

void Context::shrink_tables() {
  state_.names.shrink();
  state_.buffers.shrink();
}

}  // namespace tensord::broker
