// A message's buffers live exactly as long as something holds them.

#include <thread>

#include "channel/fixture.hpp"

namespace tensord::test {
namespace {

TEST_F(Channel, AForwardedTensorOutlivesBothItsSenders) {
  const Receiver last = other.receiver("d");
  Process middle([&](const Line& parent) {
    const Receiver rx = client.receiver("c");
    const Sender tx = client.sender("d");
    for (int count = 0; count < 2; ++count) tx.send(rx.recv().value());
    parent.send();
    parent.receive();
  });
  Process first([&](const Line& parent) {
    const Sender tx = client.sender("c", {.min_receivers = 1});
    for (const int number : {7, 8}) tx.send(numbered(client, number, kFrame));
    parent.receive();
  });
  middle.receive();
  Message taken = last.recv(kPatient);
  middle.kill();
  first.kill();
  ASSERT_TRUE(has_ends(0, 0));
  churn(kFrame);
  EXPECT_EQ(number_of(taken), 7);
  EXPECT_EQ(client.pools()[0].buffers, 2);
  taken = last.recv(kPatient);
  EXPECT_EQ(number_of(taken), 8);
  taken.close();
  EXPECT_TRUE(comes_to_use(client, 0));
}

TEST_F(Channel, ASenderDoesNotReuseWhatAForwarderHasLentOn) {
  const Client third = daemon.connect();
  const Receiver middle = other.receiver("c");
  const Receiver last = third.receiver("d");
  const Sender first = client.sender("c");
  const Sender forward = other.sender("d");
  std::vector<Message> kept;
  for (int number = 0; number < 1500; ++number) {
    ASSERT_EQ(first.send(numbered(client, number), {.timeout = Seconds(0)}), 1);
    forward.send(middle.recv(kPatient).value());
    kept.push_back(last.recv(kPatient));
  }
  churn();
  for (int number = 0; number < 1500; ++number) ASSERT_EQ(number_of(kept[number]), number);
  kept.clear();
  EXPECT_TRUE(comes_to_use(client, 0));
}

TEST_F(Channel, AReceivedTensorCanBePutSharedCountedAndInherited) {
  const Receiver rx = other.receiver("c");
  const Sender tx = client.sender("c");
  const auto pass = [&](int number) { return tx.send(numbered(client, number)), rx.recv(kPatient).tensor(); };
  other.put("kept", pass(1));
  const std::string ticket = pass(2).share();
  Tensor inherited = pass(3);
  EXPECT_EQ(pass(4).ref_count(), 1);
  EXPECT_EQ(client.pools()[0].buffers, 3);
  Process child([&](const Line& parent) {
    EXPECT_ERROR(closed, "fork", rx.try_recv());
    EXPECT_ERROR(closed, "fork", tx.send(numbered(client, 0)));
    parent.receive();
    EXPECT_EQ(number_of(inherited), 3);
    inherited.close();
    EXPECT_TRUE(comes_to_use(client, 0));
  });
  inherited.close();
  for (int number = 10; number < 20; ++number) EXPECT_EQ(number_of(pass(number)), number);
  churn();
  EXPECT_EQ(number_of(client.get("kept").tensor()), 1);
  EXPECT_EQ(number_of(client.claim(ticket).tensor()), 2);
  other.remove("kept");
  child.send();
  EXPECT_EQ(child.wait(), 0);
}

TEST_F(Channel, AChildInheritsATensorWhoseTwinWasForwarded) {
  const Receiver rx = other.receiver("c");
  Receiver last = client.receiver("d");
  const Sender forward = other.sender("d");
  const Sender tx = client.sender("c");
  Tensor tensor = numbered(client, 1);
  for (int count = 0; count < 3; ++count) tx.send(tensor);
  forward.send(rx.recv(kPatient).value());
  tensor = rx.recv(kPatient).tensor();
  forward.send(rx.recv(kPatient).value());
  Process child([&](const Line& parent) {
    parent.receive();
    EXPECT_EQ(number_of(tensor), 1);
  });
  tensor.close();
  last.close();
  // Or a hold that a twin got by mistake would keep the buffer.
  other.close();
  client.trim();
  churn();
  child.send();
  EXPECT_EQ(child.wait(), 0);
}

TEST_F(Channel, ASentTensorStaysFrozenForWhoeverGetsItLater) {
  const Tensor sent = numbered(client, 1);
  EXPECT_EQ(client.sender("c").send(sent), 0);
  EXPECT_FALSE(other.claim(sent.share()).tensor().writable());
  EXPECT_ERROR(permission_denied, "read-only", client.put("name", sent, {.writable = true}));
}

TEST_F(Channel, ReclaimWaitsForTheMessageAndCountsSeeIt) {
  const Receiver rx = other.receiver("c");
  const Sender tx = client.sender("c");
  const Tensor frame = numbered(client, 0);
  for (int number = 1; number < 5; ++number) {
    tx.send(frame);
    if (number % 2 == 0) {
      EXPECT_EQ(frame.ref_count(), 2);
      EXPECT_ERROR(timeout, "message", frame.reclaim(kBrief));
    }
    std::thread receiver([&] { EXPECT_EQ(number_of(rx.recv(kPatient)), number - 1); });
    frame.reclaim(kPatient);
    count_up(frame, number);
    receiver.join();
    EXPECT_TRUE(frame.can_mut());
  }
  EXPECT_TRUE(other.claim(frame.share()).tensor().writable());
}

TEST_F(Channel, ClosingAReceiverFreesItsQueueAndKeepsItsTensors) {
  Receiver rx = other.receiver("c");
  const Sender tx = client.sender("c");
  for (int number = 0; number < 5; ++number) tx.send(numbered(client, number));
  Tensor kept = rx.recv(kPatient).tensor();
  rx.close();
  other.close();
  EXPECT_EQ(tx.send(numbered(client, 9)), 0);
  churn();
  EXPECT_EQ(number_of(kept), 0);
  EXPECT_TRUE(comes_to_use(client, kept.nbytes()));
  kept.close();
  EXPECT_TRUE(comes_to_use(client, 0));
}

TEST_F(Channel, EndsThatComeAndGoLeaveNoDescriptorBehind) {
  const Sender tx = client.sender("c");
  const auto visit = [&] {
    const Receiver rx = other.receiver("c");
    tx.send(numbered(client, 0));
    rx.recv(kPatient);
  };
  const auto descriptors = [&] {
    tx.send(numbered(client, 0));
    std::ignore = client.pools();
    return std::pair(open_descriptors(client.status().pid), open_descriptors(::getpid()));
  };
  visit();
  const auto before = descriptors();
  for (int round = 0; round < 50; ++round) visit();
  EXPECT_TRUE(eventually([&] { return descriptors() <= before; }));
}

class SmallPool : public Channel {
 protected:
  SmallPool() : Channel(pool_config("8MiB")) {}

  Tensor frame(int number) const {
    return count_up(client.empty({kFrame}, DType::int32, {.timeout = kPatient}), number);
  }
};

TEST_F(SmallPool, WhatHasComeBackToAStoppedSenderOrForwarderGoesToOthers) {
  const Receiver last = other.receiver("d");
  Process middle([&](const Line& parent) {
    const Receiver rx = client.receiver("c");
    const Sender tx = client.sender("d");
    for (int count = 0; count < 4; ++count) tx.send(rx.recv().value());
    parent.send();
    parent.receive();
  });
  Process first([&](const Line& parent) {
    const Sender tx = client.sender("c", {.min_receivers = 1});
    for (int number = 0; number < 4; ++number) tx.send(frame(number));
    parent.send();
    parent.receive();
  });
  first.receive();
  middle.receive();
  first.stop();
  middle.stop();
  last.recv(kPatient);
  const Message kept = last.recv(kPatient);
  const Tensor mine = numbered(client, 100, kFrame);
  EXPECT_ERROR(out_of_memory, "full", numbered(client, 100, kFrame));
  std::thread waiter([&] { EXPECT_EQ(number_of(frame(200)), 200); });
  EXPECT_TRUE(comes_to_wait(other, 1));
  EXPECT_EQ(number_of(last.recv(kPatient)), 2);
  waiter.join();
  EXPECT_EQ(number_of(kept), 1);
  EXPECT_EQ(number_of(last.recv(kPatient)), 3);
}

TEST_F(SmallPool, ACameraNeverRunsDryWhenOneReceiverJoinsLateAndOneIsKilled) {
  constexpr int kFrames = 60;
  const auto viewer = [&](int first, int count, bool keeps) {
    Process process([&](const Line& parent) {
      const Receiver rx = client.receiver("c", {.depth = 1});
      parent.send();
      Message message;
      for (int number = first; number < first + count; ++number) {
        message.close();
        message = rx.recv(kPatient);
        EXPECT_EQ(number_of(message), number);
      }
      if (!keeps) return;
      parent.send();
      parent.receive();
    });
    process.receive();
    return process;
  };
  Process steady = viewer(0, kFrames, false);
  Process doomed = viewer(0, 10, true);
  const Sender camera = client.sender("c");
  for (int number = 0; number < 11; ++number) EXPECT_EQ(camera.send(frame(number)), 2);
  doomed.receive();
  EXPECT_ERROR(timeout, "is full", camera.send(frame(11), {.timeout = kBrief}));
  doomed.signal(SIGKILL);
  for (int number = 11; number < 30; ++number) EXPECT_EQ(camera.send(frame(number)), 1);
  Process late = viewer(30, kFrames - 30, false);
  for (int number = 30; number < kFrames; ++number) EXPECT_EQ(camera.send(frame(number)), 2);
  EXPECT_EQ(steady.wait(), 0);
  EXPECT_EQ(late.wait(), 0);
  EXPECT_TRUE(comes_to_use(client, 0));
}

}  // namespace
}  // namespace tensord::test
