#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/mman.h>

#include <cstring>

#include "daemon/raw_client.hpp"
#include "shared/ledger.hpp"
#include "support/expect.hpp"

namespace tensord::test {
namespace {

class Protocol : public testing::Test {
 protected:
  // The daemon answers with a Failure of id 0 and hangs up.
  static void expect_refusal(RawConnection& connection, Code code, const std::string& words) {
    EXPECT_TRUE(fails_with(code, words, [&] { connection.expect<wire::Done>(0); }));
    EXPECT_ERROR(closed, "hung up", connection.receive());
  }

  // The daemon closes what it has sent only after sending it, so another round trip comes first.
  std::size_t descriptors() {
    client_.pool();
    return open_descriptors(daemon_.process().pid());
  }

  Daemon daemon_;
  RawClient client_{daemon_};
};

TEST_F(Protocol, TheSmallestClientWritesAndReadsWithoutALedger) {
  EXPECT_EQ(client_.welcome.version, 1);
  EXPECT_TRUE(client_.welcome.pools == (std::vector<wire::Pool>{{"default", 1, true, true}}));
  client_.allocate(1);
  const wire::Grant grant = client_.allocate(8);
  std::memcpy(client_.map(grant).data() + grant.offset, "..tensor", 8);
  const wire::Index index{.key_lengths = {0},
                          .parts = {0},
                          .dtypes = {2},
                          .ranks = {1},
                          .offsets = {2},
                          .flags = {0},
                          .bases = {0},
                          .shapes = {6}};
  client_.ask<wire::Published>(wire::Put{"name", {{grant.hold}, {.tensors = 1, .index = wire::encode(index)}}});

  RawClient reader(daemon_);
  const auto found = reader.ask<wire::Found>(wire::Get{"name"});
  wire::Index read;
  ASSERT_TRUE(wire::decode(found.content.index, read));
  const wire::Grant& part = found.grants.at(read.parts.at(0));
  EXPECT_EQ(std::memcmp(reader.map(part).data() + part.offset + read.offsets.at(0), "tensor", 6), 0);
  EXPECT_TRUE(part.frozen);

  client_.ask<wire::Done>(wire::Remove{"name"});
  client_.send({.call = wire::Release{{grant.hold}}});
  EXPECT_EQ(client_.pool().buffers, 2);
  reader.send({.call = wire::Release{{part.hold}}});
  EXPECT_EQ(reader.pool().buffers, 1);
  client_.lifeline.reset();
  EXPECT_TRUE(eventually([&] { return reader.pool().buffers == 0; }));
}

TEST_F(Protocol, AMalformedFrameEndsOnlyItsConnectionAndKeepsTheHolds) {
  const wire::Grant grant = client_.allocate(100);
  RawClient bystander(daemon_);
  const std::size_t before = descriptors();
  const Fd file = sealed_memfd("stray", 1);
  const auto refused = [&](const std::string& words) {
    expect_refusal(client_, Code::invalid_argument, words);
    EXPECT_EQ(bystander.pool().buffers, 1) << words;
    client_.resume();
    EXPECT_EQ(client_.ask<wire::Opened>(wire::Open{grant.hold}).grant.buffer, grant.buffer) << words;
  };

  client_.send_bytes(std::string("\x01\0\x40\0", 4));
  refused("it announces 4194305 bytes, and the limit is 4 MiB");
  client_.send_bytes(std::string("\x03\0\0\0\xff\xff\xff", 7), {file.get()});
  refused("its 3 bytes are not a tensord.v1.Request");
  client_.send({.id = 100, .descriptors = 1, .call = wire::GetStatus{}});
  refused("it announces 1 descriptors, and 0 arrived");
  client_.send({.id = 101, .descriptors = 1, .call = wire::GetStatus{}}, {file.get(), file.get()});
  refused("it announces 1 descriptors, and 2 arrived");
  client_.send({.id = 102, .call = wire::GetStatus{}}, {file.get()});
  refused("descriptors came that no frame announced");
  client_.send({.call = wire::Allocate{.length = 1}});
  refused("needs an id");
  client_.send({.call = wire::Fork{random_token(), 1}});
  refused("a Fork must carry a lifeline, a ledger and a connection");
  client_.send({.descriptors = 3, .call = wire::Fork{random_token(), 1}}, {file.get(), file.get(), file.get()});
  refused("the child's connection must be one end of a pair");
  EXPECT_TRUE(eventually([&] { return descriptors() == before; }));
}

TEST_F(Protocol, ABadHelloIsRefusedWithItsCauseAndLeaksNothing) {
  const std::size_t before = descriptors();
  const auto [ours, lifeline] = wire::socket_pair();
  const Fd short_ledger = sealed_memfd("short", shared::kLedgerBytes / 2);
  const Fd unsealed(::memfd_create("unsealed", MFD_CLOEXEC));
  ASSERT_EQ(::ftruncate(unsealed.get(), shared::kLedgerBytes), 0);
  const auto refused = [&](const wire::Call& call, const std::vector<int>& sent, Code code, const std::string& words) {
    RawConnection connection(daemon_.socket());
    connection.send({.id = 1, .descriptors = static_cast<std::uint32_t>(sent.size()), .call = call}, sent);
    expect_refusal(connection, code, words);
  };

  const wire::Hello hello{.version = 1, .secret = random_token()};
  const Code invalid = Code::invalid_argument;
  refused(wire::GetStatus{}, {}, invalid, "the first request must be a Hello");
  refused(hello, {}, invalid, "must carry its lifeline");
  refused(hello, {unsealed.get()}, invalid, "the lifeline must be one end of a pair of Unix stream sockets");
  for (const int ledger : {unsealed.get(), short_ledger.get(), lifeline.get()}) {
    refused(hello, {lifeline.get(), ledger}, invalid, "the ledger must be a sealed memfd");
  }
  refused(wire::Hello{.secret = hello.secret}, {lifeline.get()}, Code::unsupported, "has no version");
  refused(wire::Hello{.version = 1, .secret = "short"}, {lifeline.get()}, invalid, "16 to 64 random bytes");
  refused(wire::Hello{.version = 1, .secret = client_.secret}, {lifeline.get()}, invalid, "bytes of its own");
  refused(wire::Hello{.version = 1, .secret = hello.secret, .resume = true}, {}, Code::not_found, "does not know");
  EXPECT_TRUE(eventually([&] { return descriptors() == before; }));
  EXPECT_EQ(client_.ask<wire::Status>(wire::GetStatus{}).clients, 0);
}

TEST_F(Protocol, ARetriedRequestTakesEffectOnce) {
  const auto retried = [&](const wire::Call& call) {
    const std::uint64_t id = client_.start(call);
    client_.await_reply();
    client_.resume();
    client_.send({.id = id, .call = call});
    return id;
  };
  const auto grant = client_.expect<wire::Grant>(retried(wire::Allocate{.length = 100}));
  EXPECT_TRUE(client_.attached.contains(grant.segment));
  EXPECT_EQ(client_.pool().buffers, 1);

  const wire::Put put{.name = "name", .value = {{grant.hold}}, .conditional = true};
  const std::uint64_t before = client_.ask<wire::Published>(wire::Put{"before", {{grant.hold}}}).revision;
  client_.ask<wire::Done>(wire::Remove{"before"});
  EXPECT_EQ(client_.expect<wire::Published>(retried(put)).revision, before + 1);

  const std::string ticket = random_token();
  client_.expect<wire::Done>(retried(wire::Share{ticket, {{grant.hold}}, kNever, 1}));
  const auto claimed = client_.expect<wire::Found>(retried(wire::Claim{ticket}));
  EXPECT_EQ(client_.ask<wire::Holders>(wire::CountHolders{grant.hold}).own, std::vector{claimed.grants.at(0).hold});
  EXPECT_ERROR(not_found, "used up", client_.ask<wire::Found>(wire::Claim{ticket}));
}

TEST_F(Protocol, ARequestThatWaitsIsAnsweredAfterItsSuccessors) {
  const wire::Grant grant = client_.allocate(1);
  const std::uint64_t get = client_.start(wire::Get{.name = "late", .timeout = kNever});
  const std::uint64_t cancelled = client_.start(wire::Get{.name = "late", .timeout = kNever});
  client_.send({.call = wire::Cancel{cancelled}});
  const std::uint64_t status = client_.start(wire::GetStatus{});
  const std::uint64_t put = client_.start(wire::Put{"late", {{grant.hold}}});
  EXPECT_EQ(client_.expect<wire::Status>(status).waiting, 1);
  client_.expect<wire::Published>(put);
  EXPECT_EQ(client_.expect<wire::Found>(get).grants.at(0).buffer, grant.buffer);
  EXPECT_EQ(client_.ask<wire::Status>(wire::GetStatus{}).waiting, 0);
}

TEST_F(Protocol, AnUnknownCallIsUnsupportedAndTheConnectionGoesOn) {
  // Request 77, with an empty message in field 99.
  client_.send_bytes(std::string("\x05\0\0\0\x08\x4d\x9a\x06\0", 9));
  EXPECT_ERROR(unsupported, "does not know the request", client_.expect<wire::Done>(77));
  EXPECT_ERROR(unsupported, "not at this point", client_.ask<wire::Welcome>(wire::Hello{.version = 1}));
  EXPECT_EQ(client_.pool().name, "default");
}

TEST_F(Protocol, AClientThatDoesNotReadStopsNobodyElseAndLosesNoReply) {
  const wire::Content content{.annotations = std::string(wire::kMaxAnnotationBytes, 'a')};
  client_.ask<wire::Published>(wire::Put{"large", {{client_.allocate(1).hold}, content}});
  RawClient slow(daemon_);
  constexpr std::uint64_t kRequests = 60;
  std::string requests;
  for (std::uint64_t id = 100; id < 100 + kRequests; ++id) {
    wire::append_frame(wire::Request{.id = id, .call = wire::Get{"large"}}, requests);
  }
  slow.send_bytes(requests);
  slow.await_reply();

  EXPECT_LT(client_.ask<wire::Status>(wire::GetStatus{}).requests, kRequests / 2) << "its requests wait unread";
  for (std::uint64_t id = 100; id < 100 + kRequests; ++id) ASSERT_TRUE(slow.expect<wire::Found>(id).content == content);

  slow.send_bytes(requests);
  slow.lifeline.reset();
  EXPECT_TRUE(eventually([&] { return client_.ask<wire::Status>(wire::GetStatus{}).clients == 0; }));
}

TEST_F(Protocol, AReadOnlyDescriptorCannotWriteAndNoDescriptorCanResize) {
  const wire::Grant grant = client_.allocate(4 * kMiB);
  client_.ask<wire::Published>(wire::Put{"name", {{grant.hold}}});
  RawClient reader(daemon_);
  reader.ask<wire::Found>(wire::Get{"name"});

  const int read_only = reader.attached.at(grant.segment).second.get();
  EXPECT_EQ(::mmap(nullptr, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, read_only, 0), MAP_FAILED);
  EXPECT_NE(::mprotect(reader.map(grant).data(), 4096, PROT_READ | PROT_WRITE), 0);
  EXPECT_EQ(::pwrite(read_only, "x", 1, 0), -1);
  EXPECT_NE(::fallocate(read_only, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 4096), 0);

  ASSERT_EQ(client_.attached.size(), 2) << "the segment and the control table";
  for (const auto& [segment, entry] : client_.attached) {
    EXPECT_NE(::ftruncate(entry.second.get(), 0), 0);
    EXPECT_NE(::ftruncate(entry.second.get(), static_cast<off_t>(2 * entry.first.size)), 0);
    EXPECT_NE(::fcntl(entry.second.get(), F_ADD_SEALS, F_SEAL_FUTURE_WRITE), 0);
  }
}

}  // namespace
}  // namespace tensord::test
