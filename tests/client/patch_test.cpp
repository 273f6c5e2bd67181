// Changing some tensors of a name.

#include <random>
#include <thread>

#include "support/tensors.hpp"

namespace tensord::test {
namespace {

class Patches : public testing::Test {
 protected:
  // On the heap, so that all of one call land in one buffer.
  static Tensor plain(std::int64_t bytes, char byte) {
    Tensor tensor = empty({bytes}, DType::uint8);
    std::memset(tensor.mutable_raw_data(), byte, bytes);
    return tensor;
  }
  static Bundle layers(int count, std::int64_t bytes) {
    std::vector<Bundle::Entry> entries;
    entries.reserve(count);
    for (int layer = 0; layer < count; ++layer) entries.emplace_back(cat(layer), plain(bytes, 0));
    return entries;
  }

  Daemon daemon{pool_config("256MiB", "[pool.other]\ncapacity = '64MiB'")};
  Client client = daemon.connect();
};

TEST_F(Patches, ShareTheOtherTensorsAndLeaveTheOldRevisionAlone) {
  client.put("model", layers(3, 4096), {.meta = {{"step", "1"}, {"format", "pt"}}});
  const Value before = client.get("model");
  const Tensor pooled = filled(client, 10, 'n');
  const std::uint64_t revision =
      client.patch("model", {{"new", pooled}, {"1", plain(7, 'p')}}, {.meta = {{"step", "2"}}});

  const Value after = client.get("model");
  EXPECT_EQ(after.revision(), revision);
  EXPECT_EQ(after.meta(), (Meta{{"step", "2"}, {"format", "pt"}}));
  std::string keys;
  for (const auto& [key, tensor] : after.bundle()) keys += key + " ";
  EXPECT_EQ(keys, "0 1 2 new ");
  EXPECT_EQ(bytes_of(after["1"]), "ppppppp");
  EXPECT_EQ(after["2"].raw_data(), before["2"].raw_data());
  EXPECT_TRUE(is_filled(before["1"], 0));
  EXPECT_FALSE(pooled.writable());
}

TEST_F(Patches, StayInThePoolOfTheirName) {
  client.put("model", layers(2, 4096), {.placement = {.pool = "other"}});
  client.put("empty", Bundle(), {.placement = {.pool = "other"}});
  const Tensor elsewhere = filled(client, 10, 'e');
  client.patch("model", {{"0", plain(1, 'p')}, {"1", elsewhere}, {"new", plain(1, 'n')}});
  for (const auto& [key, tensor] : client.get("model").bundle()) EXPECT_EQ(tensor.pool(), "other") << key;
  EXPECT_TRUE(elsewhere.writable());
  for (const Bundle& patch : {Bundle(), layers(1, 1)}) {
    client.patch("empty", patch);
    EXPECT_EQ(client.info("empty").pool, "other");
  }
}

TEST_F(Patches, AreRefusedWithTheCause) {
  const Bundle patch = layers(1, 1);
  EXPECT_ERROR(not_found, "'missing'", client.patch("missing", patch, {.timeout = kForever}));
  EXPECT_ERROR(changed, "does not have revision 5", client.patch("missing", patch, {.if_revision = 5}));
  client.put("single", plain(1, 0));
  EXPECT_ERROR(invalid_argument, "only a bundle", client.patch("single", patch));
  client.put("writable", patch, {.writable = true});
  EXPECT_ERROR(invalid_argument, "in place", client.patch("writable", patch));

  const std::uint64_t first = client.put("model", patch, {.meta = {{"long", std::string(60000, 'x')}}});
  EXPECT_ERROR(invalid_argument, "meta has at most",
               client.patch("model", patch, {.meta = {{"more", std::string(9000, 'x')}}}));
  EXPECT_GT(client.patch("model", patch, {.if_revision = first}), first);
  EXPECT_ERROR(changed, "get it again", client.patch("model", patch, {.if_revision = first}));
}

TEST_F(Patches, AThousandKeepTheNameWithinTwiceItsSize) {
  constexpr int kLayers = 20;
  constexpr std::int64_t kBytes = 16 * kKiB;
  client.put("model", layers(kLayers, kBytes));
  std::array<char, kLayers> expected{};
  std::mt19937 random(1);  // NOLINT(cert-*)
  for (int round = 0; round < 1000; ++round) {
    // Each leaves one tensor behind, which keeps its whole buffer alive.
    std::vector<Bundle::Entry> entries;
    for (int layer = round % kLayers; layer < kLayers; ++layer) {
      if (random() % 4 == 0) continue;
      expected.at(layer) = static_cast<char>(random());
      entries.emplace_back(cat(layer), plain(kBytes, expected.at(layer)));
    }
    client.patch("model", entries);
    ASSERT_LE(client.info("model").nbytes, 2U * kLayers * kBytes) << round;
    const Value model = client.get("model");
    for (int layer = 0; layer < kLayers; ++layer) ASSERT_TRUE(is_filled(model[cat(layer)], expected.at(layer)));
  }
  EXPECT_TRUE(comes_to_use(client, client.info("model").nbytes));
}

TEST_F(Patches, KeepTiedTensorsTiedWhenTheyMove) {
  const Tensor tied = plain(4096, 't');
  client.put("model", Bundle{{"in", tied}, {"out", tied}, {"large", plain(kMiB, 0)}});
  client.patch("model", {{"large", plain(1, 1)}});
  EXPECT_EQ(client.info("model").nbytes, 4097U);
  const Value model = client.get("model");
  EXPECT_TRUE(model["in"].raw_data() == model["out"].raw_data() && is_filled(model["in"], 't'));
}

TEST_F(Patches, MadeAtOnceAllTakeEffect) {
  constexpr int kWriters = 4;
  client.put("model", layers(2 * kWriters, 4096));
  std::vector<std::jthread> writers;
  writers.reserve(kWriters);
  for (int writer = 0; writer < kWriters; ++writer) {
    writers.emplace_back([&, writer] {
      const Client own = daemon.connect();
      for (char round = 1; round <= 50; ++round) {
        const std::string key = cat(2 * writer + round % 2);
        own.patch("model", {{key, plain(4096, round)}, {cat("scratch ", writer % 2), plain(32 * kKiB, round)}});
        EXPECT_TRUE(is_filled(own.get("model")[key], round));
      }
    });
  }
  writers.clear();
  const Value model = client.get("model");
  for (int layer = 0; layer < 2 * kWriters; ++layer)
    EXPECT_TRUE(is_filled(model[cat(layer)], layer % 2 == 0 ? 50 : 49));
}

}  // namespace
}  // namespace tensord::test
