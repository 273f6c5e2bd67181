#include "daemon/memory/pool.hpp"

#include <algorithm>
#include <cctype>

#include "base/fail.hpp"
#include "base/random.hpp"
#include "base/text.hpp"
#include "daemon/memory/gpu_pools.hpp"
#include "memory/cuda/cuda_provider.hpp"
#include "memory/dma/dma_provider.hpp"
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
  try {
    if (settings.pool.memory == Memory::dma) return memory::dma_provider(settings.heap);
    if (settings.pool.memory == Memory::cuda)
      return memory::cuda_provider(memory::cuda::find_gpu(settings.pool.device));
    // The random part keeps other users from taking the names first.
    const bool posix = settings.backing == Backing::posix;
    return memory::shm_provider(settings.huge_pages,
                                posix ? cat(posix_prefix(identity), random_token().substr(0, 12), "-") : "");
  } catch (const Error& error) {
    fail(error.code(), "pool ", quote(settings.pool.name), ": ", error.what());
  }
}

void add_dma_pools(std::vector<PoolSettings>& pools) {
  for (const std::string& heap : memory::working_dma_heaps()) {
    std::string name = "dma-" + heap;
    std::ranges::replace_if(
        name, [](unsigned char c) { return std::isalnum(c) == 0 && c != '_'; }, '-');
    pools.push_back({.pool = {.name = name, .memory = Memory::dma, .capacity = pools[0].pool.capacity}, .heap = heap});
  }
}

}  // namespace

std::vector<PoolSettings> all_pools(const Config& config) {
  std::vector<PoolSettings> pools = config.pools;
  if (config.add_device_pools) {
    add_dma_pools(pools);
    add_gpu_pools(pools);
  }
  pools.resize(std::min<std::size_t>(pools.size(), shared::kMaxPools));
  place_on_gpus(pools);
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
