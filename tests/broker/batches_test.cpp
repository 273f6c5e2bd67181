#include <gtest/gtest.h>

#include "broker/desk.hpp"
#include "support/expect.hpp"
#include "wire/limits.hpp"

namespace tensord::test {
namespace {

TEST(Batches, StopBeforeAnItemThatFailsWhichIsThenRefusedByItself) {
  Desk desk;
  const ClientId bob = desk.add_client({.uid = 1002});
  desk.ask<wire::Published>(wire::Put{"b", {{desk.allocate(1, bob)}}}, bob);
  const wire::Value value{{desk.allocate(1)}};
  EXPECT_EQ(desk.ask<wire::Revisions>(wire::PutMany{{{"a", value}, {"b", value}, {"c", value}}}).revisions.size(), 1);
  EXPECT_ERROR(permission_denied, "another user",
               desk.ask<wire::Revisions>(wire::PutMany{{{"b", value}, {"c", value}}}));
  EXPECT_EQ(desk.ask<wire::Revisions>(wire::ContainsMany{{"a", "b", "c"}}), (wire::Revisions{{2, 1, 0}}));
  EXPECT_EQ(desk.ask<wire::Revisions>(wire::RemoveMany{{"z", "a", "b", "y"}}), (wire::Revisions{{0, 2}}));
}

TEST(Batches, StopAfterABoundedAmountOfWork) {
  Desk desk;
  desk.put("light", {{desk.allocate(1)}});
  desk.put("heavy", {{desk.allocate(1)}, {.annotations = std::string(wire::kMaxAnnotationBytes, 'm')}});
  const auto served = [&](const char* name) {
    return desk.ask<wire::FoundMany>(wire::GetMany{std::vector<std::string>(5000, name)}).items.size();
  };
  EXPECT_EQ(served("light"), wire::kMaxBatch);
  EXPECT_EQ(served("heavy"), 4);
}

TEST(Batches, ShowNothingOfAPoolThatTheUserMayNotRead) {
  broker::Settings settings = one_pool(8 * kMiB);
  settings.pools.push_back({.name = "private", .capacity = 8 * kMiB, .writers = {.uids = {1001}}});
  Desk desk(settings);
  const ClientId bob = desk.add_client({.uid = 1002});
  desk.put("secret", {{desk.allocate(1, 0, 1)}});
  EXPECT_EQ(desk.ask<wire::Revisions>(wire::ContainsMany{{"secret"}}, bob), (wire::Revisions{{0}}));
  EXPECT_ERROR(permission_denied, "may not read", desk.ask<wire::FoundMany>(wire::GetMany{{"secret"}}, bob));
}

TEST(Batches, ARetriedGetLeavesTheBuffersVersionAlone) {
  Desk desk;
  const wire::Grant grant = desk.ask<wire::Grant>(wire::Allocate{0, 1});
  desk.put("a", {{grant.hold}});
  desk.broker.publish();
  shared::ControlCell& cell = desk.control_table(0)[grant.cell];
  const std::uint64_t version = cell.increment_version();
  const broker::RequestId request = desk.send(desk.alice, wire::GetMany{{"a"}});
  const wire::Result first = desk.result(request);
  desk.broker.handle(desk.alice, {.id = request, .call = wire::GetMany{{"a"}}}, desk.now);
  desk.broker.publish();
  EXPECT_EQ(desk.broker.output().answers.at(0).result, first);
  EXPECT_EQ(cell.version(), version);
}

}  // namespace
}  // namespace tensord::test
