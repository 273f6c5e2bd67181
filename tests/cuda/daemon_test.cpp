// The daemon's pools on GPUs.

#include <csignal>

#include "base/at_exit.hpp"
#include "cuda/rig.hpp"

namespace tensord::test {
namespace {

std::vector<std::string> gpu_pools(const Daemon& daemon) {
  std::vector<std::string> pools;
  for (const PoolInfo& pool : daemon.connect().pools()) {
    if (pool.memory == Memory::cuda) pools.push_back(cat(pool.name, " ", format_bytes(pool.capacity_bytes)));
  }
  return pools;
}

TEST(CudaDaemon, HasAPoolForEachGpuThatWorks) {
  ONLY_ON_THE_DOUBLE();
  using Pools = std::vector<std::string>;
  EXPECT_EQ(gpu_pools(Daemon("", with_driver({}))), (Pools{"cuda0 512 MiB", "cuda1 512 MiB"}));
  // Its attributes say that it works.
  const Daemon one("", with_driver({"CUDA_DOUBLE_FAIL=cuMemExportToShareableHandle:1:801", "CUDA_DOUBLE_LACKS=110"}));
  EXPECT_EQ(gpu_pools(one), Pools{"cuda1 512 MiB"});
  EXPECT_TRUE(contains(one.log(), "GPU-a0a0a0a0-a0a0-a0a0-a0a0-a0a0a0a0a0a0 cannot share memory"));
  EXPECT_EQ(gpu_pools(Daemon("", with_driver({"CUDA_VISIBLE_DEVICES="}))), Pools{});
  EXPECT_EQ(gpu_pools(Daemon("", with_driver({"CUDA_DOUBLE_FAIL=cuInit:1:34"}))), Pools{});
}

TEST(CudaDaemon, SharesAreOfTheGpuThatThePoolNames) {
  ONLY_ON_THE_DOUBLE();
  const char* pool = "[pool.gpu]\nmemory = 'cuda'\ndevice = 'GPU-b1b1b1b1-b1b1-b1b1-b1b1-b1b1b1b1b1b1'\n";
  const Daemon daemon(cat(pool, "capacity = '25%'\nquota = '50%'"), with_driver({"CUDA_DOUBLE_MEMORY=67108864"}));
  EXPECT_EQ(daemon.pool().capacity_bytes, 16 * kMiB);
  const Client client = connect_with_cuda(daemon.socket());
  EXPECT_EQ(allocate(client, 8 * kMiB, {.memory = Memory::cuda}).device(), "cuda:1");
  EXPECT_ERROR(out_of_memory, "quota is 8 MiB", allocate(client, 10 * kMiB, {.pool = "gpu"}));

  daemon.folder().write("tensord.toml", cat(pool, "capacity = '75%'"));
  daemon.process().signal(SIGHUP);
  EXPECT_TRUE(eventually([&] { return bool(contains(daemon.log(), "reloaded")); }));
  EXPECT_EQ(daemon.pool().capacity_bytes, 48 * kMiB);
}

TEST(CudaDaemon, ServesItsOtherPoolsWithoutTheGpuThatItsConfigNamesAndSaysWhy) {
  ONLY_ON_THE_DOUBLE();
  const auto expect_fault = [](const std::string& words, const std::string& device,
                               const std::vector<std::string>& environment) {
    const Daemon daemon(cat("[pool.gpu]\nmemory = 'cuda'\ndevice = '", device, "'\n", pool_config("8MiB")),
                        with_driver(environment));
    const Client client = connect_with_cuda(daemon.socket());
    EXPECT_ERROR(unsupported, words, allocate(client, 1, {.pool = "gpu"}));
    EXPECT_ERROR(unsupported, words, allocate(client, 1, kGpu));
    EXPECT_EQ(allocate(client, 1).pool(), "default");
    EXPECT_TRUE(contains(daemon.log(), words));

    std::vector<std::string> check{program("tensord"), "--check-config", "--config", daemon.folder() / "tensord.toml"};
    std::vector<std::string> settings = environment;
    settings.push_back(cat("LD_LIBRARY_PATH=", program("../tests/cuda_double")));
    EXPECT_TRUE(contains(run(check, settings).err, words));
    check.emplace_back("--skip-drivers");
    EXPECT_EQ(run(check, settings).status, 0);
  };
  expect_fault("there is no cuda:2: this process sees 2 GPUs", "cuda:2", {});
  expect_fault("cannot see GPU-c2", "GPU-c2", {});
  expect_fault("no virtual memory management", "cuda:0", {"CUDA_DOUBLE_LACKS=102"});
  expect_fault("finds none", "cuda:0", {"CUDA_VISIBLE_DEVICES="});
}

TEST(CudaDaemon, MakesNoContextAndGivesMemoryBack) {
  ONLY_ON_THE_DOUBLE();
  const TempDir folder;
  const Daemon daemon(gpu_config(),
                      with_driver({cat("CUDA_DOUBLE_LOG=", folder / "calls"), "CUDA_DOUBLE_MEMORY=8388608"}));
  const Client client = connect_with_cuda(daemon.socket());
  Tensor tensor = allocate(client, 6 * kMiB, kGpu);
  EXPECT_ERROR(out_of_memory, "the GPU is out of memory", allocate(client, 4 * kMiB, kGpu));
  tensor.close();
  EXPECT_EQ(allocate(client, 4 * kMiB, kGpu).nbytes(), 4 * kMiB);
  const std::string calls = read_file(folder / "calls");
  EXPECT_TRUE(contains(calls, "cuMemCreate"));
  EXPECT_FALSE(contains(calls, "Ctx"));
}

TEST(CudaDaemon, FollowsTheDriversGranularity) {
  ONLY_ON_THE_DOUBLE();
  for (const char* bytes : {"65536", "8388608"}) {
    const std::vector<std::string> environment{cat("CUDA_DOUBLE_GRANULARITY=", bytes)};
    const Daemon daemon(gpu_config(), with_driver(environment));
    const auto use = [](const Arguments& arguments, const Line&) {
      const Client client = connect_with_cuda(arguments[0]);
      for (const std::int64_t size : {1, 3'000'001})
        EXPECT_TRUE(is_filled(on_host(client.zeros({size}, DType::uint8, kGpu)), 0));
    };
    EXPECT_EQ(spawn(use, {daemon.socket()}, environment).wait(), 0);
  }
}

TEST_F(Cuda, DoctorFindsTheGpusAndShowNeedsNone) {
  ONLY_ON_THE_DOUBLE();
  client.put("model", numbers({2}), {.placement = kGpu});
  const std::string driver = cat("LD_LIBRARY_PATH=", program("../tests/cuda_double"));
  EXPECT_TRUE(contains(run({program("tensorctl"), "--socket", daemon.socket(), "doctor"}, {driver}).out,
                       "cuda pools can use cuda:0"));
  const Outcome shown =
      run({program("tensorctl"), "--socket", daemon.socket(), "show", "model"}, {driver, "CUDA_VISIBLE_DEVICES="});
  EXPECT_EQ(shown.status, 0) << shown.err;
  EXPECT_TRUE(contains(shown.out, "model"));
}

TEST(CudaDaemon, StartedOnDemandServesGpusThatItsFirstClientCannotSee) {
  ONLY_ON_THE_DOUBLE();
  const TempDir folder;
  const std::string socket = folder / "tensord.sock";
  const Outcome started = run({program("tensord"), "--on-demand", "--idle-exit=60", "--socket", socket},
                              {cat("LD_LIBRARY_PATH=", program("../tests/cuda_double")), "CUDA_VISIBLE_DEVICES=1"});
  ASSERT_EQ(started.status, 0) << started.err;
  const Client client = connect_with_cuda(socket);
  const AtExit stop([pid = client.status().pid] { ::kill(pid, SIGTERM); });
  EXPECT_EQ(allocate(client, 1, kGpu).pool(), "cuda0");
}

TEST(CudaDaemon, StartedOnDemandKeepsItsFirstClientsMigInstance) {
  ONLY_ON_THE_DOUBLE();
  const TempDir folder;
  const std::string socket = folder / "tensord.sock";
  const Outcome started =
      run({program("tensord"), "--on-demand", "--idle-exit=60", "--socket", socket},
          {cat("LD_LIBRARY_PATH=", program("../tests/cuda_double")), "CUDA_VISIBLE_DEVICES=MIG-b1"});
  ASSERT_EQ(started.status, 0) << started.err;
  const Client client = connect_with_cuda(socket);
  const AtExit stop([pid = client.status().pid] { ::kill(pid, SIGTERM); });
  EXPECT_EQ(allocate(client, 1, {.pool = "cuda0"}).device(), "cuda:1");
}

}  // namespace
}  // namespace tensord::test
