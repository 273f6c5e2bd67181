#include "daemon/disk/disk_set.hpp"

#include "base/text.hpp"
#include "daemon/common/log.hpp"
#include "daemon/config/reload.hpp"
#include "wire/failure.hpp"

namespace tensord::daemon {

void DiskSet::start(const Config& config) {
  broker::Broker& broker = parts_.broker;
  for (broker::PoolId pool = 0; pool < broker.pools().size(); ++pool) {
    const PoolSettings* settings = find_pool(config, broker.pools()[pool].name);
    DiskSettings disk = settings != nullptr ? settings->disk : DiskSettings();
    const bool spills = !disk.folder.empty();
    if (!spills && settings != nullptr && can_have_default_disk(*settings)) disk.folder = default_folder_;
    if (!disk.folder.empty()) {
      disks_.try_emplace(pool, parts_, pool, std::move(disk), spills).first->second.open();
    } else if (const std::uint64_t copies = broker.state().pools[pool].disk.copies; copies != 0) {
      log::warning("pool ", quote(broker.pools()[pool].name), " no longer has the disk with its ", copies, " names");
      broker.forget_disk(pool, monotonic_now());
      parts_.carry_out();
    }
  }
  has_started_ = true;
  for (const auto& [id, change] : broker.state().disks.changes) add(change.pool, id);
}

void DiskSet::reconfigure(const Config& config) {
  for (auto& [pool, disk] : disks_) disk.resize(find_pool(config, parts_.broker.pools()[pool].name)->disk);
}

void DiskSet::act_on(broker::Output& output) {
  if (!has_started_ || (disks_.empty() && parts_.broker.state().disks.changes.empty())) return;
  for (const broker::Record& record : output.records) {
    if (const auto* begun = std::get_if<broker::ChangeBegun>(&record)) add(begun->entry.pool, begun->change);
  }
  for (const auto& [pool, revision] : std::exchange(output.reads, {})) disks_.at(pool).read(revision);
  for (const broker::PoolId pool : std::exchange(output.disks_to_retry, {})) disks_.at(pool).retry();
}

void DiskSet::add(broker::PoolId pool, broker::ChangeId change) {
  if (const auto disk = disks_.find(pool); disk != disks_.end()) return disk->second.add(change);
  parts_.loop.post([this, change] {
    const bool is_drop = parts_.broker.state().disks.changes.at(change).kind == broker::Change::Kind::drop;
    const wire::Failure failure = wire::failure_of(Code::system, "it is no longer in the daemon's config");
    parts_.broker.change_ended(change, is_drop ? std::nullopt : std::optional(failure), monotonic_now());
    parts_.carry_out();
  });
}

}  // namespace tensord::daemon
