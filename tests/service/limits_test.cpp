// One user at a limit is refused, and stops nobody else.

#include <linux/capability.h>
#include <netinet/in.h>
#include <sys/resource.h>

#include "service/fixture.hpp"
#include "shared/ledger.hpp"

namespace tensord::test {
namespace {

using UserLimits = SharedDaemon;

TEST_F(UserLimits, ConnectionsCountWithoutAHello) {
  start("[limits]\nconnections = 3");
  const Client client = connect_as(kAlice);
  std::vector<RawConnection> silent;
  for (int count = 0; count < 2; ++count) silent.push_back(raw_connection_of(kAlice));
  EXPECT_ERROR(out_of_memory, "limit of 3 connections; close some, or raise limits.connections", connect_as(kAlice));
  EXPECT_TRUE(works(kBob));
  const std::vector<Client> of_root{daemon->connect(), daemon->connect(), daemon->connect(), daemon->connect()};
  silent.pop_back();
  EXPECT_TRUE(eventually([&] { return works(kAlice); }));
}

TEST_F(UserLimits, AClientThatFloodsByAnyWayStopsNobodyElse) {
  start();
  const std::string request = wire::encode(wire::Request{.id = 1, .call = wire::GetStatus{}});
  const std::vector<std::function<void(RawClient&, shared::Mailbox&)>> floods{
      [](RawClient& client, shared::Mailbox&) {
        for (int count = 0; count < 100; ++count) client.start(wire::GetStatus{});
        for (int count = 0; count < 100; ++count) client.receive();
      },
      [](RawClient& client, shared::Mailbox&) { wire::send_all(client.lifeline.get(), std::string(4096, '!')); },
      [&](RawClient& client, shared::Mailbox& mailbox) {
        if (!mailbox.post(request) && !mailbox.is_posted()) client.ask<wire::Status>(wire::GetStatus{});
      }};
  for (const auto& flood : floods) {
    Process alice([&](const Line& parent) {
      const RawLedger ledger;
      RawClient client = as_user(kAlice, [&] { return RawClient(*daemon, &ledger); });
      flood(client, ledger.header().mailbox);
      parent.send("flooding");
      while (true) flood(client, ledger.header().mailbox);
    });
    ASSERT_EQ(alice.receive(), "flooding");
    for (int round = 0; round < 3; ++round) EXPECT_TRUE(works(kBob));
    alice.kill();
    EXPECT_EQ(alice.wait(), 128 + SIGKILL);
  }
}

TEST_F(UserLimits, ACacheThatHasAllDescriptorsKeepsNobodyOut) {
  // There each large buffer takes one.
  daemon.emplace(
      pool_config("1GiB", cat("backing = 'posix'\nwriters = [", kAlice, ", ", kBob, "]\n[limits]\ndescriptors = 1000")),
      [] {
        const rlimit limit{128, 128};
        ::setrlimit(RLIMIT_NOFILE, &limit);
      });
  const Client alice = connect_as(kAlice);
  for (int number = 0; number < 100; ++number)
    alice.put(cat(number), filled(alice, kMiB + 1, 'c'), {.evictable = true});
  const std::size_t kept = alice.names().size();
  ASSERT_LT(kept, 100);
  const Client bob = connect_as(kBob);
  EXPECT_EQ(bob.names().size(), kept - 3);
  EXPECT_TRUE(is_filled(bob.get("99").tensor(), 'c'));

  const auto fill_for_good = [&] {
    for (int number = 0;; ++number) alice.put(cat("kept/", number), filled(alice, kMiB + 1, 'k'));
  };
  EXPECT_ERROR(out_of_memory, "out of descriptors", fill_for_good());
  EXPECT_FALSE(works(kBob));
  const Client root = daemon->connect();
  EXPECT_GT(root.remove_many(root.names()), 0);
  EXPECT_TRUE(works(kBob));
}

TEST_F(UserLimits, AUserWithoutRightsKeepsNoConnection) {
  start();
  RawConnection connection = raw_connection_of(kCarol + 1);
  EXPECT_ERROR(permission_denied, "no right", connection.expect<wire::Done>(0));
  EXPECT_ERROR(closed, "hung up", connection.receive());
}

TEST_F(UserLimits, UnreadDescriptorsCountAlsoAfterTheDaemonHasHungUp) {
  // The kernel refuses to send descriptors beyond the sender's ulimit, unless that has one of these capabilities.
  start("[limits]\nunread_descriptors = 100", [] {
    const rlimit limit{400, 400};
    ::setrlimit(RLIMIT_NOFILE, &limit);
    for (const int capability : {CAP_SYS_ADMIN, CAP_SYS_RESOURCE}) ::prctl(PR_CAPBSET_DROP, capability);
  });
  const Client root = daemon->connect();
  root.put("name", filled(root, 100, 'n'));
  std::vector<RawClient> deaf;
  for (int count = 0; count < 20; ++count) {
    RawClient& client = deaf.emplace_back(raw_client_of(kAlice));
    const std::uint64_t hold = client.ask<wire::Found>(wire::Get{"name"}).grants.at(0).hold;
    for (int open = 0; open < 15; ++open) client.start(wire::Open{hold});
    client.send_bytes("\xff\xff\xff\xff");
    ASSERT_TRUE(eventually([&] { return occurrences(daemon->log(), "malformed") > count; }));
  }
  EXPECT_TRUE(works(kBob));
  const Client alice = connect_as(kAlice);
  EXPECT_ERROR(out_of_memory, "have left 100 descriptors unread", alice.get("name"));
  deaf.clear();
  EXPECT_TRUE(is_filled(alice.get("name").tensor(), 'n'));
}

TEST_F(UserLimits, AConnectionThatLeftDescriptorsUnreadIsKeptOnlyUntilTheyAreGone) {
  start();
  RawClient bystander = raw_client_of(kBob);
  bystander.ask<wire::Published>(wire::Put{"name", {{bystander.allocate(1).hold}}});
  const auto descriptors = [&] { return open_descriptors(bystander.ask<wire::Status>(wire::GetStatus{}).pid); };
  const std::size_t before = descriptors();
  {
    RawClient client = raw_client_of(kAlice);
    client.start(wire::Get{"name"});
    client.await_reply();
    client.lifeline.reset();
    EXPECT_TRUE(eventually([&] { return descriptors() == before + 1; }));
  }
  EXPECT_TRUE(eventually([&] { return descriptors() == before; }));
}

TEST_F(UserLimits, ASlowReaderGetsAllItsDescriptors) {
  start("[limits]\nunread_descriptors = 100");
  RawClient client = raw_client_of(kAlice);
  const wire::Grant grant = client.allocate(1);
  std::string requests;
  for (std::uint64_t id = 100; id < 400; ++id)
    wire::append_frame(wire::Request{.id = id, .call = wire::Open{grant.hold}}, requests);
  client.send_bytes(requests);
  client.await_reply();
  EXPECT_TRUE(works(kAlice));
  for (std::uint64_t id = 100; id < 400; ++id) {
    client.attached.clear();
    client.expect<wire::Opened>(id);
    ASSERT_TRUE(client.attached.contains(grant.segment)) << id;
  }
}

TEST_F(UserLimits, QueuedRepliesCutOffTheConnectionThatIsFurthestBehind) {
  start("[limits]\nqueued_bytes = '64MiB'");
  RawClient reading = raw_client_of(kAlice);
  RawClient deaf = raw_client_of(kAlice);
  const wire::Value value{{reading.allocate(1).hold}, {.annotations = std::string(wire::kMaxAnnotationBytes, 'a')}};
  for (int count = 0; count < 140; ++count) deaf.start(wire::Get{.name = "large", .timeout = kNever});
  deaf.pool();
  reading.ask<wire::Published>(wire::Put{"large", value});
  EXPECT_TRUE(reading.ask<wire::Found>(wire::Get{"large"}).content == value.content);
  EXPECT_TRUE(contains(daemon->log(), "raise limits.queued_bytes"));
  EXPECT_ERROR(closed, "hung up", [&] {
    for (int count = 0; count < 140; ++count) deaf.receive();
  }());
  deaf.resume();
  EXPECT_EQ(deaf.pool().buffers, 1);
}

TEST_F(UserLimits, UnfinishedRequestsCountTooAndAreRefusedInWords) {
  start("[limits]\nqueued_bytes = '64MiB'");
  const std::string most_of_a_frame = std::string("\0\0\x40\0", 4) + std::string(wire::kMaxRequestBytes - 100, 'x');
  std::vector<RawConnection> stalled;
  const auto refused = [&] { return daemon->log().find("limits.queued_bytes") != std::string::npos; };
  while (!refused()) {
    ASSERT_LT(stalled.size(), 20U);
    try {
      stalled.emplace_back(raw_connection_of(kAlice)).send_bytes(most_of_a_frame);
    } catch (const Error&) {
      EXPECT_ERROR(out_of_memory, "unfinished requests", stalled.back().expect<wire::Done>(0));
    }
  }
  EXPECT_TRUE(works(kBob));
}

TEST_F(UserLimits, AForkBeyondTheLimitIsRefusedAndItsParentGoesOn) {
  start("[limits]\nconnections = 4");
  Process parent([&](const Line&) {
    ASSERT_TRUE(become(kAlice));
    const Client client = daemon->connect();
    const Tensor tensor = filled(client, 100, 'p');
    std::vector<Process> children;
    for (int count = 0; count < 4; ++count) children.emplace_back([](const Line& line) { line.receive(); });
    EXPECT_EQ(client.status().clients, 4U);
    Process refused([&](const Line&) { EXPECT_ERROR(out_of_memory, "limits.connections", client.status()); });
    EXPECT_EQ(refused.wait(), 0);
    client.put("name", tensor);
    EXPECT_EQ(client.status().clients, 4U);
  });
  EXPECT_EQ(parent.wait(), 0);
}

TEST(Descriptors, NoClientLivesOnSocketsThatOnlyTheDaemonHas) {
  const Daemon daemon;
  RawClient parent(daemon);
  const Fd ledger = sealed_memfd("ledger", shared::kLedgerBytes);
  const auto fork = [&](const Fd& lifeline, const Fd& connection) {
    parent.send({.descriptors = 3, .call = wire::Fork{random_token(), 1}},
                {lifeline.get(), ledger.get(), connection.get()});
  };
  {
    const auto [lifeline, connection] = wire::socket_pair();
    fork(lifeline, connection);
    const auto [first, second] = wire::socket_pair();
    const auto [third, fourth] = wire::socket_pair();
    fork(first, third);
    fork(second, fourth);
    fork(wire::connect_to(daemon.socket()), wire::socket_pair().first);
  }
  EXPECT_TRUE(eventually([&] { return parent.ask<wire::Status>(wire::GetStatus{}).clients == 0; }));
}

// A TCP socket whose last close waits until `listener` is closed, because its data is never read.
Fd lingering_socket(const Fd& listener) {
  sockaddr_in address{};
  socklen_t size = sizeof address;
  ::getsockname(listener.get(), reinterpret_cast<sockaddr*>(&address), &size);
  Fd socket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (::connect(socket.get(), reinterpret_cast<sockaddr*>(&address), size) != 0) fail_errno("cannot connect");
  const std::string bytes(kMiB, 'x');
  while (::send(socket.get(), bytes.data(), bytes.size(), MSG_DONTWAIT) > 0) {
  }
  const linger for_long{.l_onoff = 1, .l_linger = 600};
  ::setsockopt(socket.get(), SOL_SOCKET, SO_LINGER, &for_long, sizeof for_long);
  return socket;
}

TEST(Descriptors, OneThatIsSlowToCloseStopsNobody) {
  const Daemon daemon;
  const Fd listener(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const sockaddr_in loopback{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  ASSERT_EQ(::bind(listener.get(), reinterpret_cast<const sockaddr*>(&loopback), sizeof loopback), 0);
  ASSERT_EQ(::listen(listener.get(), 16), 0);
  RawClient bystander(daemon);
  const pid_t pid = bystander.ask<wire::Status>(wire::GetStatus{}).pid;
  std::vector<RawClient> clients;
  for (int count = 0; count < 4; ++count) clients.emplace_back(daemon);
  RawConnection newcomer(daemon.socket());

  // While the daemon is stopped this process closes its own copies, so that the daemon's are the last.
  ::kill(pid, SIGSTOP);
  ASSERT_TRUE(eventually([&] { return contains(read_file(cat("/proc/", pid, "/status")), "(stopped)"); }));
  clients[0].send({.id = 9, .descriptors = 1, .call = wire::GetStatus{}}, {lingering_socket(listener).get()});
  clients[1].send({.id = 9, .call = wire::GetStatus{}}, {lingering_socket(listener).get()});
  wire::send_all(clients[2].lifeline.get(), "!", std::array{lingering_socket(listener).get()});
  clients[3].send_bytes(std::string(8192, '\xff'));
  clients[3].send_bytes("never read", {lingering_socket(listener).get()});
  {
    const auto [ours, lifeline] = wire::socket_pair();
    wire::send_all(ours.get(), "!", std::array{lingering_socket(listener).get()});
    newcomer.send({.id = 1, .descriptors = 1, .call = wire::Hello{.version = 1, .secret = "short"}}, {lifeline.get()});
  }
  ::kill(pid, SIGCONT);

  clients[0].expect<wire::Status>(9);
  EXPECT_ERROR(invalid_argument, "no frame announced", clients[1].expect<wire::Done>(0));
  EXPECT_ERROR(invalid_argument, "malformed", clients[3].expect<wire::Done>(0));
  EXPECT_ERROR(invalid_argument, "secret", newcomer.expect<wire::Done>(0));
  EXPECT_TRUE(eventually([&] { return bystander.ask<wire::Status>(wire::GetStatus{}).clients == 4; }));
  EXPECT_EQ(RawClient(daemon).pool().name, "default");
}

}  // namespace
}  // namespace tensord::test
