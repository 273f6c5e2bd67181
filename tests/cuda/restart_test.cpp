// GPU memory outlives the daemon that made it.

#include "cuda/rig.hpp"

namespace tensord::test {
namespace {

int attach_elsewhere(const Daemon& daemon) {
  const auto attach = [](const Arguments& arguments, const Line&) {
    EXPECT_EQ(elements(connect_with_cuda(arguments[0]).get("model").tensor()), (Ints{7, 8}));
  };
  return spawn(attach, {daemon.socket()}).wait();
}

TEST_F(Cuda, NewWorkerAttachesAfterTheDaemonWasKilled) {
  // Nothing but the kept descriptor refers to this memory.
  const auto publish = [](const Arguments& arguments, const Line&) {
    connect_with_cuda(arguments[0]).put("model", numbers({2}, 7), {.placement = kGpu});
  };
  ASSERT_EQ(spawn(publish, {daemon.socket()}).wait(), 0);
  Tensor held = client.zeros({4 * kMiB}, DType::uint8, kGpu);
  for (int round = 0; round < 2; ++round) {
    daemon.restart();
    EXPECT_EQ(attach_elsewhere(daemon), 0);
  }
  EXPECT_TRUE(is_filled(on_host(daemon.connect().claim(held.share()).tensor()), 0));
  EXPECT_EQ(elements(client.tensor(numbers({2 * kMiB}), kGpu).slice(0, -1, {})), Ints{2 * kMiB - 1});
  held.close();
  client.remove("model");
  EXPECT_TRUE(eventually([&] {
    client.trim();
    return client.pools().at(0).reserved_bytes == 0;
  }));
}

TEST_F(Cuda, TicketAndQueuedMessageSurviveTheDaemonsDeath) {
  const std::string ticket = client.share(numbers({2}, 7), {.placement = kGpu});
  const Receiver receiver = daemon.connect().receiver("channel");
  client.sender("channel").send(numbers({2}, 9), {.placement = kGpu});
  daemon.restart();
  EXPECT_EQ(elements(daemon.connect().claim(ticket).tensor()), (Ints{7, 8}));
  const Tensor received = receiver.recv(kPatient).tensor();
  EXPECT_EQ(received.memory(), Memory::cuda);
  EXPECT_EQ(elements(received), (Ints{9, 10}));
}

TEST_F(Cuda, PoolThatMovesToAnotherGpuLeavesItsValuesWhereTheyAre) {
  NEEDS_TWO_GPUS();
  client.put("model", numbers({2}, 7), {.placement = kGpu});
  daemon.folder().write("tensord.toml", "[pool.gpu]\nmemory = 'cuda'\ndevice = 'cuda:1'\n");
  daemon.restart();
  EXPECT_EQ(attach_elsewhere(daemon), 0);
  EXPECT_EQ(allocate(daemon.connect(), 1, {.pool = "gpu"}).device(), "cuda:1");
}

}  // namespace
}  // namespace tensord::test
