#include "daemon/memory/pool.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "base/quantities.hpp"
#include "base/random.hpp"
#include "base/text.hpp"
#include "memory/providers.hpp"
#include "memory/shm/shm_provider.hpp"

namespace tensord::daemon {
namespace {

std::string posix_prefix(const std::string& identity) { return cat("tensord-", identity, "-"); }

// For a pool whose device is not there yet, or may be gone.
class NoProvider final : public memory::Provider {
 public:
  explicit NoProvider(const memory::Traits& traits) : traits_(traits) {}

  [[nodiscard]] memory::Traits traits() const override { return traits_; }
  [[nodiscard]] std::unique_ptr<memory::Segment> create(std::uint64_t /*id*/, std::uint64_t /*size*/) override {
    fail(Code::not_found, "the pool is no longer in the daemon's config");
  }

 private:
  memory::Traits traits_;
};

std::unique_ptr<memory::Provider> provider_for(const PoolSettings& settings, const std::string& identity) {
  const memory::PoolKind& kind = memory::pool_kind(settings.pool.memory);
  if (kind.driver() != nullptr) return std::make_unique<NoProvider>(kind.driver()->common_traits());
  if (settings.pool.removed && settings.pool.memory != Memory::shm)
    return std::make_unique<NoProvider>(memory::Traits{.read_only_descriptor = false});
  // The random part keeps other users from taking the names first.
  const std::string prefix =
      settings.backing == Backing::posix ? cat(posix_prefix(identity), random_token().substr(0, 12), "-") : "";
  try {
    return kind.provider({settings.huge_pages, prefix, settings.heap});
  } catch (const Error& error) {
    fail(error.code(), "pool ", quote(settings.pool.name), ": ", error.what());
  }
}

// The config may give both as shares.
void set_sizes(broker::PoolConfig& pool, const GpuSettings& sizes, std::uint64_t device_bytes) {
  pool.capacity = parse_size(sizes.capacity, device_bytes);
  if (!sizes.quota.empty()) pool.quota = parse_size(sizes.quota, pool.capacity);
}

}  // namespace

Pool::Pool(PoolSettings settings, const std::string& identity, Fd control_table)
    : settings_(std::move(settings)),
      provider_(provider_for(settings_, identity)),
      control_table_(std::move(control_table)),
      cells_(control_table_.get(), 0, shared::kControlTableBytes, MappedFile::Access::write) {
  derive_config();
}

journal::PoolIdentity Pool::identity() const { return {settings_.pool.name, config_.memory, config_.device}; }

void Pool::reconfigure(const PoolSettings& settings) {
  settings_ = settings;
  settings_.pool.device = config_.device;
  derive_config();
}

bool Pool::awaits_device() const {
  return needs_driver(settings_.pool.memory) && !device_bytes_ && !settings_.pool.removed;
}

void Pool::take_device(const Probe::Found& found) {
  settings_.pool.device = found.device.uuid;
  device_bytes_ = found.device.bytes;
  provider_ = found.provider;
  set_fault("");
}

void Pool::set_fault(std::string reason) {
  fault_ = std::move(reason);
  derive_config();
}

void Pool::remove() {
  settings_ = {
      .pool = {.name = settings_.pool.name, .memory = config_.memory, .device = config_.device, .removed = true}};
  set_fault("");
}

void Pool::derive_config() {
  config_ = settings_.pool;
  config_.traits = provider_->traits();
  config_.fault = fault_;
  config_.starting = awaits_device() && fault_.empty();
  if (config_.removed) {
    // A pool of another kind of memory may have its name now.
    config_.name += " (removed)";
    config_.traits.foreign = true;
  } else if (needs_driver(config_.memory)) {
    config_.capacity = 0;
    try {
      if (device_bytes_) set_sizes(config_, settings_.gpu, *device_bytes_);
    } catch (const Error& error) {
      config_.fault = error.what();
    }
  }
}

Fd Pool::open_control_table(bool writable) const { return reopen(control_table_.get(), writable); }

Fd new_control_table(const Supervisor& supervisor, std::size_t number) {
  Fd table = sealed_memfd("tensord-control", shared::kControlTableBytes);
  supervisor.keep(Kept::control_table, number, table.get());
  return table;
}

std::vector<broker::PoolConfig> checked_pools(const Config& config, bool with_drivers) {
  std::vector<broker::PoolConfig> pools;
  for (const PoolSettings& settings : pools_before_drivers(config)) {
    provider_for(settings, "");
    if (with_drivers || !needs_driver(settings.pool.memory)) pools.push_back(settings.pool);
  }
  if (!with_drivers) return pools;
  for (const auto& [settings, device, provider, fault] : probe_devices(config).pools) {
    if (!provider) fail(Code::unsupported, "pool ", quote(settings.pool.name), ": ", fault);
    const auto configured = std::ranges::find(pools, settings.pool.name, &broker::PoolConfig::name);
    set_sizes(configured != pools.end() ? *configured : pools.emplace_back(settings.pool), settings.gpu, device.bytes);
  }
  return pools;
}

void remove_posix_segments(const std::string& identity, const std::set<std::string>& except) {
  memory::remove_posix_segments(posix_prefix(identity), except);
}

}  // namespace tensord::daemon
