#include "daemon/memory/pool.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "base/random.hpp"
#include "base/text.hpp"
#include "daemon/memory/device_pools.hpp"
#include "memory/providers.hpp"
#include "memory/shm/shm_provider.hpp"
#include "shared/ledger.hpp"

namespace tensord::daemon {
namespace {

std::string posix_prefix(const std::string& identity) { return cat("tensord-", identity, "-"); }

// For a pool of device memory that the config no longer has, and whose device may be gone.
class NoProvider final : public memory::Provider {
 public:
  [[nodiscard]] memory::Traits traits() const override { return {.read_only_descriptor = false}; }
  [[nodiscard]] std::unique_ptr<memory::Segment> create(std::uint64_t /*id*/, std::uint64_t /*size*/) override {
    fail(Code::not_found, "the pool is no longer in the daemon's config");
  }
};

std::unique_ptr<memory::Provider> provider_for(const PoolSettings& settings, const std::string& identity) {
  if (settings.pool.removed && settings.pool.memory != Memory::shm) return std::make_unique<NoProvider>();
  // The random part keeps other users from taking the names first.
  const std::string prefix =
      settings.backing == Backing::posix ? cat(posix_prefix(identity), random_token().substr(0, 12), "-") : "";
  try {
    return memory::pool_kind(settings.pool.memory)
        .provider({settings.huge_pages, prefix, settings.heap, settings.pool.device});
  } catch (const Error& error) {
    fail(error.code(), "pool ", quote(settings.pool.name), ": ", error.what());
  }
}

}  // namespace

std::vector<PoolSettings> all_pools(const Config& config) {
  std::vector<PoolSettings> pools = config.pools;
  if (config.add_device_pools) add_device_pools(pools);
  pools.resize(std::min<std::size_t>(pools.size(), shared::kMaxPools));
  place_on_devices(pools);
  return pools;
}

Pool::Pool(const PoolSettings& settings, const std::string& identity, Fd control_table)
    : config_(settings.pool),
      provider_(provider_for(settings, identity)),
      control_table_(std::move(control_table)),
      cells_(control_table_.get(), 0, shared::kControlTableBytes, MappedFile::Access::write) {
  config_.traits = provider_->traits();
  if (!config_.removed) return;
  // A pool of another kind of memory may have its name now.
  config_.name += " (removed)";
  config_.traits.foreign = true;
}

void Pool::reconfigure(const broker::PoolConfig& rules) {
  config_.capacity = rules.capacity;
  config_.quota = rules.quota;
  config_.writers = rules.writers;
  config_.readers = rules.readers;
  config_.prefixes = rules.prefixes;
  config_.readers_may_block = rules.readers_may_block;
}

Fd Pool::open_control_table(bool writable) const { return reopen(control_table_.get(), writable); }

std::vector<PoolSettings> checked_pools(const Config& config) {
  std::vector<PoolSettings> pools = all_pools(config);
  for (const PoolSettings& settings : pools) provider_for(settings, "");
  return pools;
}

void remove_posix_segments(const std::string& identity, const std::set<std::string>& except) {
  memory::remove_posix_segments(posix_prefix(identity), except);
}

}  // namespace tensord::daemon
