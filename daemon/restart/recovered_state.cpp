#include "daemon/restart/recovered_state.hpp"

#include <sys/mman.h>

#include <algorithm>

#include "base/text.hpp"
#include "daemon/common/log.hpp"
#include "daemon/memory/heap.hpp"

namespace tensord::daemon {
namespace {

using journal::PoolIdentity;

Fd journal_file(Supervisor& supervisor, std::uint64_t number) {
  Fd file = supervisor.take(Kept::journal, number);
  if (file) return file;
  file.reset(::memfd_create("tensord-journal", MFD_CLOEXEC));
  if (!file) fail_errno("cannot make the journal");
  supervisor.keep(Kept::journal, number, file.get());
  return file;
}

std::optional<journal::Contents> read(journal::Journal& journal) {
  try {
    return journal.read(enlarge_heap_pages);
  } catch (const Error& error) {
    fail(error.code(), "cannot take over from the daemon before, because of its journal: ", error.what(),
         ". Nothing has been destroyed. ",
         error.code() == Code::unsupported ? "Install the newer tensord again, or stop" : "Stop",
         " the service and start it again to begin empty");
  }
}

// Whether a pool that needs a driver is still on its device is known only once that driver has started. Until then it
// is taken to be.
std::vector<PoolSettings> arrange(const std::vector<PoolIdentity>& before, const Config& config) {
  const std::vector<PoolSettings> configured = pools_before_drivers(config);
  std::vector<PoolSettings> pools;
  std::set<std::string> placed;
  for (const PoolIdentity& old : before) {
    const auto same = std::ranges::find_if(configured, [&](const PoolSettings& settings) {
      return settings.pool.name == old.name && settings.pool.memory == old.memory;
    });
    PoolSettings& settings = pools.emplace_back(
        same != configured.end() ? *same : PoolSettings{.pool = {.name = old.name, .memory = old.memory}});
    settings.pool.device = old.device;
    settings.pool.removed = same == configured.end() && !(config.add_device_pools && needs_driver(old.memory));
    if (same != configured.end()) placed.insert(old.name);
  }
  for (const PoolSettings& settings : configured) {
    if (!placed.contains(settings.pool.name)) pools.push_back(settings);
  }
  if (pools.size() > shared::kMaxPools) {
    fail(Code::invalid_argument, "with those that it has had since it was last empty, the daemon would have more than ",
         shared::kMaxPools, " pools; add fewer, or stop the service and start it again to begin empty");
  }
  return pools;
}

}  // namespace

RecoveredState recover_state(const Config& config, const std::string& identity, Supervisor& supervisor,
                             RevisionMarks revisions) {
  RecoveredState found{std::move(revisions)};
  std::vector<PoolIdentity> before;
  if (supervisor.has_store()) {
    found.journal.emplace(std::array{journal_file(supervisor, 0), journal_file(supervisor, 1)});
    if (std::optional<journal::Contents> contents = read(*found.journal)) {
      found.restarted = true;
      found.state = std::move(contents->state);
      const broker::State& state = found.state;
      if (!state.clients.empty() || !state.segments.empty() || !state.disks.copies.empty() ||
          !state.disks.changes.empty())
        before = std::move(contents->pools);
    }
  }

  if (found.state.last_revision == 0) found.state.apply(broker::CountersRaised{0, found.revisions.floor()});
  found.revisions.begin_at(found.state.last_revision);

  std::vector<PoolIdentity> identities;
  for (const PoolSettings& settings : arrange(before, config)) {
    const std::size_t id = found.pools.size();
    Fd table = supervisor.take(Kept::control_table, id);
    // The table of another pool must not go to this one's users.
    if (table && id >= before.size()) {
      table.reset();
      supervisor.forget(Kept::control_table, id);
    }
    if (!table) table = new_control_table(supervisor, id);
    found.pools.emplace_back(settings, identity, std::move(table));
    identities.push_back(found.pools.back().identity());
    if (settings.pool.removed && found.state.pools[id].reserved != 0) {
      log::warning("pool ", quote(settings.pool.name), " of ", to_string(settings.pool.memory),
                   " is no longer in the config; what it holds stays until it is removed or released");
    }
  }
  found.state.pools.resize(found.pools.size());
  if (found.journal) found.journal->begin(std::move(identities), found.state);
  return found;
}

}  // namespace tensord::daemon
