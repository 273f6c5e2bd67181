#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "broker/desk.hpp"
#include "support/expect.hpp"

namespace tensord::test {
namespace {

broker::Settings sparse_pool(std::uint64_t capacity) {
  broker::Settings settings = one_pool(capacity);
  settings.pools[0].traits = {.granule = page_size(), .fast_granule = 2 * kMiB, .sparse = true};
  settings.descriptors = 9000;
  return settings;
}

class SparseDesk : public Desk {
 public:
  explicit SparseDesk(std::uint64_t capacity) : Desk(sparse_pool(capacity)) {}

  wire::Grant take(std::uint64_t length) { return ask<wire::Grant>(wire::Allocate{0, length}, bob); }
  void release(HoldId hold, ClientId client = 0) { result(send(client != 0 ? client : bob, wire::Release{{hold}})); }
  void store(const std::string& name, std::uint64_t length) {
    now += kMicrosecond;
    const HoldId hold = take(length).hold;
    ask<wire::Published>(wire::Put{.name = name, .value = {{hold}}, .evictable = true}, bob);
    release(hold);
  }
  void use(const std::string& name, ClientId client) {
    now += kMicrosecond;
    release(ask<wire::Found>(wire::Get{name}, client).grants.at(0).hold, client);
  }
  [[nodiscard]] std::uint64_t reserved() const { return broker.state().pools[0].reserved; }

  // Alice is a client of 0.1.0.
  const ClientId bob = add_client({.uid = 1002}, true);
};

TEST(SparsePool, OfATebibyteInBlocksFitsAnOrdinaryUsersShareOfSystemdsStore) {
#ifdef NDEBUG
  constexpr std::uint64_t kCapacity = 1024 * kGiB;
#else
  constexpr std::uint64_t kCapacity = 8 * kGiB;
#endif
  SparseDesk desk(kCapacity);
  for (std::uint64_t taken = 0; taken < kCapacity; taken += 2 * kMiB) desk.take(2 * kMiB);
  EXPECT_EQ(desk.reserved(), kCapacity);
  EXPECT_LE(desk.broker.state().segments.size(), kCapacity / kGiB + 16);
}

TEST(SparsePool, FewSmallSurvivorsLeaveTheRestForAnySize) {
  SparseDesk desk(64 * kMiB);
  std::vector<HoldId> holds(1024);
  for (HoldId& hold : holds) hold = desk.take(64 * kKiB).hold;
  for (std::size_t index = 0; index < holds.size(); ++index) {
    if (index % 100 != 0) desk.release(holds[index]);
  }
  const std::uint64_t rest = 64 * kMiB - 11 * 64 * kKiB;
  desk.release(desk.take(rest).hold);
  desk.release(desk.allocate(rest), desk.alice);
  EXPECT_EQ(desk.ask<wire::Trimmed>(wire::Trim{}).bytes, rest);
  EXPECT_EQ(desk.reserved(), 64 * kMiB - rest);
}

TEST(SparsePool, EvictsJustTheOldestSmallValuesForALargeOneAndInShortEvents) {
  constexpr int kValues = 4096;
  const std::uint64_t each = 4 * page_size();
  SparseDesk desk(kValues * each);
  std::vector<int> order(kValues);
  std::iota(order.begin(), order.end(), 0);
  for (const int number : order) desk.store(cat(number), each);
  std::ranges::shuffle(order, std::mt19937(1));
  for (const int number : order) desk.use(cat(number), desk.bob);

  desk.take(3072 * each);
  for (int place = 0; place < kValues; ++place)
    ASSERT_EQ(desk.broker.state().names.contains(cat(order[place])), place >= 3072) << place;
  EXPECT_LT(desk.longest_event, 2500U);
}

TEST(SparsePool, JoinsAndLengthensGapsForGrowingSizes) {
  SparseDesk desk(2 * kGiB);
  for (std::uint64_t size = kMiB; size <= 64 * kMiB; size += 300 * kKiB) desk.release(desk.take(size).hold);
  EXPECT_LE(desk.reserved(), 128 * kMiB);
}

TEST(SparsePool, SaysZerosOnlyOfMemoryThatNoBufferHasHad) {
  SparseDesk desk(64 * kMiB);
  desk.take(1);
  const wire::Grant first = desk.take(4 * kMiB);
  EXPECT_TRUE(first.zeroed);
  desk.release(first.hold);
  EXPECT_FALSE(desk.take(5 * kMiB).zeroed);
}

TEST(SparsePool, GapsAgeAwayBesideABufferThatStays) {
  SparseDesk desk(64 * kMiB);
  const wire::Grant large = desk.take(8 * kMiB);
  ASSERT_EQ(desk.take(2 * kMiB).segment, large.segment);
  desk.release(large.hold);
  desk.broker.advance(desk.now = desk.broker.next_deadline());
  EXPECT_EQ(desk.reserved(), 10 * kMiB);
  desk.broker.advance(desk.now = desk.broker.next_deadline());
  EXPECT_EQ(desk.reserved(), 2 * kMiB);
  EXPECT_EQ(desk.broker.next_deadline(), kNever);
}

TEST(SparsePool, PunchesNothingWhereAnOldClientMayHaveLockedPagesUntilThatEnds) {
  SparseDesk desk(64 * kMiB);
  const HoldId large = desk.take(8 * kMiB).hold;
  desk.store("seen", 2 * kMiB);
  desk.use("seen", desk.alice);
  desk.release(large);
  EXPECT_EQ(desk.ask<wire::Trimmed>(wire::Trim{}, desk.bob).bytes, 0U);
  desk.kill(desk.alice);
  EXPECT_EQ(desk.ask<wire::Trimmed>(wire::Trim{}, desk.bob).bytes, 8 * kMiB);
}

TEST(SparsePool, APinnedRunNeitherGrowsNorShrinks) {
  SparseDesk desk(64 * kMiB);
  const ClientId carol = desk.add_client({.uid = 1003}, true);
  const wire::Grant spare = desk.take(4 * kMiB);
  const auto pinned = desk.ask<wire::Grant>(wire::Allocate{0, 2 * kMiB}, carol);
  EXPECT_EQ(desk.ask<wire::Pinned>(wire::Pin{pinned.hold}, carol), (wire::Pinned{0, 6 * kMiB}));
  desk.release(spare.hold);
  EXPECT_EQ(desk.ask<wire::Trimmed>(wire::Trim{}, desk.bob).bytes, 0U);
  EXPECT_NE(desk.take(5 * kMiB).segment, pinned.segment);
  EXPECT_EQ(desk.take(3 * kMiB).segment, pinned.segment);
}

TEST(UsersDescriptors, AreMadeUpForByAGapOrAWholeSparseSegment) {
  broker::Settings settings = sparse_pool(64 * kGiB);
  settings.limits.descriptors = broker::kDescriptorsPerClient + 3;
  Desk desk(settings);
  const ClientId bob = desk.add_client({.uid = 1002}, true);
  std::uint64_t most_names = 0;
  for (int number = 0; number < 300; ++number) {
    desk.now += kMicrosecond;
    const HoldId hold = desk.allocate(8 * kMiB, bob);
    desk.ask<wire::Published>(wire::Put{.name = cat(number), .value = {{hold}}, .evictable = true}, bob);
    desk.result(desk.send(bob, wire::Release{{hold}}));
    ASSERT_GE(desk.broker.state().name_count(), most_names) << "one old name makes way for one new one";
    most_names = desk.broker.state().name_count();
  }
  ASSERT_LT(most_names, 300U);
  desk.broker.admit_connection({.uid = 1002}, 1, 2, desk.now);
  desk.add_client({.uid = 1002}, true);
  EXPECT_LT(desk.broker.state().name_count(), most_names);
}

TEST(LargeClient, ForksAndDiesInShortEvents) {
  constexpr std::size_t kHolds = 3 * broker::kHoldsAtOnce;
  SparseDesk desk(64 * kMiB);
  std::map<HoldId, std::uint64_t> holds;
  while (holds.size() < kHolds) holds[desk.take(1).hold] = 1;
  const ClientId child = desk.fork(desk.bob, holds);
  const auto holds_of_child = [&] { return desk.broker.state().clients.at(child).slots.taken(); };
  EXPECT_EQ(holds_of_child(), broker::kHoldsAtOnce);
  EXPECT_EQ(desk.ledger(desk.bob).header().forks_done, 0U);
  desk.broker.continue_fork(child, desk.now);
  EXPECT_EQ(holds_of_child(), 2 * broker::kHoldsAtOnce);

  // Nothing overtakes the rest.
  desk.release(holds.rbegin()->first);
  desk.broker.publish();
  EXPECT_EQ(holds_of_child(), kHolds);
  EXPECT_NE(desk.ledger(desk.bob).header().forks_done, 0U);

  EXPECT_TRUE(desk.broker.end_some_holds(child, desk.now));
  EXPECT_EQ(holds_of_child(), 2 * broker::kHoldsAtOnce);
  desk.kill(child);
  EXPECT_EQ(desk.broker.state().buffers.size(), kHolds - 1);
}

TEST(LargeClient, AgesInShortEvents) {
  SparseDesk desk(64 * kMiB);
  std::vector<HoldId> holds;
  while (holds.size() < 3 * broker::kHoldsAtOnce) holds.push_back(desk.take(1).hold);
  const auto watched = [&] {
    return static_cast<std::size_t>(std::ranges::count_if(
        holds, [&](HoldId hold) { return desk.ledger(desk.bob).read(hold).has(shared::kWatched); }));
  };
  const auto advance = [&] {
    const std::size_t before = watched();
    desk.broker.advance(desk.now = std::max(desk.now, desk.broker.next_deadline()));
    EXPECT_LE(watched(), before + broker::kHoldsAtOnce);
  };
  for (int turn = 0; turn < 20 && watched() == 0; ++turn) advance();
  // This one takes a slot that the aging has passed.
  desk.release(holds.front());
  holds.front() = desk.take(1).hold;
  for (int turn = 0; turn < 20 && desk.broker.next_deadline() != kNever; ++turn) advance();
  EXPECT_EQ(watched(), holds.size());
  EXPECT_EQ(desk.broker.next_deadline(), kNever);
}

TEST(LargeClient, GetsTheRestOfItsHoldsFromTheNextDaemon) {
  SparseDesk desk(64 * kMiB);
  std::map<HoldId, std::uint64_t> holds;
  while (holds.size() <= broker::kHoldsAtOnce) holds[desk.take(1).hold] = 1;
  const ClientId child = desk.fork(desk.bob, holds);
  broker::RecoveredResources remains;
  for (const auto& [id, client] : desk.broker.state().clients) remains.ledgers[id] = desk.ledger(id);
  desk.broker.recover(desk.broker.state(), remains, desk.now);
  EXPECT_EQ(desk.broker.state().clients.at(child).slots.taken(), holds.size());
}

}  // namespace
}  // namespace tensord::test
