// What clients and the daemon keep follows the ends that are alive.

#include <sys/resource.h>

#include <numeric>

#include "channel/fixture.hpp"

namespace tensord::test {
namespace {

constexpr int kVisits = kSanitized ? 150 : 400;
// How many senders that have left keep their messages queued for a `latest` receiver.
constexpr std::size_t kLastSenders = 8;

void limit_descriptors(rlim_t most) {
  const rlimit limit{most, most};
  if (::setrlimit(RLIMIT_NOFILE, &limit) != 0) ::_exit(1);
}

std::size_t links_mapped_by(pid_t pid) {
  const std::string maps = read_file(cat("/proc/", pid, "/maps"));
  std::size_t links = 0;
  for (std::size_t at = 0; (at = maps.find("tensord-link", at + 1)) != std::string::npos;) ++links;
  return links;
}

Ints numbers_from(int first, int end) {
  Ints numbers(end - first);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

class Departures : public testing::Test {
 protected:
  explicit Departures(std::string_view capacity = "64MiB", rlim_t descriptors = 160)
      : daemon(pool_config(capacity), [=] { limit_descriptors(descriptors); }) {}

  // Senders that each send so many messages and leave, every tenth by being killed. They number them on from `first`.
  void visit(int senders, int each = 1, int first = 0, std::int64_t elements = 4) {
    for (int sender = 0; sender < senders; ++sender) {
      const auto send = [&](const Sender& tx) {
        for (int index = 0; index < each; ++index) tx.send(numbered(client, first + sender * each + index, elements));
      };
      if (++visits_ % 10 != 0) {
        send(client.sender("c"));
      } else {
        Process killed([&](const Line&) {
          const Sender tx = client.sender("c");
          send(tx);
          ::raise(SIGKILL);
        });
        ASSERT_EQ(killed.wait(), 128 + SIGKILL);
      }
      ASSERT_TRUE(eventually([&] { return client.channels().at(0).senders.empty(); }));
    }
  }

  // Runs the body in a process with few descriptors, and returns once that has sent a line.
  Process start(const std::function<void(const Client&, const Line&)>& body) const {
    Process process([&](const Line& parent) {
      const Client own = daemon.connect();
      limit_descriptors(open_descriptors(::getpid()) + 64);
      body(own, parent);
    });
    process.receive();
    return process;
  }

  [[nodiscard]] testing::AssertionResult daemon_comes_to_keep(std::size_t links) const {
    if (eventually([&] { return links_mapped_by(daemon.pid()) == links; })) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "it has " << links_mapped_by(daemon.pid()) << " links, not " << links;
  }

  Daemon daemon;
  Client client = daemon.connect();

 private:
  int visits_ = 0;
};

enum class Waiting { polls, watches_descriptor, sleeps };

class DeparturesFrom : public Departures, public testing::WithParamInterface<std::tuple<Waiting, bool>> {};

TEST_P(DeparturesFrom, AReceiverThatTakesEachMessageCostNothing) {
  const auto [waiting, keeps] = GetParam();
  Process receiver = start([&, waiting = waiting, keeps = keeps](const Client& own, const Line& parent) {
    const Receiver rx = own.receiver("c");
    const int descriptor = waiting == Waiting::watches_descriptor ? rx.fd() : -1;
    const auto next = [&] {
      Message message = waiting == Waiting::sleeps ? rx.recv(kPatient) : Message();
      while (!message && (descriptor < 0 || readable(descriptor, 60'000))) message = rx.try_recv();
      return message;
    };
    const std::size_t before = open_descriptors(::getpid());
    std::vector<Message> kept(keeps ? kVisits : 1);
    parent.send();
    for (int number = 0; number < kVisits; ++number) {
      ASSERT_EQ(number_of(kept[number % kept.size()] = next()), number);
      parent.send();
    }
    parent.receive();
    EXPECT_FALSE(rx.try_recv());
    EXPECT_EQ(links_mapped_by(::getpid()), 0);
    EXPECT_EQ(open_descriptors(::getpid()), before + 1) << "the pool's control table";
    EXPECT_TRUE(daemon_comes_to_keep(0));
    for (int count = 0; count < 64; ++count) numbered(client, 1'000'000);
    for (int number = 0; keeps && number < kVisits; ++number) ASSERT_EQ(number_of(kept[number]), number);
  });
  for (int number = 0; number < kVisits; ++number) {
    visit(1, 1, number);
    ASSERT_EQ(receiver.receive(), "") << "at sender " << number;
  }
  receiver.send();
  EXPECT_EQ(receiver.wait(), 0);
  EXPECT_TRUE(comes_to_use(client, 0));
}

INSTANTIATE_TEST_SUITE_P(, DeparturesFrom,
                         testing::Combine(testing::Values(Waiting::polls, Waiting::watches_descriptor, Waiting::sleeps),
                                          testing::Bool()));

TEST_F(Departures, AStoppedLatestReceiverKeepsTheLastFewAndCountsTheRest) {
  Process receiver = start([&](const Client& own, const Line& parent) {
    const Receiver rx = own.receiver("c", {.policy = Policy::latest});
    parent.send();
    parent.receive();
    Ints newest;
    for (int sender = kVisits - kLastSenders; sender < kVisits; ++sender) newest.push_back(2 * sender + 1);
    EXPECT_EQ(drain(rx), newest);
    EXPECT_EQ(rx.dropped(), 2 * kVisits - kLastSenders);
    EXPECT_EQ(own.channels().at(0).receivers.at(0).dropped, rx.dropped());
    EXPECT_TRUE(daemon_comes_to_keep(0));
  });
  receiver.stop();
  numbered(client, 0);
  const std::size_t before = open_descriptors(daemon.pid());
  visit(kVisits / 2, 2);
  daemon.restart();
  visit(kVisits / 2, 2, kVisits);
  EXPECT_TRUE(daemon_comes_to_keep(kLastSenders));
  EXPECT_TRUE(eventually([&] { return open_descriptors(daemon.pid()) <= before + kLastSenders; }));
  EXPECT_EQ(client.pools()[0].buffers, kLastSenders);
  receiver.signal(SIGCONT);
  receiver.send();
  EXPECT_EQ(receiver.wait(), 0);
}

TEST_F(Departures, ALatestReceiverAlwaysKeepsItsDepthOfTheNewest) {
  const Receiver rx = daemon.connect().receiver("c", {.policy = Policy::latest, .depth = 20});
  visit(50);
  EXPECT_EQ(drain(rx), numbers_from(30, 50));
  EXPECT_EQ(rx.dropped(), 30);
}

TEST_F(Departures, TheSenderThatLeavesLastIsTheNewestHoweverEarlyItCame) {
  const Receiver rx = daemon.connect().receiver("c", {.policy = Policy::latest});
  Sender first = client.sender("c");
  for (int number = 0; number < 20; ++number) client.sender("c").send(numbered(client, number));
  first.send(numbered(client, 20));
  first.close();
  ASSERT_TRUE(eventually([&] { return client.channels().at(0).senders.empty(); }));
  EXPECT_EQ(drain(rx), (Ints{20, 13, 14, 15, 16, 17, 18, 19}));
}

TEST_F(Departures, ALatestReceiverThatIsSlowOrOnlyCountsKeepsFewLinksAndMissesNoDrop) {
  const Receiver rx = daemon.connect().receiver("c", {.policy = Policy::latest});
  std::vector<Message> kept;
  for (int round = 0; round < 30; ++round) {
    visit(5, 2, round * 10);
    if (round < 15) kept.push_back(rx.recv(kPatient));
    std::ignore = rx.dropped();
    ASSERT_LE(links_mapped_by(::getpid()), kLastSenders + 1);
  }
  EXPECT_EQ(drain(rx).back(), 299);
  EXPECT_EQ(rx.dropped(), 300 - kept.size() - kLastSenders);
  for (const Message& message : kept) EXPECT_EQ(number_of(message) % 2, 1);
}

class DeparturesFromASmallPool : public Departures {
 protected:
  DeparturesFromASmallPool() : Departures("8MiB") {}
};

TEST_F(DeparturesFromASmallPool, GiveWayToAnAllocationButForTheNewest) {
  const Receiver rx = daemon.connect().receiver("c", {.policy = Policy::latest});
  visit(20, 1, 0, kFrame);
  const auto [mine, refusal] = exhaust(client, 2 * kMiB, 'x');
  EXPECT_EQ(mine.size(), 3);
  EXPECT_EQ(drain(rx), Ints{19});
  EXPECT_EQ(rx.dropped(), 19);
}

class DeparturesFromARoomyDaemon : public Departures {
 protected:
  DeparturesFromARoomyDaemon() : Departures("64MiB", kVisits + 160) {}
};

TEST_F(DeparturesFromARoomyDaemon, LoseNothingOfWhatABlockingReceiverHasYetToTake) {
  Process receiver = start([&](const Client& own, const Line& parent) {
    const Receiver rx = own.receiver("c", {.until_closed = true});
    parent.send();
    parent.receive();
    std::vector<Message> kept(kVisits);
    for (Message& message : kept) message = rx.recv(kPatient);
    EXPECT_TRUE(daemon_comes_to_keep(1));
    EXPECT_ERROR(closed, "have gone", rx.recv(kPatient));
    EXPECT_TRUE(daemon_comes_to_keep(0));
    for (int number = 0; number < kVisits; ++number) ASSERT_EQ(number_of(kept[number]), number);
  });
  visit(kVisits);
  daemon.restart();
  receiver.send();
  EXPECT_EQ(receiver.wait(), 0);
}

TEST_F(Departures, CallersThatLeaveCostNothingThoughRequestsAndAnswersAreKept) {
  Process model = start([&](const Client& own, const Line& parent) {
    const Receiver rx = own.receiver("c");
    parent.send();
    std::vector<Message> requests(kVisits);
    for (int count = 0; count < kVisits; ++count) {
      // Those of different senders come in any order.
      Message request = rx.recv(kPatient);
      const auto number = number_of(request);
      if (number % 2 == 0) request.reply(numbered(own, number + 1));
      requests.at(number) = std::move(request);
    }
    parent.receive();
    EXPECT_FALSE(rx.try_recv());
    EXPECT_EQ(links_mapped_by(::getpid()), 0);
    EXPECT_FALSE(requests[1].reply(numbered(own, 0)));
    EXPECT_TRUE(daemon_comes_to_keep(0));
    for (int number = 0; number < kVisits; ++number) ASSERT_EQ(number_of(requests[number]), number);
  });
  std::vector<Message> answers;
  for (int number = 0; number < kVisits; ++number) {
    const PendingAnswer pending = client.sender("c").begin_request(numbered(client, number));
    if (number % 2 == 0) answers.push_back(pending.wait(kPatient));
  }
  ASSERT_TRUE(eventually([&] { return client.channels().at(0).senders.empty(); }));
  EXPECT_EQ(links_mapped_by(::getpid()), 0);
  model.send();
  EXPECT_EQ(model.wait(), 0);
  for (std::size_t index = 0; index < answers.size(); ++index) ASSERT_EQ(number_of(answers[index]), 2 * index + 1);
}

TEST_F(Departures, ReceiversThatLeaveCostASenderNothing) {
  Process sender = start([&](const Client& own, const Line& parent) {
    const Sender tx = own.sender("c");
    const Sender only_looks = own.sender("c");
    const Tensor tensor = numbered(own, 7);
    const std::size_t before = open_descriptors(::getpid());
    parent.send();
    while (parent.receive() == "send") {
      tx.send(tensor);
      only_looks.clear_fd();
      parent.send();
    }
    EXPECT_EQ(tx.send(tensor), 0);
    only_looks.clear_fd();
    EXPECT_EQ(links_mapped_by(::getpid()), 0);
    EXPECT_EQ(open_descriptors(::getpid()), before);
  });
  std::vector<Message> kept;
  for (int number = 0; number < kVisits; ++number) {
    const Receiver rx = client.receiver("c");
    sender.send("send");
    ASSERT_EQ(sender.receive(), "");
    if (number % 2 == 0) kept.push_back(rx.recv(kPatient));
  }
  ASSERT_TRUE(eventually([&] { return client.channels().at(0).receivers.empty(); }));
  sender.send();
  EXPECT_EQ(sender.wait(), 0);
  EXPECT_TRUE(daemon_comes_to_keep(0));
  for (const Message& message : kept) ASSERT_EQ(number_of(message), 7);
}

TEST_F(Departures, AForwarderKeepsNoLinkForWhatItHasLentOn) {
  const Client middle = daemon.connect();
  const Receiver in = middle.receiver("c");
  const Sender out = middle.sender("d");
  const Receiver last = daemon.connect().receiver("d", {.depth = kVisits});
  for (int number = 0; number < kVisits; ++number) {
    visit(1, 1, number);
    out.send(in.recv(kPatient).value());
  }
  EXPECT_FALSE(in.try_recv());
  EXPECT_TRUE(daemon_comes_to_keep(1));
  EXPECT_EQ(drain(last), numbers_from(0, kVisits));
  EXPECT_TRUE(comes_to_use(client, 0));
}

}  // namespace
}  // namespace tensord::test
