// Receivers that share the work of a channel.

#include <sys/mman.h>

#include <numeric>
#include <random>
#include <thread>

#include "channel/fixture.hpp"

namespace tensord::test {
namespace {

Receiver member_of(const Client& client, const char* group = "g", const ReceiverOptions& options = {}) {
  return client.receiver("c", options, Group{group});
}

Ints receive(const Receiver& rx, std::size_t count) {
  Ints numbers;
  while (numbers.size() < count) numbers.push_back(number_of(rx.recv(kPatient)));
  return numbers;
}

TEST_F(Channel, EachMessageGoesToOneMemberOfEachGroupAndToAllOutside) {
  const std::array members{member_of(other), member_of(other), member_of(other)};
  const Receiver alone = member_of(other, "h");
  const Receiver outside = other.receiver("c");
  const Sender tx = client.sender("c", {.min_receivers = 5});
  for (int number = 0; number < 6; ++number) EXPECT_EQ(tx.send(numbered(client, number)), 3);
  EXPECT_EQ(drain(members[0]), (Ints{0, 3}));
  EXPECT_EQ(drain(members[1]), (Ints{1, 4}));
  EXPECT_EQ(drain(members[2]), (Ints{2, 5}));
  EXPECT_EQ(drain(alone), (Ints{0, 1, 2, 3, 4, 5}));
  EXPECT_EQ(drain(outside), (Ints{0, 1, 2, 3, 4, 5}));
  const std::vector<ChannelDetails> channels = client.channel_details();
  std::vector<std::string> groups;
  for (const EndDetails& end : channels.at(0).receivers) groups.push_back(end.group);
  EXPECT_EQ(groups, (std::vector<std::string>{"g", "g", "g", "h", ""}));
  // Without a further call of the sender's.
  EXPECT_TRUE(comes_to_use(client, 0));
}

TEST_F(Channel, AMemberCannotDropMessages) {
  EXPECT_ERROR(invalid_argument, "use the policy block", member_of(client, "g", {.policy = Policy::latest}));
  EXPECT_ERROR(invalid_argument, "", member_of(client, "\xff"));
}

TEST_F(Channel, AStuckMemberAttractsNoMoreWorkFromAnySenderEvenAfterARestart) {
  const Receiver stuck = member_of(other);
  const Receiver working = member_of(other);
  const PendingAnswer first = client.sender("c").begin_request(numbered(client, 0));
  const Message in_hand = stuck.recv(kPatient);
  daemon.restart();
  for (int number = 1; number < 10; ++number) {
    const PendingAnswer pending = client.sender("c").begin_request(numbered(client, number));
    const Message request = working.recv(kPatient);
    request.reply(request.value());
    EXPECT_EQ(number_of(pending.wait(kPatient)), number);
  }
  EXPECT_EQ(drain(stuck), Ints());
}

TEST_F(Channel, APlainMessageIsWorkUntilItsMemberComesBackForMore) {
  const Receiver busy = member_of(other);
  const Receiver idle = member_of(other);
  const Sender tx = client.sender("c");
  tx.send(numbered(client, 0));
  busy.recv(kPatient);
  std::vector<Message> kept;
  for (int number = 1; number < 5; ++number) {
    tx.send(numbered(client, number));
    kept.push_back(idle.recv(kPatient));
    EXPECT_FALSE(idle.try_recv());
  }
}

TEST_F(Channel, WhatWasQueuedForAMemberGoesToAnotherInOrderWhileTheSenderSleeps) {
  Receiver leaving = member_of(other, "g", {.depth = 16});
  const Sender tx = client.sender("c");
  for (int number = 0; number < 10; ++number) tx.send(numbered(client, number));
  tx.send(parcel(client, 10));
  const Receiver staying = member_of(other, "g", {.depth = 2});
  EXPECT_EQ(receive(leaving, 2), (Ints{0, 1}));
  leaving.close();
  churn();
  client.trim();
  EXPECT_EQ(receive(staying, 8), (Ints{2, 3, 4, 5, 6, 7, 8, 9}));
  EXPECT_EQ(number_of(staying.recv(kPatient).value().bundle()["z"]), 10);
  EXPECT_EQ(staying.dropped(), 0);
  EXPECT_TRUE(comes_to_use(client, 0));
}

TEST_F(Channel, WhatCannotGoToAnotherMemberCountsAsDropped) {
  Receiver first = member_of(other);
  Sender tx = client.sender("c");
  for (int number = 0; number < 5; ++number) tx.send(numbered(client, number));
  Receiver second = member_of(other, "g", {.depth = 2});
  first.close();
  // It passes on two, and has no room for the rest.
  tx.close();
  EXPECT_EQ(second.dropped(), 3);
  EXPECT_EQ(receive(second, 1), Ints{0});

  const Receiver third = member_of(other);
  second.close();
  EXPECT_EQ(third.dropped(), 1);
  EXPECT_EQ(client.channels().at(0).receivers.at(0).dropped, 1);
  EXPECT_TRUE(comes_to_use(client, 0));
}

TEST_F(Channel, ATensorThatWaitsForAnotherMemberCannotBeReclaimed) {
  Receiver member = member_of(other);
  const Sender tx = client.sender("c", {.min_receivers = 1});
  Tensor tensor = numbered(client, 7);
  tx.send(tensor);
  member.close();
  EXPECT_ERROR(timeout, "yet to take", tensor.reclaim(kBrief));
  member = member_of(other);
  EXPECT_EQ(receive(member, 1), Ints{7});
  tensor.reclaim(kPatient);
}

TEST_F(Channel, WithTheLastMemberRequestsFailUnlessTheSenderWaitsForReceivers) {
  Receiver member = member_of(other);
  const PendingAnswer hasty = client.sender("c").begin_request(numbered(client, 1));
  const Sender patient = client.sender("c", {.min_receivers = 1});
  const PendingAnswer waiting = patient.begin_request(numbered(client, 2));
  PendingAnswer abandoned = patient.begin_request(numbered(client, 3));
  member.close();
  EXPECT_ERROR(unavailable, "ended", hasty.wait(kPatient));
  EXPECT_ERROR(timeout, "no answer", waiting.wait(kBrief));
  abandoned.close();
  member = member_of(other);
  const Message request = member.recv(kPatient);
  request.reply(request.value());
  EXPECT_EQ(number_of(waiting.wait(kPatient)), 2);
  EXPECT_EQ(drain(member), Ints());
}

TEST_F(Channel, ARequestThatKillsMembersIsRetriedOnlyAsOftenAsAsked) {
  for (const std::uint32_t retries : {0U, 2U}) {
    std::vector<std::unique_ptr<Process>> members;
    for (std::uint32_t index = 0; index < retries + 2; ++index) {
      members.push_back(std::make_unique<Process>([&](const Line&) {
        for (const Receiver rx = member_of(other); true;) {
          const Message request = rx.recv();
          if (number_of(request) == 13) ::raise(SIGKILL);
          request.reply(request.value());
        }
      }));
    }
    ASSERT_TRUE(has_ends(0, retries + 2));
    const Sender tx = client.sender("c", {}, Retries{retries});
    EXPECT_ERROR(unavailable, "ended", tx.request(numbered(client, 13), {.timeout = kPatient}));
    EXPECT_TRUE(has_ends(1, 1));
    EXPECT_EQ(number_of(tx.request(numbered(client, 1), {.timeout = kPatient})), 1);
  }
}

TEST_F(Channel, ARequestIsNotRetriedOnceItsAnswerHasBegunOrItHasFailed) {
  Receiver first = member_of(other);
  const Sender tx = client.sender("c", {}, Retries{5});
  const AnswerStream begun = tx.stream(numbered(client, 1));
  const AnswerStream untouched = tx.stream(numbered(client, 2));
  const PendingAnswer refused = tx.begin_request(numbered(client, 3));
  std::vector<Message> taken = first.recv_batch(3, kPatient);
  taken[0].reply(numbered(other, 10), {}, More());
  taken[2].fail("no");
  const Receiver second = member_of(other);
  first.close();
  EXPECT_EQ(number_of(begun.next(kPatient)), 10);
  EXPECT_ERROR(unavailable, "no more of its answer", begun.next(kPatient));
  EXPECT_ERROR(failed, "no", refused.wait(kPatient));
  const Message again = second.recv(kPatient);
  EXPECT_EQ(number_of(again), 2);
  EXPECT_TRUE(again.reply(numbered(other, 20), {}, More()));
  EXPECT_EQ(number_of(untouched.next(kPatient)), 20);
  EXPECT_EQ(drain(second), Ints());
}

TEST_F(Channel, ARequestThatMembersDropIsRetriedOnlyAsOftenAsAsked) {
  const Receiver member = member_of(other);
  const Sender tx = client.sender("c", {}, Retries{2});
  const PendingAnswer pending = tx.begin_request(numbered(client, 7));
  for (int retry = 0; retry < 2; ++retry) {
    EXPECT_EQ(number_of(member.recv(kPatient)), 7);
    EXPECT_FALSE(pending.try_wait());
  }
  EXPECT_EQ(number_of(member.recv(kPatient)), 7);
  EXPECT_ERROR(unavailable, "dropped", pending.wait(kPatient));
  EXPECT_EQ(drain(member), Ints());
  EXPECT_TRUE(comes_to_use(client, 0));
}

TEST_F(Channel, ABatchHasWhatHasComeUpToItsSize) {
  const Receiver rx = other.receiver("c", {.depth = 2, .until_closed = true});
  EXPECT_ERROR(timeout, "no message", rx.recv_batch(4, kPatient, Seconds(0)));
  EXPECT_ERROR(invalid_argument, "max_size", rx.recv_batch(0, kPatient));
  std::jthread sender([&] {
    const Sender tx = client.sender("c");
    for (int number = 0; number < 7; ++number) tx.send(numbered(client, number));
  });
  const std::vector<Message> full = rx.recv_batch(5, kPatient, kPatient);
  ASSERT_EQ(full.size(), 5);
  EXPECT_EQ(number_of(full.back()), 4);
  // The channel closes while it waits for more.
  EXPECT_EQ(rx.recv_batch(5, kPatient, kPatient).size(), 2);
  EXPECT_ERROR(closed, "have gone", rx.recv_batch(5, kPatient));
}

// What processes tell the test without a system call, so that they can die at any instruction.
struct Tallies {
  static constexpr int kMost = 1 << 20;
  std::array<std::atomic<std::uint8_t>, kMost> taken;
  std::atomic<int> next, answered, unavailable, faults;
  std::atomic<bool> stop;
};

// Of each three numbers, one is sent plainly, one as a request, and one as a stream.
void serve(const Client& client, Tallies& tallies) {
  for (const Receiver rx = member_of(client); true;) {
    for (const Message& message : rx.recv_batch(4, Seconds(0))) {
      const int number = number_of(message);
      if (number < 0 || number >= Tallies::kMost) ::_exit(1);
      ++tallies.taken.at(number);
      for (int part = 0; number % 3 == 2 && part < 3; ++part)
        message.reply(numbered(client, number + part), {}, More());
      if (message.is_request()) message.reply(numbered(client, number + 3));
    }
  }
}

void call(const Client& client, const Sender& tx, Tallies& tallies) {
  const int number = tallies.next++;
  const Tensor tensor = numbered(client, number, 2 + number % 300);
  Ints replies;
  try {
    if (number % 3 == 0) return static_cast<void>(tx.send(tensor, {.timeout = kPatient}));
    if (number % 3 == 1) replies.push_back(number_of(tx.request(tensor, {.timeout = kPatient})) - number);
    if (number % 3 == 2) {
      const AnswerStream stream = tx.stream(tensor, {.timeout = kPatient});
      while (const Message part = stream.next(kPatient)) replies.push_back(number_of(part) - number);
    }
    ++(replies == (number % 3 == 1 ? Ints{3} : Ints{0, 1, 2, 3}) ? tallies.answered : tallies.faults);
  } catch (const Error& error) {
    Ints first(replies.size());
    std::iota(first.begin(), first.end(), 0);
    ++(error.code() == Code::unavailable && replies == first ? tallies.unavailable : tallies.faults);
  }
}

TEST_F(Channel, UnderRandomKillsEachRequestIsAnsweredOnceOrFailsAndNoMessageComesTwice) {
  constexpr int kKills = kSanitized ? 30 : 150;
  std::mt19937 random(20261231);
  void* page = ::mmap(nullptr, sizeof(Tallies), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  Tallies& tallies = *new (page) Tallies{};
  const auto start = [&](std::size_t role) {
    return std::make_unique<Process>([&, role](const Line&) {
      if (role < 3) serve(other, tallies);
      const Sender tx = client.sender("c", {.min_receivers = 1}, Retries{1});
      while (!tallies.stop && tallies.next < Tallies::kMost - 10) call(client, tx, tallies);
    });
  };
  // Three members and a caller are killed, and the last caller never is.
  std::vector<std::unique_ptr<Process>> processes;
  for (std::size_t role = 0; role < 5; ++role) processes.push_back(start(role));
  for (int kill = 0; kill < kKills; ++kill) {
    const int goal = tallies.answered + static_cast<int>(random() % 50);
    ASSERT_TRUE(eventually([&] { return tallies.answered >= goal; })) << "the group is stuck after kill " << kill;
    const std::size_t role = random() % 4;
    processes[role]->signal(SIGKILL);
    ASSERT_EQ(processes[role]->wait(), 128 + SIGKILL);
    processes[role] = start(role);
    if (kill % 25 == 0) daemon.restart();
  }
  tallies.stop = true;
  for (const std::size_t caller : {3, 4}) EXPECT_EQ(processes[caller]->wait(), 0);
  processes.clear();

  EXPECT_EQ(tallies.faults, 0);
  // A member's death fails at most the one call that each caller has under way.
  EXPECT_LE(tallies.unavailable, 2 * kKills);
  for (int number = 0; number < tallies.next; ++number)
    ASSERT_LE(tallies.taken.at(number), number % 3 == 0 ? 1 : 2) << number;
  EXPECT_TRUE(comes_to_use(client, 0));
  EXPECT_EQ(client.pools()[0].buffers, 0);
  ::munmap(page, sizeof(Tallies));
}

}  // namespace
}  // namespace tensord::test
