// Disks that are slow, or are read late. tiers_test.cpp has those that work and fail at random.

#include <gtest/gtest.h>

#include "broker/desk.hpp"
#include "support/expect.hpp"
#include "wire/failure.hpp"

namespace tensord::test {
namespace {

using DiskPhase = broker::DiskStatus::Phase;

class DiskDesk : public Desk {
 public:
  void open() { broker.catalogue_read(0, 1, {DiskPhase::open, true, false, "", kGiB}, now); }
  broker::RequestId store(const std::string& name, bool persist, bool evictable = false) {
    const HoldId hold = allocate(4 * kMiB, bob);
    const auto request =
        send(bob, wire::Put{.name = name, .value = {{hold}}, .evictable = evictable, .persist = persist});
    result(request);
    let_go(bob, hold);
    return request;
  }
  [[nodiscard]] broker::ChangeId first_change() const { return broker.state().disks.changes.begin()->first; }
  std::string refusal_of(broker::RequestId request) { return std::get<wire::Failure>(result(request)).message; }

  const ClientId bob = add_client({.uid = 0}, true);
};

broker::CopySet copy_named(const std::string& name, std::uint64_t revision) {
  return {name, {.revision = revision, .lengths = {1}, .persistent = true}};
}

TEST(StalledDisk, FailsWhatNeedsItAndNothingElse) {
  DiskDesk desk;
  desk.open();
  const auto first = desk.store("slow", true);
  const auto second = desk.send(desk.bob, wire::Remove{"slow"});
  EXPECT_TRUE(desk.waits(first) && desk.waits(second));

  desk.broker.change_stalled(desk.first_change());
  desk.broker.set_disk_status(0, {DiskPhase::open, true, true, "", kGiB}, desk.now);
  EXPECT_TRUE(contains(desk.refusal_of(first), "may yet take effect"));
  EXPECT_TRUE(contains(desk.refusal_of(second), "the disk of pool 'main' does not answer"));
  // The second evicts the first, which cannot be spilled.
  for (const char* name : {"a", "b"}) desk.store(name, false, true);
  EXPECT_EQ(desk.ask<wire::Revisions>(wire::ContainsMany{{"a", "b", "slow"}}).revisions,
            (std::vector<std::uint64_t>{0, 3, 0}));
  EXPECT_TRUE(contains(desk.refusal_of(desk.store("other", true)), "does not answer"));
}

TEST(SlowRead, DoesNotCountAgainstTheTimeoutAndIsMadeOnceForAll) {
  DiskDesk desk;
  desk.broker.add_copies(0, {copy_named("far", 7)}, desk.now);
  desk.open();
  const auto first = desk.send(desk.alice, wire::Get{.name = "far", .timeout = kMillisecond});
  const auto second = desk.send(desk.bob, wire::Get{"far"});
  EXPECT_TRUE(desk.waits(first));
  desk.broker.advance(desk.now += kSecond);
  desk.send(desk.alice, wire::Expire{first});
  EXPECT_TRUE(desk.waits(first) && desk.waits(second));
  EXPECT_EQ(desk.broker.state().buffers.size(), 1U);
  desk.broker.read_ended(7, std::nullopt, false, desk.now);
  for (const auto request : {first, second}) EXPECT_EQ(std::get<wire::Found>(desk.result(request)).revision, 7U);
}

TEST(LateCatalogue, IsWaitedForAndBringsBackNothingThatWasReplacedMeanwhile) {
  DiskDesk desk;
  desk.broker.set_disk_status(0, {DiskPhase::opening}, desk.now);
  const auto early = desk.send(desk.alice, wire::Get{"kept"});
  EXPECT_TRUE(desk.waits(early));
  desk.broker.set_disk_status(0, {.phase = DiskPhase::closed, .fault = "it is not mounted"}, desk.now);
  EXPECT_TRUE(contains(desk.refusal_of(early), "it may be on the disk of pool 'main': it is not mounted"));

  for (const char* name : {"replaced", "removed"}) desk.store(name, false);
  desk.ask<wire::Done>(wire::Remove{"removed"}, desk.bob);
  desk.broker.add_copies(0, {copy_named("kept", 11), copy_named("replaced", 12), copy_named("removed", 13)}, desk.now);
  desk.open();
  EXPECT_EQ(desk.ask<wire::Revisions>(wire::ContainsMany{{"kept", "replaced", "removed"}}).revisions,
            (std::vector<std::uint64_t>{11, 1, 0}));
  EXPECT_EQ(desk.broker.state().disks.changes.at(desk.first_change()).items.size(), 2U);
}

TEST(LateCatalogue, KeepsAPersistentNameThatAnotherUserHasPutMeanwhile) {
  DiskDesk desk;
  desk.broker.set_disk_status(0, {.phase = DiskPhase::closed}, desk.now);
  desk.put("roots", {{desk.allocate(1)}});
  desk.broker.add_copies(0, {copy_named("roots", 11)}, desk.now);
  desk.open();
  EXPECT_EQ(desk.ask<wire::Revisions>(wire::ContainsMany{{"roots"}}).revisions, std::vector<std::uint64_t>{11});
  EXPECT_TRUE(desk.broker.state().buffers.size() == 1 && desk.broker.state().disks.changes.empty());
}

TEST(PutInDoubt, HasItsRowErasedBeforeTheNameChangesAgain) {
  DiskDesk desk;
  desk.open();
  const wire::Value value{{desk.allocate(1)}};
  const auto request = desk.send(desk.alice, wire::Put{.name = "a", .value = value, .persist = true});
  desk.broker.change_ended(desk.first_change(), wire::failure_of(Code::system, "no"), desk.now, true);
  EXPECT_EQ(desk.refusal_of(request), "the disk of pool 'main': no");
  EXPECT_EQ(desk.broker.state().disks.changes.at(desk.first_change()).items.at(0).erases, 1U);
  EXPECT_TRUE(desk.waits(desk.send(desk.alice, wire::Put{.name = "a", .value = value})));
}

TEST(FailedPut, LeavesItsBufferWritable) {
  DiskDesk desk;
  desk.open();
  const HoldId hold = desk.allocate(1);
  const auto request = desk.send(desk.alice, wire::Put{.name = "a", .value = {{hold}}, .persist = true});
  desk.broker.change_ended(desk.first_change(), wire::Failure{static_cast<std::uint32_t>(Code::system), "no"},
                           desk.now);
  EXPECT_EQ(desk.refusal_of(request), "the disk of pool 'main': no");
  EXPECT_TRUE(desk.ask<wire::Opened>(wire::Open{hold}).grant.writable);
  EXPECT_EQ(desk.broker.state().name_count(), 0U);
}

TEST(ExactPut, WaitsForTheChangeBeforeItAndComparesWithThat) {
  DiskDesk desk;
  desk.broker.add_copies(0, {copy_named("a", 7)}, desk.now);
  desk.open();
  const wire::Put put{.name = "a", .value = {{desk.allocate(1, desk.bob)}}, .replace_up_to = 7, .exactly = true};
  const auto first = desk.send(desk.bob, put);
  const auto second = desk.send(desk.bob, put);
  EXPECT_TRUE(desk.waits(first) && desk.waits(second));
  desk.broker.change_ended(desk.first_change(), std::nullopt, desk.now);
  EXPECT_EQ(std::get<wire::Published>(desk.result(first)).revision, 8U);
  EXPECT_TRUE(contains(desk.refusal_of(second), "does not have revision 7"));
}

TEST(ExactPut, DoesNotTakeANameOnAnUnreadDiskForMissing) {
  DiskDesk desk;
  desk.broker.set_disk_status(0, {.phase = DiskPhase::closed, .fault = "it is not mounted"}, desk.now);
  const wire::Put put{.name = "a", .value = {{desk.allocate(1)}}, .exactly = true};
  EXPECT_ERROR(system, "it is not mounted", desk.ask<wire::Published>(put));
  desk.open();
  EXPECT_EQ(desk.ask<wire::Published>(put).revision, 1U);
}

TEST(PutThatKeepsRetention, KeepsThePersistenceThatCameUnderTheSameRevision) {
  DiskDesk desk;
  desk.open();
  const auto first = desk.ask<wire::Published>(wire::Put{.name = "a", .value = {{desk.allocate(1)}}, .ttl = kSecond});
  const Nanos expiry = desk.broker.state().names.at("a").expiry;
  const wire::Value next{{desk.allocate(1)}};
  desk.send(desk.alice, wire::Persist{"a", first.revision});
  const auto patch = desk.send(
      desk.alice,
      wire::Put{.name = "a", .value = next, .replace_up_to = first.revision, .exactly = true, .keep_retention = true});
  for (int change = 0; change < 2; ++change) {
    ASSERT_TRUE(desk.waits(patch));
    desk.broker.change_ended(desk.first_change(), std::nullopt, desk.now += kMillisecond);
  }
  const broker::Copy& copy = desk.broker.state().disks.copies.at("a");
  EXPECT_EQ(copy.revision, std::get<wire::Published>(desk.result(patch)).revision);
  EXPECT_TRUE(copy.persistent && copy.expiry == expiry);
}

}  // namespace
}  // namespace tensord::test
