#include <thread>

#include <future>

#include "support/tensors.hpp"

namespace tensord::test {
namespace {

class RestartWithChannels : public testing::Test {
 protected:
  Daemon daemon{pool_config("16MiB")};
  Client client = daemon.connect();
};

TEST_F(RestartWithChannels, QueuedMessagesStayAndLaterEndsJoin) {
  const Client other = daemon.connect();
  const Receiver early = other.receiver("frames");
  const Sender sender = client.sender("frames");
  sender.send(filled(client, 100, 'a'));
  daemon.restart();
  const Receiver late = other.receiver("frames");
  EXPECT_EQ(sender.send(filled(client, 100, 'b')), 2U);
  EXPECT_TRUE(is_filled(early.recv().tensor(), 'a'));
  EXPECT_TRUE(is_filled(early.recv().tensor(), 'b'));
  EXPECT_TRUE(is_filled(late.recv().tensor(), 'b'));
}

TEST_F(RestartWithChannels, WhatASenderThatDiedMeanwhileHadLentStaysValidAndItsReceiverWakes) {
  const Receiver receiver = client.receiver("frames", {.until_closed = true});
  Process sender([&](const Line& parent) {
    const Client own = daemon.connect();
    const Sender frames = own.sender("frames");
    for (const char byte : {'a', 'b'}) frames.send(filled(own, 4 * kMiB, byte));
    parent.send();
    parent.receive();
  });
  sender.receive();
  Tensor taken = receiver.recv().tensor();
  daemon.process().stop();
  sender.kill();
  daemon.restart();

  EXPECT_EQ(exhaust(daemon.connect(), 4 * kMiB, 'x').first.size(), 2U);
  EXPECT_TRUE(is_filled(taken, 'a'));
  EXPECT_TRUE(is_filled(receiver.recv().tensor(), 'b'));
  EXPECT_ERROR(closed, "", receiver.recv());
  taken.close();
  EXPECT_TRUE(comes_to_use(client, 0));
}

TEST(RestartWithParcel, ABundleOfManyBuffersArrivesThoughTheDaemonDiesBeforeItIsFetched) {
  Daemon daemon;
  const Client client = daemon.connect();
  const Receiver receiver = daemon.connect().receiver("c");
  std::vector<Bundle::Entry> entries;
  for (char byte = 'A'; byte <= 'Z'; ++byte) entries.emplace_back(std::string(1, byte), filled(client, 100, byte));
  client.sender("c").send(Bundle(std::move(entries)));
  const ServingProcess serving = daemon.process();
  serving.stop();
  auto received = std::async(std::launch::async, [&] { return receiver.recv(kPatient).value().bundle(); });
  daemon.crash(serving.pid());
  const Bundle bundle = received.get();
  EXPECT_EQ(bundle.size(), 26U);
  for (const auto& [key, tensor] : bundle) EXPECT_TRUE(is_filled(tensor, key[0]));
  EXPECT_EQ(receiver.dropped(), 0U);
}

}  // namespace
}  // namespace tensord::test
