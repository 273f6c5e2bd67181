// Names, tickets, and values that one process makes for all.

#include <thread>

#include "support/tensors.hpp"

namespace tensord::test {
namespace {

using Strings = std::vector<std::string>;

class Names : public testing::Test {
 protected:
  Tensor numbers(int first = 0) const { return count_up(client.empty({3}, DType::int32), first); }
  Ints fetch(std::string_view name) const { return ints(other.get(name).tensor()); }

  Daemon daemon;
  Client client = daemon.connect();
  Client other = daemon.connect();
};
using Freezing = Names;
using Tickets = Names;
using GetOrPut = Names;

TEST_F(Names, AnotherProcessReadsWhatWasPut) {
  client.put("numbers", count_up(client.empty({2, 3}, DType::int32), 1), {.meta = {{"unit", "none"}}});
  Process reader([&](const Line&) {
    const Value value = daemon.connect().get("numbers");
    EXPECT_EQ(to_string(value.tensor()),
              "Tensor([[1, 2, 3], [4, 5, 6]], shape=[2, 3], dtype=int32, memory=shm, read-only)");
    EXPECT_EQ(value.meta(), (Meta{{"unit", "none"}}));
  });
  EXPECT_EQ(reader.wait(), 0);
}

TEST_F(Names, TensorsThatDifferInOneRespectKeepItInWhateverOrderTheyArePut) {
  const Tensor square = client.tensor("sixteen numbers.", {4, 4}, DType::uint8);
  const Tensor as_image = square.as_image({.fourcc = parse_fourcc("GREY"), .width = 4, .height = 4});
  const std::vector<Tensor> tensors{square,
                                    as_image,
                                    square.view({4, 4}),
                                    square.view({2, 8}),
                                    square.permute({1, 0}),
                                    square.slice(0, 0, 2),
                                    square.slice(0, 2, 4),
                                    client.tensor("sixteen others..", {4, 4}, DType::int8)};
  client.put("frozen", square);
  client.put("frozen", tensors.back());
  for (const Tensor& before : tensors) {
    for (const Tensor& tensor : tensors) {
      client.put("before", before);
      client.put("after", tensor);
      const Tensor found = other.get("after").tensor();
      EXPECT_EQ(to_string(found), to_string(tensor));
      EXPECT_EQ(found.strides(), tensor.strides());
      EXPECT_EQ(found.image(), tensor.image());
    }
  }
}

TEST_F(Names, PutIfRevisionReplacesOnlyThatRevision) {
  const std::uint64_t first = client.put_if_revision("a", numbers(1), 0);
  const Tensor refused = numbers(2);
  EXPECT_ERROR(changed, "'a' exists already", client.put_if_revision("a", refused, 0));
  for (const std::uint64_t wrong : {first - 1, first + 1})
    EXPECT_ERROR(changed, "does not have revision", client.put_if_revision("a", refused, wrong));
  EXPECT_TRUE(refused.writable());
  EXPECT_EQ(fetch("a"), (Ints{1, 2, 3}));

  const std::uint64_t second = client.put_if_revision("a", numbers(3), first);
  EXPECT_EQ(fetch("a"), (Ints{3, 4, 5}));
  other.remove("a");
  EXPECT_ERROR(changed, "does not have revision", client.put_if_revision("a", refused, second));
  EXPECT_ERROR(invalid_argument, "leave replace true", client.put_if_revision("a", refused, 0, {.replace = false}));
}

TEST_F(Names, AreListedInByteOrderAndByPrefix) {
  for (const char* name : {"b/2", "é", "b/10", "a", "b"}) client.put(name, numbers());
  EXPECT_EQ(other.names(), (Strings{"a", "b", "b/10", "b/2", "é"}));
  EXPECT_EQ(other.names("b/"), (Strings{"b/10", "b/2"}));
  EXPECT_TRUE(other.contains("b"));
  EXPECT_FALSE(other.contains("b/"));
  EXPECT_FALSE(other.contains(""));
  other.remove("b");
  EXPECT_FALSE(client.contains("b"));
  EXPECT_ERROR(not_found, "'b'", client.get("b"));
  EXPECT_ERROR(not_found, "'b'", client.remove("b"));
  EXPECT_ERROR(not_found, "'b'", client.info("b"));
}

TEST_F(Names, ThousandsOfLongOnesAreAllListed) {
  const Tensor tensor = numbers();
  Strings expected;
  for (int index = 10000; index < 12500; ++index) {
    client.put(expected.emplace_back(cat(index, std::string(1000, 'n'))), tensor);
  }
  EXPECT_TRUE(other.names() == expected);
}

TEST_F(Names, InfoDescribesTheValue) {
  const std::uint64_t revision = client.put("one", client.zeros({2, 5}, DType::bfloat16), {.writable = true});
  const NameInfo info = other.info("one");
  EXPECT_EQ(std::tie(info.name, info.pool, info.revision, info.nbytes, info.owner),
            std::tuple("one", "default", revision, 20U, ::geteuid()));
  EXPECT_EQ(info.dtype, DType::bfloat16);
  EXPECT_EQ(info.shape, (Shape{2, 5}));
  EXPECT_TRUE(info.writable && !info.is_bundle);
  client.put("two", Bundle{{"a", numbers()}, {"b", numbers()}});
  EXPECT_EQ(other.list("t").at(0).tensors, 2U);
  EXPECT_TRUE(other.info("two").is_bundle);
}

TEST_F(Names, BadNamesAreRefused) {
  client.put(std::string(1024, 'n'), numbers(4));
  EXPECT_EQ(fetch(std::string(1024, 'n')), (Ints{4, 5, 6}));
  EXPECT_ERROR(invalid_argument, "at most 1024", client.put(std::string(1025, 'n'), numbers()));
  EXPECT_ERROR(invalid_argument, "empty", client.put("", numbers()));
  EXPECT_ERROR(invalid_argument, "UTF-8", client.get("\xff"));
  EXPECT_ERROR(invalid_argument, "NUL", client.remove(std::string("a\0b", 3)));
  EXPECT_ERROR(closed, "empty", client.put("nothing", Value()));
}

TEST_F(Names, MetaHasAtMost64KiB) {
  const Meta largest{{"k", std::string(64 * kKiB - 1, 'v')}, {"", ""}};
  client.put("name", numbers(), {.meta = largest});
  const Tensor tensor = numbers();
  EXPECT_ERROR(invalid_argument, "at most 65536", client.put("name", tensor, {.meta = {{"kk", largest.at("k")}}}));
  EXPECT_ERROR(invalid_argument, "UTF-8", client.put("name", tensor, {.meta = {{"k", "\xc3"}}}));
  EXPECT_TRUE(other.get("name").meta() == largest);
  EXPECT_TRUE(tensor.writable());
}

TEST_F(Names, RevisionsOnlyRiseEvenAcrossRemove) {
  const std::uint64_t first = client.put("name", numbers());
  const std::uint64_t second = other.put("name", numbers());
  client.remove("name");
  const std::uint64_t third = client.put("name", numbers());
  EXPECT_TRUE(0 < first && first < second && second < third);
  EXPECT_EQ(other.get("name").revision(), third);
}

TEST_F(Names, PutWithoutReplaceKeepsTheOldValueAndFreezesNothing) {
  client.put("name", numbers(1), {.replace = false});
  const Tensor second = numbers(7);
  EXPECT_ERROR(already_exists, "'name'", client.put("name", second, {.replace = false}));
  EXPECT_EQ(fetch("name"), (Ints{1, 2, 3}));
  EXPECT_TRUE(second.can_mut());
}

TEST_F(Names, GetWaitsForTheNameAndForANewerRevision) {
  EXPECT_ERROR(timeout, "'name'", client.get("name", {.timeout = kBrief}));
  std::jthread reader([&] {
    const Value first = other.get("name", {.timeout = kForever});
    EXPECT_EQ(ints(first.tensor()), (Ints{1, 2, 3}));
    EXPECT_ERROR(not_found, "no revision above", other.get("name", {.newer_than = first.revision()}));
    EXPECT_EQ(ints(other.get("name", {.timeout = kForever, .newer_than = first.revision()}).tensor()), (Ints{2, 3, 4}));
  });
  for (const int first : {1, 2}) {
    EXPECT_TRUE(comes_to_wait(client, 1));
    client.put("name", numbers(first));
  }
}

TEST_F(Names, ReaderNeverSeesAMixOfTwoRevisions) {
  const auto publish = [&](char byte) {
    client.put("pair", Bundle{{"a", filled(client, 5000, byte)}, {"b", filled(client, 5000, byte)}},
               {.meta = {{"byte", {byte}}}});
  };
  publish(1);
  std::jthread reader([&] {
    for (char byte = 0; byte != 127;) {
      const Value value = other.get("pair");
      byte = value.meta().at("byte")[0];
      ASSERT_TRUE(is_filled(value["a"], byte) && is_filled(value["b"], byte));
    }
  });
  for (int byte = 2; byte <= 127; ++byte) publish(static_cast<char>(byte));
}

TEST_F(Freezing, PutCopiesNothingAndEveryHandleRefusesWrites) {
  const Tensor tensor = numbers();
  const Tensor view = tensor.slice(0, 1, {});
  client.put("name", tensor);
  EXPECT_EQ(client.pools().at(0).buffers, 1U);
  for (const Tensor& frozen : {tensor, view, other.get("name").tensor()}) {
    EXPECT_FALSE(frozen.writable());
    EXPECT_ERROR(permission_denied, "read-only", frozen.mutable_raw_data());
    EXPECT_ERROR(permission_denied, "read-only", frozen.write());
    EXPECT_ERROR(permission_denied, "read-only", frozen.copy_from(frozen.clone()));
    EXPECT_ERROR(permission_denied, "read-only", frozen.increment_version());
  }
  EXPECT_ERROR(permission_denied, "frozen", other.get("name", {.writable = true}));
  EXPECT_ERROR(permission_denied, "clone", client.put("again", tensor, {.writable = true}));
  other.put("alias", other.get("name"));
  EXPECT_EQ(client.pools().at(0).buffers, 1U);
}

TEST_F(Freezing, TensorThatAnotherCanWriteIsCopiedInstead) {
  const Tensor tensor = numbers(1);
  const Tensor claimed = other.claim(tensor.share()).tensor();
  client.put("name", tensor);
  count_up(claimed, 7);
  EXPECT_EQ(fetch("name"), (Ints{1, 2, 3}));
  EXPECT_EQ(ints(tensor), (Ints{7, 8, 9}));
}

TEST_F(Freezing, ForeignMemoryIsCopiedOnceAndLeftAlone) {
  Ints own{1, 2, 3};
  const Tensor wrapped = wrap(own.data(), {3}, DType::int32);
  client.put("name", wrapped);
  count_up(wrapped, 7);
  EXPECT_EQ(fetch("name"), (Ints{1, 2, 3}));
  EXPECT_EQ(client.pools().at(0).used_bytes, 12U);
}

TEST_F(Freezing, WritableNameSharesForWritingWithThoseWhoAsk) {
  const Tensor tensor = numbers();
  client.put("name", tensor, {.writable = true});
  const Tensor watching = other.get("name").tensor();
  EXPECT_TRUE(tensor.writable());
  EXPECT_FALSE(watching.writable());
  count_up(other.get("name", {.writable = true}).tensor(), 7);
  EXPECT_EQ(ints(tensor), (Ints{7, 8, 9}));
  EXPECT_EQ(ints(watching), (Ints{7, 8, 9}));
  const WriteGuard writing = tensor.write();
  EXPECT_ERROR(timeout, "read", watching.read(kBrief));
}

TEST_F(Freezing, ProducerReclaimsItsBufferOnceAllOthersHaveLetGo) {
  const Tensor tensor = numbers(1);
  client.put("frame", tensor);
  Tensor read = other.get("frame").tensor();
  EXPECT_ERROR(timeout, "a name", tensor.reclaim(kBrief));
  EXPECT_ERROR(permission_denied, "once write", read.reclaim());
  client.remove("frame");
  EXPECT_ERROR(timeout, "a client", tensor.reclaim(Seconds(0)));
  std::jthread reader([&] {
    EXPECT_TRUE(comes_to_wait(other, 1));
    read.close();
  });
  tensor.reclaim();
  EXPECT_TRUE(tensor.can_mut());
  client.put("frame", count_up(tensor, 7));
  EXPECT_EQ(fetch("frame"), (Ints{7, 8, 9}));
  EXPECT_EQ(client.pools().at(0).buffers, 1U);
}

TEST_F(Tickets, CarryBundlesAndMetaAndSurviveWhiteSpace) {
  client.put("name", Bundle{{"a", numbers(1)}}, {.meta = {{"k", "v"}}});
  const Value claimed = other.claim(cat(" ", client.share(client.get("name")), "\r\n"));
  EXPECT_EQ(ints(claimed["a"]), (Ints{1, 2, 3}));
  EXPECT_FALSE(claimed["a"].writable());
  EXPECT_EQ(claimed.meta(), (Meta{{"k", "v"}}));
  EXPECT_EQ(claimed.revision(), client.info("name").revision);
}

TEST_F(Tickets, BadOnesAreRefused) {
  const Tensor tensor = numbers();
  EXPECT_ERROR(invalid_argument, "above 0", tensor.share({.claims = 0}));
  EXPECT_ERROR(invalid_argument, "above 0", tensor.share({.ttl = Seconds(0)}));
  EXPECT_EQ(tensor.ref_count(), 1U);
  EXPECT_ERROR(not_found, "ticket", other.claim(""));
  EXPECT_ERROR(not_found, "not from this daemon", Daemon().connect().claim(tensor.share()));
}

TEST_F(GetOrPut, MakesOnlyWhatIsMissing) {
  int made = 0;
  const auto make = [&] { return Value(numbers(++made)); };
  const Value first = client.get_or_put("name", make, {.put = {.meta = {{"k", "v"}}}});
  const Value second = other.get_or_put("name", make);
  EXPECT_EQ(made, 1);
  EXPECT_EQ(ints(second.tensor()), (Ints{1, 2, 3}));
  EXPECT_EQ(second.revision(), first.revision());
  EXPECT_EQ(first.meta(), (Meta{{"k", "v"}}));
}

TEST_F(GetOrPut, WaiterTakesOverWhenMakeThrows) {
  std::jthread waiter;
  const auto succeed = [&] { return Value(numbers(7)); };
  const auto fail_while_another_waits = [&]() -> Value {
    EXPECT_ERROR(timeout, "still making", other.get_or_put("name", succeed, {.timeout = kBrief}));
    waiter = std::jthread([&] { EXPECT_EQ(ints(other.get_or_put("name", succeed).tensor()), (Ints{7, 8, 9})); });
    EXPECT_TRUE(comes_to_wait(client, 1));
    throw std::logic_error("no weights");
  };
  EXPECT_THROW(client.get_or_put("name", fail_while_another_waits), std::logic_error);
}

TEST_F(GetOrPut, RefusesToWaitForItself) {
  const auto make = [&] { return Value(numbers(1)); };
  EXPECT_ERROR(invalid_argument, "that same name",
               client.get_or_put("name", [&] { return other.get_or_put("name", make); }));
  EXPECT_EQ(ints(client.get_or_put("name", make).tensor()), (Ints{1, 2, 3}));
}

TEST_F(GetOrPut, ReplacesOnlyARevisionThatIsTooOld) {
  const std::uint64_t old = client.put("name", numbers(1));
  EXPECT_EQ(ints(client.get_or_put("name", [&] { return numbers(4); }, {.newer_than = old}).tensor()), (Ints{4, 5, 6}));
  EXPECT_EQ(ints(other.get_or_put("name", [&] { return numbers(7); }, {.newer_than = old}).tensor()), (Ints{4, 5, 6}));
}

TEST_F(Names, ManySmallPutsTakeAboutOneRequestEachAndCountEachAllocationOnce) {
  constexpr int kPuts = 1000;
  const std::uint64_t before = client.status().requests;
  for (int index = 0; index < kPuts; ++index) client.put(cat(index), numbers(index));
  EXPECT_LT(client.status().requests - before, kPuts + kPuts / 10);
  const PoolInfo pool = client.pools().at(0);
  EXPECT_EQ(pool.hits + pool.misses, kPuts);
  EXPECT_EQ(pool.buffers, kPuts);
  EXPECT_EQ(pool.returned, 0U);
  for (int index = 0; index < kPuts; ++index)
    ASSERT_EQ(ints(other.get(cat(index)).tensor()), (Ints{index, index + 1, index + 2}));
}

TEST_F(GetOrPut, KeepsWhatAnotherPutMeanwhile) {
  const Value value = client.get_or_put("name", [&] {
    other.put("name", numbers(1));
    return numbers(7);
  });
  EXPECT_EQ(ints(value.tensor()), (Ints{1, 2, 3}));
}

}  // namespace
}  // namespace tensord::test
