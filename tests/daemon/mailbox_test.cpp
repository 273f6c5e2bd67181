// Requests that go through the ledger's mailbox.

#include <csignal>
#include <random>

#include "daemon/raw_client.hpp"
#include "support/expect.hpp"

namespace tensord::test {
namespace {

class Mailbox : public testing::Test {
 protected:
  ~Mailbox() override { serving.signal(SIGCONT); }

  // It stays stopped, so that the test decides what it finds when it goes on.
  void stop_daemon_while_it_polls() {
    const auto caught = [&] {
      serving.signal(SIGCONT);
      client.ask<wire::Status>(wire::GetStatus{});
      serving.stop();
      return mailbox.is_open();
    };
    if (!eventually(caught)) fail(Code::timeout, "the daemon never opens the mailbox");
  }
  std::uint64_t post(wire::Call call) {
    stop_daemon_while_it_polls();
    EXPECT_TRUE(mailbox.post(wire::encode(wire::Request{.id = ++client.last_id, .call = std::move(call)})));
    return client.last_id;
  }
  std::optional<wire::Reply> resume_and_collect() {
    serving.signal(SIGCONT);
    EXPECT_TRUE(eventually([&] { return !mailbox.is_posted(); }));
    shared::Mailbox::Copy copy;
    const std::optional<std::string_view> bytes = mailbox.collect(copy);
    wire::Reply reply;
    return bytes && wire::decode(*bytes, reply) ? std::optional(reply) : std::nullopt;
  }

  Daemon daemon{"spin = '10ms'"};
  ServingProcess serving = daemon.process();
  RawLedger ledger;
  shared::Mailbox& mailbox = ledger.header().mailbox;
  RawClient client{daemon, &ledger};
};

TEST_F(Mailbox, CarriesARequestAndItsReplyAndClosesWhenTheDaemonSleeps) {
  const std::uint64_t id = post(wire::GetStatus{});
  const wire::Reply reply = resume_and_collect().value();
  EXPECT_EQ(reply.id, id);
  EXPECT_EQ(std::get<wire::Status>(reply.result).pid, serving.pid());
  EXPECT_TRUE(eventually([&] { return !mailbox.is_open(); }));
  EXPECT_FALSE(mailbox.post("late"));
}

TEST_F(Mailbox, AReplyThatHasDescriptorsIsLargeOrComesLaterGoesOnTheConnection) {
  const wire::Value value{{client.allocate(8).hold}, {.annotations = std::string(shared::Mailbox::kBytes, 'a')}};
  const std::uint64_t open = post(wire::Open{value.holds[0]});
  EXPECT_FALSE(resume_and_collect());
  client.expect<wire::Opened>(open);

  const std::uint64_t wait = post(wire::Get{.name = "name", .timeout = kNever});
  EXPECT_FALSE(resume_and_collect());
  client.ask<wire::Published>(wire::Put{"name", value});
  client.expect<wire::Found>(wait);

  const std::uint64_t large = post(wire::Get{"name"});
  EXPECT_FALSE(resume_and_collect());
  EXPECT_EQ(client.expect<wire::Found>(large).content, value.content);
}

TEST_F(Mailbox, AClientThatHasStoppedPollingGetsItsReplyOnTheConnection) {
  const std::uint64_t id = post(wire::GetStatus{});
  shared::Mailbox::Copy copy;
  EXPECT_FALSE(mailbox.collect(copy));
  serving.signal(SIGCONT);
  EXPECT_EQ(client.expect<wire::Status>(id).pid, serving.pid());
}

TEST_F(Mailbox, ACancelDoesNotOvertakeWhatWasPosted) {
  client.allocate(8);
  for (int round = 0; round < 10; ++round) {
    client.send({.call = wire::Cancel{post(wire::Allocate{.length = 8})}});
    EXPECT_TRUE(resume_and_collect());
    EXPECT_EQ(client.pool().buffers, 1U);
  }
}

TEST_F(Mailbox, ARequestThatADeadDaemonLeftThereTakesEffectOnlyWhenItIsSentAgain) {
  const wire::Put put{"name", {{client.allocate(8).hold}}};
  const std::uint64_t id = post(put);
  daemon.crash(serving.pid());
  daemon.await_successor_of(serving.pid());
  serving = daemon.process();
  client.resume();
  EXPECT_FALSE(mailbox.is_posted());
  EXPECT_EQ(client.ask<wire::Status>(wire::GetStatus{}).names, 0U);
  client.send({.id = id, .call = put});
  const std::uint64_t revision = client.expect<wire::Published>(id).revision;
  EXPECT_EQ(client.ask<wire::Found>(wire::Get{"name"}).revision, revision);
}

TEST_F(Mailbox, ARefusalComesOnTheConnection) {
  stop_daemon_while_it_polls();
  ASSERT_TRUE(mailbox.post(wire::encode(wire::Request{.call = wire::GetStatus{}})));
  serving.signal(SIGCONT);
  EXPECT_ERROR(invalid_argument, "needs an id", client.expect<wire::Done>(0));
}

TEST_F(Mailbox, GarbageInItEndsThatConnectionAndNothingElse) {
  client.allocate(8);
  std::mt19937 random(1);
  for (int round = 0; round < 20; ++round) {
    post(wire::GetStatus{});
    // All but the word of state: the length, and bytes that begin with no valid field.
    const std::span bytes(reinterpret_cast<unsigned char*>(&mailbox), sizeof mailbox);
    for (unsigned char& byte : bytes.subspan(4)) byte = random();
    bytes[8] = 7;
    serving.signal(SIGCONT);
    EXPECT_ERROR(invalid_argument, "malformed frame", client.expect<wire::Done>(0));
    client.resume();
  }
  EXPECT_EQ(client.pool().buffers, 1U);
}

}  // namespace
}  // namespace tensord::test
