// Rights and quotas, between real users.

#include <grp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>

#include "support/tensors.hpp"
#include "support/users.hpp"

namespace tensord::test {
namespace {

constexpr uid_t kWriter = 60001;
constexpr uid_t kOtherWriter = 60002;
constexpr uid_t kReader = 60003;
constexpr uid_t kStranger = 60004;

class Rights : public testing::Test {
 protected:
  void SetUp() override {
    if (!can_become(kStranger)) GTEST_SKIP() << "this process may not become another user";
  }
  Process as(uid_t user, const std::function<void(const Client&, const Line&)>& body) const {
    return Process([&](const Line& parent) {
      ASSERT_TRUE(become(user));
      body(daemon.connect(), parent);
    });
  }

  Daemon daemon{pool_config(
      "64MiB", cat("writers = [", kWriter, ", ", kOtherWriter, "]\nreaders = [", kReader,
                   "]\nquota = '8MiB'\nprefixes = ['models/']\n[pool.other]\nreaders = [", kStranger, "]"))};
  Client client = daemon.connect();
};

TEST_F(Rights, ReaderReadsAndTheKernelKeepsItFromWriting) {
  client.put("name", filled(client, 2 * kMiB, 'n'), {.writable = true});
  const std::string ticket = filled(client, 100, 't').share();
  Process reader = as(kReader, [&](const Client& own, const Line&) {
    const Tensor tensor = own.get("name").tensor();
    EXPECT_TRUE(is_filled(tensor, 'n'));
    EXPECT_NE(::mprotect(const_cast<void*>(tensor.raw_data()), page_size(), PROT_READ | PROT_WRITE), 0);
    EXPECT_EQ(errno, EACCES);
    EXPECT_FALSE(own.claim(ticket).tensor().writable());
    EXPECT_EQ(tensor.clone().memory(), Memory::mem);
    EXPECT_ERROR(permission_denied, "writers", own.get("name", {.writable = true}));
    EXPECT_ERROR(permission_denied, "writers", allocate(own, 1));
    EXPECT_ERROR(permission_denied, "writers", own.put("alias", tensor));
    EXPECT_ERROR(permission_denied, "writers", tensor.set_grad({}));
    EXPECT_ERROR(permission_denied, "another user", own.remove("name"));
  });
  EXPECT_EQ(reader.wait(), 0);
}

TEST_F(Rights, UserWithoutAnyCannotConnect) {
  Process nobody([&](const Line&) {
    ASSERT_TRUE(become(kStranger + 1));
    EXPECT_ERROR(permission_denied, "readers or writers", daemon.connect());
  });
  EXPECT_EQ(nobody.wait(), 0);
}

TEST_F(Rights, UserOfAnotherPoolSeesNothingAndUsesUpNoTicket) {
  client.put("name", filled(client, 100, 'n'));
  const std::string ticket = filled(client, 100, 't').share();
  Process stranger = as(kStranger, [&](const Client& own, const Line&) {
    EXPECT_TRUE(own.names().empty());
    EXPECT_ERROR(permission_denied, "readers", own.get("name"));
    EXPECT_ERROR(permission_denied, "readers", own.claim(ticket));
  });
  EXPECT_EQ(stranger.wait(), 0);
  EXPECT_TRUE(is_filled(client.claim(ticket).tensor(), 't'));
}

TEST_F(Rights, ReadersGuardHoldsUpNoWriterAndFailsIfTheVersionMoved) {
  Process reader = as(kReader, [](const Client& own, const Line& parent) {
    const Tensor tensor = own.get("name", {.timeout = kForever}).tensor();
    tensor.read().close();
    ReadGuard guard = tensor.read();
    parent.send();
    parent.receive();
    EXPECT_ERROR(timeout, "read", tensor.read(kBrief));
    parent.send();
    parent.receive();
    EXPECT_ERROR(changed, "read it again", guard.close());
    tensor.read().close();
  });
  const Tensor tensor = allocate(client, 100);
  client.put("name", tensor, {.writable = true});
  reader.receive();
  WriteGuard guard = tensor.write(Seconds(0));
  reader.send();
  reader.receive();
  guard.close();
  reader.send();
  EXPECT_EQ(reader.wait(), 0);
}

TEST_F(Rights, NameBelongsToItsOwnerExceptUnderAPrefix) {
  Process owner = as(kWriter, [](const Client& own, const Line&) {
    for (const char* name : {"mine", "models/ours"}) own.put(name, filled(own, 1, 'a'));
  });
  EXPECT_EQ(owner.wait(), 0);
  Process other = as(kOtherWriter, [](const Client& own, const Line&) {
    EXPECT_ERROR(permission_denied, "another user", own.put("mine", filled(own, 1, 'b')));
    own.put("models/ours", filled(own, 1, 'b'));
  });
  EXPECT_EQ(other.wait(), 0);
  EXPECT_EQ(client.info("mine").owner, kWriter);
  EXPECT_TRUE(is_filled(client.get("mine").tensor(), 'a'));
  EXPECT_TRUE(is_filled(client.get("models/ours").tensor(), 'b'));
}

TEST_F(Rights, QuotaStopsOneUserAndTakesBackItsCacheFirst) {
  Process greedy = as(kWriter, [&](const Client& own, const Line& parent) {
    own.put("kept", allocate(own, 2 * kMiB));
    const Client caching = daemon.connect();
    allocate(caching, 6 * kMiB);
    const auto [tensors, refusal] = exhaust(own, 2 * kMiB, 'g');
    EXPECT_EQ(tensors.size(), 3U);
    EXPECT_TRUE(contains(refusal, "quota of 8 MiB"));
    EXPECT_ERROR(out_of_memory, "quota", allocate(caching, 6 * kMiB));
    parent.send();
    parent.receive();
  });
  greedy.receive();
  EXPECT_EQ(as(kOtherWriter, [](const Client& own, const Line&) { allocate(own, 8 * kMiB); }).wait(), 0);
  greedy.send();
  EXPECT_EQ(greedy.wait(), 0);
}

}  // namespace
}  // namespace tensord::test
