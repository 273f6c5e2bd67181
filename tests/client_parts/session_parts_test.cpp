// The parts of a session that need no daemon.

#include <gtest/gtest.h>

#include "session/fenced_releases.hpp"
#include "session/pool_directory.hpp"
#include "session/spare_forecast.hpp"

namespace tensord::detail {
namespace {

wire::Pool shm_pool(std::string name, bool writable) {
  wire::Pool pool;
  pool.name = std::move(name);
  pool.memory = static_cast<decltype(pool.memory)>(Memory::shm);
  pool.writable = writable;
  return pool;
}

TEST(PoolDirectory, AListStaysValidAndChangesItsAddressOnlyWithItsPools) {
  SessionMutex mutex;
  PoolDirectory pools({shm_pool("models", false)});
  const std::vector<wire::Pool>& first = pools.list();
  EXPECT_EQ(pools.default_pool(), PoolDirectory::kNoPool);
  pools.replace(Lock(mutex), first);
  EXPECT_EQ(&pools.list(), &first);
  pools.replace(Lock(mutex), {shm_pool("models", false), shm_pool("frames", true)});
  EXPECT_NE(&pools.list(), &first);
  EXPECT_EQ(pools.default_pool(), 1U);
  ASSERT_EQ(first.size(), 1U);
  EXPECT_EQ(first[0].name, "models");
}

TEST(SpareForecast, AsksOnlyDuringARunOfOneSmallSize) {
  SpareForecast forecast;
  for (int miss = 0; miss < 16; ++miss) EXPECT_EQ(forecast.spares_for(64 * kKiB), 0U);
  EXPECT_EQ(forecast.spares_for(64 * kKiB), 4U);
  EXPECT_EQ(forecast.spares_for(32 * kKiB), 0U);
  EXPECT_EQ(forecast.spares_for(64 * kKiB), 0U);
  for (int miss = 0; miss < 32; ++miss) EXPECT_EQ(forecast.spares_for(512 * kKiB), 0U);
}

struct FenceState {
  bool complete = false;
  bool failed = false;
};

class StubFence final : public memory::Fence {
 public:
  explicit StubFence(const FenceState& state) : state_(state) {}
  bool complete() override { return state_.complete; }
  void wait() override {}
  [[nodiscard]] bool failed() const override { return state_.failed; }

 private:
  const FenceState& state_;
};

TEST(FencedReleases, ABufferComesOutOnceItsFenceIsCompleteAndNeverIfThatFails) {
  FenceState good;
  FenceState bad;
  // They are only compared.
  auto* const finishing = reinterpret_cast<PoolStorage*>(&good);
  auto* const failing = reinterpret_cast<PoolStorage*>(&bad);
  FencedReleases fenced;
  fenced.add(finishing, std::make_unique<StubFence>(good));
  fenced.add(failing, std::make_unique<StubFence>(bad));
  bad.failed = true;
  EXPECT_TRUE(fenced.take_finished().empty());
  EXPECT_FALSE(fenced.empty());
  good.complete = true;
  EXPECT_EQ(fenced.take_finished(), std::vector{finishing});
  EXPECT_TRUE(fenced.empty());
}

}  // namespace
}  // namespace tensord::detail
