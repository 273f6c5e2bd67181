// What a value can be made of, and where its memory goes.

#include "support/tensors.hpp"

namespace tensord::test {
namespace {

class Bundles : public testing::Test {
 protected:
  Value round_trip(const Value& value, const Placement& placement = {}) const {
    client.put("value", value, {.placement = placement});
    return daemon.connect().get("value");
  }
  static Tensor on_heap(Dims shape, int first = 0) { return count_up(empty(shape, DType::int32), first); }

  Daemon daemon{pool_config("256MiB", "[pool.extra]\ncapacity = '8MiB'")};
  Client client = daemon.connect();
};
using Values = Bundles;
using Placements = Bundles;

std::ptrdiff_t distance(const Tensor& from, const Tensor& to) {
  return static_cast<const char*>(to.raw_data()) - static_cast<const char*>(from.raw_data());
}

TEST_F(Bundles, KeepTheirOrderAndLieAlignedInOneBuffer) {
  const Bundle got = round_trip(Bundle{{"z", on_heap({1}, 1)}, {"", on_heap({2}, 2)}, {"é", on_heap({1}, 4)}}).bundle();
  std::string keys;
  for (const auto& [key, tensor] : got) {
    keys += cat(key, ":", ints(tensor).at(0), " ");
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(tensor.raw_data()) % kAlignment, 0U);
  }
  EXPECT_EQ(keys, "z:1 :2 é:4 ");
  EXPECT_EQ(got.nbytes(), 16U);
  EXPECT_EQ(client.pools().at(0).buffers, 1U);
  EXPECT_TRUE(got.contains("z") && !got.contains("y"));
  EXPECT_ERROR(not_found, "'y'", got["y"]);
}

TEST_F(Bundles, BadKeysAndTheWrongSortOfValueAreRefused) {
  const Tensor tensor = on_heap({1});
  EXPECT_ERROR(invalid_argument, "twice", Bundle{{"a", tensor}, {"b", tensor}, {"a", tensor}});
  EXPECT_ERROR(invalid_argument, "UTF-8", Bundle{{"\xff", tensor}});
  EXPECT_ERROR(closed, "'a'", Bundle{{"a", Tensor()}});
  EXPECT_ERROR(invalid_argument, "use bundle()", round_trip(Bundle{{"a", tensor}}).tensor());
  EXPECT_ERROR(invalid_argument, "use tensor()", round_trip(tensor).bundle());
}

TEST_F(Bundles, TiedAndOverlappingTensorsStayTied) {
  for (const Tensor& base : {on_heap({2, 3}), count_up(client.empty({2, 3}, DType::int32))}) {
    const Value got = round_trip(Bundle{{"tail", base.view({6}).slice(0, 2, {})},
                                        {"apart", on_heap({1}, 9)},
                                        {"embedding", base},
                                        {"nothing", base.slice(0, 1, 1)},
                                        {"head", base.permute({1, 0})}});
    EXPECT_EQ(ints(got["head"]), (Ints{0, 3, 1, 4, 2, 5}));
    EXPECT_EQ(ints(got["tail"]), (Ints{2, 3, 4, 5}));
    EXPECT_EQ(ints(got["apart"]), Ints{9});
    EXPECT_EQ(got["nothing"].shape().to_vector(), (Shape{0, 3}));
    EXPECT_EQ(distance(got["embedding"], got["head"]), 0);
    EXPECT_EQ(distance(got["embedding"], got["tail"]), 8);
  }
}

TEST_F(Bundles, ThinViewsOfALargeArrayAreCopiedWithoutTheRest) {
  const Tensor large = on_heap({3, 100000});
  const Value got = round_trip(Bundle{{"a", large.select(1, 0)}, {"b", large.select(1, 1)}});
  EXPECT_EQ(ints(got["b"]), (Ints{1, 100001, 200001}));
  EXPECT_EQ(client.info("value").nbytes, kAlignment + 12);
}

TEST_F(Bundles, TheSameThinViewTwiceStaysTied) {
  const Tensor column = on_heap({3, 100000}).select(1, 1);
  const Value got = round_trip(Bundle{{"a", column}, {"b", column}});
  EXPECT_EQ(ints(got["b"]), (Ints{1, 100001, 200001}));
  EXPECT_EQ(got["a"].raw_data(), got["b"].raw_data());
}

TEST_F(Bundles, MixPoolAndHeapTensorsAndCopyOnlyTheLatter) {
  const Tensor pooled = count_up(client.empty({2}, DType::int32), 1);
  const Tensor heap = on_heap({2}, 3);
  const Value got = round_trip(Bundle{{"heap", heap}, {"pooled", pooled}, {"more", on_heap({1}, 5)}});
  EXPECT_EQ(ints(got["pooled"]), (Ints{1, 2}));
  EXPECT_EQ(ints(got["heap"]), (Ints{3, 4}));
  EXPECT_TRUE(heap.writable() && !pooled.writable());
  EXPECT_EQ(client.pools().at(0).buffers, 2U);
}

TEST_F(Bundles, MayBeEmpty) {
  const Value got = round_trip(Bundle());
  EXPECT_TRUE(got.is_bundle() && got.bundle().empty());
  EXPECT_TRUE(client.claim(client.share(got)).bundle().empty());
}

TEST_F(Bundles, MayLieInMoreSegmentsThanAFrameHasDescriptors) {
  std::vector<Bundle::Entry> entries;
  entries.reserve(40);
  for (char byte = 0; byte < 40; ++byte) entries.emplace_back(cat(int{byte}), filled(client, kMiB + 1, byte));
  const Bundle got = round_trip(Bundle(entries)).bundle();
  ASSERT_EQ(got.size(), 40U);
  for (const auto& [key, tensor] : got) EXPECT_TRUE(is_filled(tensor, static_cast<char>(std::stoi(key))));
}

TEST_F(Bundles, MayLieInAsManyBuffersAsStated) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "it has one thread, and takes minutes under the thread sanitizer";
#endif
  constexpr int kMost = 262'144;
  std::vector<Bundle::Entry> entries;
  entries.reserve(kMost + 1);
  for (int index = 0; index <= kMost; ++index)
    entries.emplace_back(cat(index), count_up(client.empty({1}, DType::int32), index));
  EXPECT_ERROR(invalid_argument, "at most 262144 buffers", client.put("value", Bundle(entries)));
  entries.pop_back();
  const Bundle got = round_trip(Bundle(entries)).bundle();
  ASSERT_EQ(got.size(), kMost);
  EXPECT_EQ(ints(got[cat(kMost - 1)]), Ints{kMost - 1});
}

TEST_F(Bundles, IndexMayBeLargerThanAFrame) {
  const Tensor base = on_heap({5000});
  const std::string stem(1000, 'k');
  std::vector<Bundle::Entry> entries;
  entries.reserve(5000);
  for (int index = 0; index < 5000; ++index) entries.emplace_back(cat(index, stem), base.select(0, index));
  Bundle got = round_trip(Bundle(entries)).bundle();
  ASSERT_EQ(got.size(), 5000U);
  for (int index = 0; index < 5000; ++index) ASSERT_EQ(ints(got[cat(index, stem)]), Ints{index});
  got.close();
  client.remove("value");
  EXPECT_TRUE(comes_to_use(client, 0));
}

TEST_F(Bundles, EachTensorOfOneBufferHasItsOwnGradient) {
  const Value got = round_trip(Bundle{{"a", on_heap({2})}, {"b", on_heap({2})}});
  got["b"].set_grad(on_heap({2}, 7));
  EXPECT_FALSE(client.get("value")["a"].grad());
  EXPECT_EQ(ints(client.get("value")["b"].grad()), (Ints{7, 8}));
}

TEST_F(Values, EveryDtypeComesBackAsTensorScalarAndEmptyTensor) {
  std::string data(8 * 16, 0);
  for (std::size_t index = 0; index < data.size(); ++index) data[index] = static_cast<char>(index + 1);
  for (int number = 1; number <= static_cast<int>(DType::uint4); ++number) {
    const auto dtype = static_cast<DType>(number);
    for (const auto& [shape, elements] : {std::pair{Shape{2, 4}, 8U}, {Shape{}, 1U}, {Shape{3, 0, 2}, 0U}}) {
      SCOPED_TRACE(cat(to_string(dtype), " of rank ", shape.size()));
      for (const Tensor& source : {client.tensor(data.data(), shape, dtype), wrap(data.data(), shape, dtype)}) {
        const Tensor got = round_trip(source).tensor();
        EXPECT_EQ(got.dtype(), dtype);
        EXPECT_EQ(got.shape().to_vector(), shape);
        EXPECT_EQ(bytes_of(got), data.substr(0, (elements * bits_of(dtype) + 7) / 8));
      }
    }
  }
}

TEST_F(Values, ReusedBufferIsPutWithItsNewLength) {
  allocate(client, 4000);
  EXPECT_TRUE(is_filled(round_trip(filled(client, 4096, 'n')).tensor(), 'n'));
  EXPECT_EQ(client.pools().at(0).hits, 1U);
  EXPECT_EQ(client.info("value").nbytes, 4096U);
}

TEST_F(Placements, CopyStaysInItsPoolUnlessMoved) {
  const Tensor extra = count_up(client.empty({2}, DType::int32, {.pool = "extra"}));
  EXPECT_EQ(extra.clone().pool(), "extra");
  EXPECT_EQ(extra.to({.memory = Memory::shm}).raw_data(), extra.raw_data());
  EXPECT_EQ(extra.to({.pool = "default"}).pool(), "default");
  EXPECT_EQ(round_trip(extra, {.pool = "default"}).tensor().pool(), "default");
  EXPECT_TRUE(extra.writable());
  EXPECT_EQ(round_trip(extra).tensor().pool(), "extra");
}

TEST_F(Placements, HeapCopyOfAPoolTensorFindsItsWayBackToTheSameDaemon) {
  const Tensor heap = count_up(client.empty({2}, DType::int32), 7).to({.memory = Memory::mem});
  EXPECT_EQ(heap.to({.pool = "extra"}).pool(), "extra");
  EXPECT_EQ(ints(client.claim(heap.share()).tensor()), (Ints{7, 8}));
}

TEST_F(Placements, AutoFallsBackAndAKindAskedForByNameDoesNot) {
  EXPECT_EQ(allocate(client, 1, {.memory = Memory::auto_}).memory(), Memory::shm);
  EXPECT_EQ(allocate(client, 257 * kMiB, {.memory = Memory::auto_}).memory(), Memory::mem);
  EXPECT_ERROR(out_of_memory, "never fit", allocate(client, 257 * kMiB, {.memory = Memory::shm}));
  EXPECT_ERROR(unsupported, "no pool of dma", allocate(client, 1, {.memory = Memory::dma}));
  EXPECT_ERROR(unsupported, "no pool of cuda", allocate(client, 1, {.device = "cuda:0"}));
  daemon.kill();
  EXPECT_EQ(allocate(client, kMiB, {.memory = Memory::auto_}).memory(), Memory::mem);
}

TEST_F(Placements, ContradictionsAreRefused) {
  EXPECT_ERROR(not_found, "no pool 'other'", allocate(client, 1, {.pool = "other"}));
  EXPECT_ERROR(invalid_argument, "unknown device", allocate(client, 1, {.device = "gpu"}));
  EXPECT_ERROR(invalid_argument, "has shm", allocate(client, 1, {.pool = "extra", .memory = Memory::dma}));
  EXPECT_ERROR(invalid_argument, "only one", allocate(client, 1, {.memory = Memory::shm, .device = "cuda:0"}));
  EXPECT_ERROR(invalid_argument, "cannot be shared", round_trip(on_heap({1}), {.memory = Memory::mem}));
}

}  // namespace
}  // namespace tensord::test
