// Ends that are killed at random, and links that are overwritten.

#include <sys/mman.h>

#include <numeric>
#include <random>
#include <sstream>

#include "channel/fixture.hpp"
#include "shared/link.hpp"

namespace tensord::test {
namespace {

constexpr int kPerSender = 1 << 20;

// What processes tell the test without a system call, so that they can die at any instruction.
struct Board {
  std::array<std::atomic<int>, 512> sent;
  std::atomic<int> faults;
  std::atomic<bool> stop;
};

TEST_F(Channel, RandomKillsLoseDoubleCorruptAndLeakNothing) {
  constexpr int kKills = kSanitized ? 40 : 200;
  std::mt19937 random(20261225);
  void* page = ::mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  Board& board = *new (page) Board{};
  // Each checks what it has kept again when it lets go of it.
  const auto consume = [&](const Receiver& rx, std::size_t keeps, const std::function<void(const Message&)>& use) {
    std::vector<std::pair<Message, int>> kept(keeps);
    for (std::size_t count = 0; true;) {
      const bool stopping = board.stop;
      const Message message = rx.try_recv(kBrief);
      if (!message && stopping) return;
      if (!message) continue;
      auto& [earlier, number] = kept[count++ % keeps];
      if (number_of(message) < 0 || (earlier && number_of(earlier) != number)) ++board.faults;
      std::tie(earlier, number) = std::pair(message, number_of(message));
      use(message);
    }
  };

  Process steady([&](const Line& parent) {
    const Receiver rx = client.receiver("c");
    parent.send();
    std::map<int, int> next;
    consume(rx, 3, [&](const Message& message) {
      if (number_of(message) % kPerSender != next[number_of(message) / kPerSender]++) ++board.faults;
    });
    // A sender may have died between sending and saying so.
    for (int sender = 0; sender < static_cast<int>(board.sent.size()); ++sender) {
      EXPECT_TRUE(next[sender] == board.sent[sender] || next[sender] == board.sent[sender] + 1) << sender;
    }
  });
  steady.receive();

  int senders = 0;
  const auto start = [&](std::size_t role) {
    const int sender = role < 2 ? senders++ : 0;
    const Policy policy = random() % 2 == 0 ? Policy::block : Policy::latest;
    const std::size_t keeps = random() % 4 == 0 ? 300 : 1 + random() % 3;
    return std::make_unique<Process>([&](const Line&) {
      if (role < 2) {
        const Sender tx = client.sender("c");
        for (int count = 0; count < kPerSender; board.sent[sender] = ++count) {
          tx.send(numbered(client, sender * kPerSender + count, 2 + count % 300));
        }
      } else if (role == 2) {
        const Sender tx = client.sender("d");
        consume(client.receiver("c", {.policy = policy}), keeps,
                [&](const Message& message) { tx.send(message.value()); });
      } else {
        consume(client.receiver(role == 3 ? "c" : "d", {.policy = policy}), keeps, [](const Message&) {});
      }
    });
  };
  const auto total = [&] { return std::accumulate(board.sent.begin(), board.sent.end(), 0); };

  std::vector<std::unique_ptr<Process>> victims;
  for (std::size_t role = 0; role < 5; ++role) victims.push_back(start(role));
  for (int kill = 0; kill < kKills; ++kill) {
    const int goal = total() + static_cast<int>(random() % 100);
    ASSERT_TRUE(eventually([&] { return total() >= goal; })) << "the channel is stuck after kill " << kill;
    const std::size_t role = random() % victims.size();
    victims[role]->signal(SIGKILL);
    ASSERT_EQ(victims[role]->wait(), 128 + SIGKILL);
    victims[role] = start(role);
  }
  victims.clear();
  ASSERT_TRUE(has_ends(0, 1));
  board.stop = true;
  EXPECT_EQ(steady.wait(), 0);
  EXPECT_EQ(board.faults, 0);
  EXPECT_TRUE(comes_to_use(client, 0));
  EXPECT_EQ(client.pools()[0].buffers, 0);
  ::munmap(page, sizeof(Board));
}

// The one link that this process has mapped.
std::span<std::atomic<std::uint64_t>> own_link() {
  std::istringstream maps(read_file("/proc/self/maps"));
  for (std::string line; std::getline(maps, line);) {
    if (line.find("tensord-link") == std::string::npos) continue;
    const std::uint64_t begin = std::stoull(line, nullptr, 16);
    const std::uint64_t end = std::stoull(line.substr(line.find('-') + 1), nullptr, 16);
    return {reinterpret_cast<std::atomic<std::uint64_t>*>(begin), (end - begin) / 8};
  }
  return {};
}

TEST_F(Channel, AKeptMessageFreesItsClosedLinkWhateverItsLoanHasBecome) {
  Receiver rx = other.receiver("c", {.depth = 2});
  client.sender("c").send(numbered(client, 7));
  ASSERT_TRUE(has_ends(0, 1));
  Message kept = rx.recv(kPatient);
  const shared::Link link(reinterpret_cast<std::byte*>(own_link().data()), {.depth = 2});
  // Another position, and no longer pinned: nothing tells the receiver that the daemon waits for it.
  link.lane(shared::Side::sender).loans[0].lend(99, 1);
  kept.close();
  // Without a request, which might make the daemon look.
  EXPECT_TRUE(eventually([&] { return !contains(read_file(cat("/proc/", daemon.pid(), "/maps")), "tensord-link"); }));
}

// Small numbers pass more checks than random ones do.
void scribble(std::mt19937_64& random) {
  const auto words = own_link();
  ASSERT_FALSE(words.empty());
  const std::size_t reach = random() % 8 == 0 ? words.size() : 1024;
  for (std::size_t count = 1 + random() % 300; count > 0; --count) {
    std::atomic<std::uint64_t>& word = words[random() % reach];
    const std::array<std::uint64_t, 4> choices{random(), random() % 40, word ^ std::uint64_t{1} << random() % 64,
                                               (random() % 9) << 8 | random() % 16};
    word = choices[random() % choices.size()];
  }
}

TEST_F(Channel, GarbageFromASenderOrAReceiverHarmsItsOwnLinkOnly) {
  for (int seed = 0; seed < (kSanitized ? 10 : 40); ++seed) {
    const bool as_sender = seed % 2 == 0;
    Process vandal([&](const Line& parent) {
      std::mt19937_64 random(seed);
      parent.receive();
      const Sender tx = as_sender ? client.sender("in") : Sender();
      const Receiver rx = as_sender ? Receiver() : client.receiver("out", {.policy = Policy::latest, .depth = 4});
      for (int count = 0; as_sender && count < 4; ++count) tx.send(numbered(client, 0, 64));
      parent.send();
      while (true) {
        parent.receive();
        scribble(random);
        parent.send();
      }
    });
    const Receiver mixed = other.receiver("in", {.policy = seed % 4 == 0 ? Policy::block : Policy::latest, .depth = 8});
    const Receiver honest = other.receiver("out");
    const Sender in = client.sender("in");
    const Sender out = client.sender("out");
    vandal.send();
    vandal.receive();
    for (int number = 1000; number < 1012; ++number) {
      vandal.send();
      ASSERT_EQ(vandal.receive(), "");
      in.send(numbered(client, number), {.meta = {{"honest", "yes"}}});
      Message message;
      while (!message.meta().contains("honest")) message = mixed.recv(kPatient);
      EXPECT_EQ(number_of(message), number);
      out.send(numbered(client, number));
      message = honest.recv(kPatient);
      churn();
      EXPECT_EQ(number_of(message), number);
      std::ignore = client.channels();
      if (number % 4 == 0) client.trim();
    }
  }
  EXPECT_TRUE(comes_to_use(client, 0));
}

}  // namespace
}  // namespace tensord::test
