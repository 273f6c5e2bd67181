// The storage interface, the same for every kind of memory. A new kind joins with one line in kKinds. The tests reach
// elements only through copies, so the CPU need not be able to address the memory.

#include <thread>

#include "support/gpu.hpp"
#include "support/spawn.hpp"
#include "support/tensors.hpp"
#include "tensors/dlpack_abi.hpp"

namespace tensord::test {
namespace {

struct Kind {
  const char* name;
  Memory memory;
  const char* pool_settings = "";
  const char* device = "cpu";
  // The file without which the kind is skipped.
  const char* needs = "/dev/null";

  [[nodiscard]] bool available() const {
    return memory == Memory::cuda ? has_cuda_driver() : ::access(needs, R_OK | W_OK) == 0;
  }
};

constexpr Kind kKinds[] = {
    {"mem", Memory::mem},
    {"shm", Memory::shm},
    {"posix", Memory::shm, "backing = 'posix'"},
    {"dma_heap", Memory::dma, "memory = 'dma'\nheap = 'system'", "cpu", "/dev/dma_heap/system"},
    {"udmabuf", Memory::dma, "memory = 'dma'\nheap = 'udmabuf'", "cpu", "/dev/udmabuf"},
    {"cuda", Memory::cuda, "[pool.gpu]\nmemory = 'cuda'\ncapacity = '64MiB'", "cuda:0"},
};

std::ostream& operator<<(std::ostream& stream, const Kind& kind) { return stream << kind.name; }

std::vector<Kind> kinds_in_pools() {
  std::vector<Kind> kinds(std::begin(kKinds), std::end(kKinds));
  std::erase_if(kinds, [](const Kind& kind) { return kind.memory == Memory::mem; });
  return kinds;
}

Ints elements(const Tensor& tensor) { return ints(tensor.to({.memory = Memory::mem})); }

// Tests that run in one process share a daemon, because starting one takes a second in the emulated machine.
std::map<std::string, Daemon> daemons;

Daemon& daemon_for(const Kind& kind) {
  const std::string config = pool_config("64MiB", kind.available() ? kind.pool_settings : "");
  return daemons.try_emplace(config, config, export_cuda_driver).first->second;
}

class Storage : public testing::TestWithParam<Kind> {
 public:
  static void TearDownTestSuite() { daemons.clear(); }

 protected:
  void SetUp() override {
    if (GetParam().memory == Memory::cuda) {
      if (!GetParam().available()) GTEST_SKIP() << "this build has no CUDA";
      load_cuda_driver();
    }
    if (!GetParam().available()) GTEST_SKIP() << "cannot open " << GetParam().needs << "; run scripts/test-vm";
  }

  Tensor numbers(Dims shape, int first = 0) const {
    return client.tensor(count_up(empty(shape, DType::int32), first), here);
  }

  Placement here{.memory = GetParam().memory};
  Daemon& daemon = daemon_for(GetParam());
  Client client = daemon.connect();
};

// What only memory that other processes can map has.
class SharedStorage : public Storage {
 protected:
  template <class Body>
  Process elsewhere(const Tensor& tensor, Body body) const {
    if (GetParam().memory != Memory::cuda) {
      return Process(
          [&, ticket = tensor.share()](const Line& parent) { body(daemon.connect().claim(ticket).tensor(), parent); });
    }
    // A forked child cannot use CUDA.
    const auto claim = [](const Arguments& arguments, const Line& parent) {
      load_cuda_driver();
      Body()(connect({.socket = arguments[0]}).claim(arguments[1]).tensor(), parent);
    };
    return spawn(claim, {daemon.socket(), tensor.share()});
  }
};

INSTANTIATE_TEST_SUITE_P(Kinds, Storage, testing::ValuesIn(kKinds), testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Kinds, SharedStorage, testing::ValuesIn(kinds_in_pools()), testing::PrintToStringParamName());

TEST_P(Storage, IsMadeFromDataAndDescribesItself) {
  const Ints data{1, 2, 3, 4, 5, 6};
  const Tensor tensor = client.tensor(data.data(), {2, 3}, DType::int32, here);
  EXPECT_EQ(elements(tensor), data);
  EXPECT_EQ(tensor.shape().to_vector(), (Shape{2, 3}));
  EXPECT_EQ(tensor.strides().to_vector(), (Shape{12, 4}));
  EXPECT_EQ(tensor.size(), 6U);
  EXPECT_EQ(tensor.nbytes(), 24U);
  EXPECT_EQ(parse_memory(to_string(tensor.memory())), GetParam().memory);
  EXPECT_EQ(tensor.device(), GetParam().device);
  EXPECT_TRUE(tensor.writable() && tensor.is_contiguous() && !tensor.is_external());
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(tensor.raw_data()) % kAlignment, 0U);
  EXPECT_ERROR(invalid_argument, "int32, not float32", tensor.data<float>());
  EXPECT_EQ(elements(numbers({}, 7)), Ints{7});
  EXPECT_EQ(numbers({2, 0}).clone().shape().to_vector(), (Shape{2, 0}));
}

TEST_P(Storage, RecycledBufferIsZeroAndHasNoHistory) {
  for (const std::int64_t count : {100, 1 << 19}) {
    // A buffer that was shared comes back through the daemon, and any other through the client's cache.
    for (const bool shared : {false, true}) {
      Tensor tensor = numbers({count}, 1);
      tensor.increment_version();
      if (shared) tensor.set_grad(client.claim(tensor.clone().share()).tensor());
      tensor.close();
      tensor = client.zeros({count}, DType::int32, here);
      EXPECT_TRUE(is_filled(tensor.to({.memory = Memory::mem}), 0));
      EXPECT_EQ(tensor.version(), 0U);
      EXPECT_FALSE(tensor.grad());
    }
  }
}

TEST_P(Storage, ViewsShareBytesAndOutliveTheirBase) {
  Tensor base = numbers({2, 3});
  EXPECT_EQ(elements(base.view({-1, 2}).select(0, 1)), (Ints{2, 3}));
  EXPECT_EQ(elements(base.permute({1, 0})), (Ints{0, 3, 1, 4, 2, 5}));
  EXPECT_EQ(elements(base.as_strided({2, 2}, {0, -8}, 20)), (Ints{5, 3, 5, 3}));
  const Tensor corners = base.slice(-1, {}, {}, 2);
  corners.copy_from(numbers({2, 2}, 10));
  EXPECT_EQ(elements(base), (Ints{10, 1, 11, 12, 4, 13}));
  base.close();
  const Tensor next = numbers({2, 3}, 50);
  EXPECT_EQ(elements(corners), (Ints{10, 11, 12, 13}));
  EXPECT_ERROR(closed, "closed", base.shape());
}

TEST_P(Storage, ViewsAreBoundsChecked) {
  const Tensor base = numbers({2, 3});
  EXPECT_ERROR(invalid_argument, "cannot view", base.view({7}));
  EXPECT_ERROR(invalid_argument, "cannot view", base.permute({1, 0}).view({6}));
  EXPECT_ERROR(invalid_argument, "out of range", base.select(0, 2));
  EXPECT_ERROR(invalid_argument, "out of range", base.slice(1, 0, 4));
  EXPECT_ERROR(invalid_argument, "byte 28 of a buffer of 24", base.as_strided({7}, {4}));
  EXPECT_ERROR(invalid_argument, "before its buffer", base.as_strided({2}, {-4}));
  EXPECT_ERROR(invalid_argument, "outside the buffer", base.as_strided({1}, {4}, INT64_MIN));
  EXPECT_ERROR(invalid_argument, "not contiguous", base.select(1, 0).values<int>());
}

TEST_P(Storage, ReadGuardsShareAndAWriteGuardExcludes) {
  const Tensor tensor = numbers({4});
  const Tensor view = tensor.slice(0, 1, {});
  {
    const ReadGuard first = tensor.read();
    const ReadGuard second = view.read(Seconds(0));
    EXPECT_EQ(second.data<int>(), first.data<int>() + 1);
    EXPECT_ERROR(timeout, "to write", tensor.write(kBrief));
    tensor.read(Seconds(0)).close();
  }
  WriteGuard writing = view.write(Seconds(0));
  EXPECT_ERROR(timeout, "to read", tensor.read(kBrief));
  EXPECT_ERROR(timeout, "to write", tensor.write(Seconds(0)));
  EXPECT_EQ(tensor.version(), 0U);
  std::jthread([moved = std::move(writing)]() mutable {
    moved.close();
    EXPECT_ERROR(closed, "guard", moved.raw_data());
  }).join();
  EXPECT_EQ(tensor.version(), 1U);
  EXPECT_FALSE(tensor.write(Seconds(0)).torn());
}

TEST_P(Storage, WaitingWriterKeepsNewReadersOut) {
  const Tensor tensor = numbers({1});
  ReadGuard reading = tensor.read();
  const std::jthread writer([&] { tensor.write().close(); });
  EXPECT_TRUE(eventually([&] { return bool(fails_with(Code::timeout, "", [&] { return tensor.read(Seconds(0)); })); }));
  EXPECT_EQ(tensor.version(), 0U);
  reading.close();
  const ReadGuard next = tensor.read();
  EXPECT_EQ(tensor.version(), 1U);
}

TEST_P(Storage, GuardsOrderThreads) {
  const Tensor tensor = numbers({1});
  std::uint64_t guarded = 0;
  const auto work = [&] {
    for (int round = 0; round < 500; ++round) {
      {
        const WriteGuard guard = tensor.write();
        ++guarded;
      }
      const ReadGuard guard = tensor.read();
      ASSERT_EQ(guarded, tensor.version());
    }
  };
  for (auto& thread : {std::jthread(work), std::jthread(work), std::jthread(work)}) EXPECT_TRUE(thread.joinable());
  EXPECT_EQ(guarded, 1500U);
  EXPECT_EQ(tensor.ref_count(), 1U);
}

TEST_P(Storage, VersionIsSharedWithViewsAndNotWithClones) {
  const Tensor tensor = numbers({2});
  EXPECT_EQ(tensor.select(0, 1).increment_version(), 1U);
  tensor.copy_from(numbers({2}));
  EXPECT_EQ(tensor.version(), 2U);
  EXPECT_EQ(tensor.clone().version(), 0U);
}

TEST_P(Storage, GradientIsSharedWithViewsAndFreedWithItsOwner) {
  Tensor tensor = numbers({2});
  const Tensor gradient = numbers({2}, 7);
  EXPECT_FALSE(tensor.grad());
  tensor.set_grad(gradient);
  EXPECT_EQ(gradient.ref_count(), 2U);
  tensor.select(0, 0).grad().select(0, 1).copy_from(numbers({}, 9));
  EXPECT_EQ(elements(gradient), (Ints{7, 9}));
  tensor.set_grad({});
  EXPECT_FALSE(tensor.grad());
  EXPECT_EQ(gradient.ref_count(), 1U);
  tensor.set_grad(gradient);
  tensor.close();
  EXPECT_EQ(gradient.ref_count(), 1U);
}

TEST_P(Storage, GradientMustMatchAndFormNoCycle) {
  const Tensor first = numbers({2});
  const Tensor second = numbers({2}, 7);
  first.set_grad(second);
  EXPECT_ERROR(invalid_argument, "does not match", first.set_grad(numbers({1, 2})));
  EXPECT_ERROR(invalid_argument, "on the base", first.view({1, 2}).set_grad(numbers({1, 2})));
  EXPECT_ERROR(invalid_argument, "cycle", first.set_grad(first));
  EXPECT_ERROR(invalid_argument, "cycle", second.set_grad(first));
  EXPECT_EQ(elements(first.grad()), (Ints{7, 8}));
}

TEST_P(Storage, MakeMutCopiesOnlyWhenThereAreOtherHandles) {
  Tensor tensor = numbers({2});
  const void* address = tensor.raw_data();
  EXPECT_EQ(tensor.make_mut().raw_data(), address);
  const Tensor view = tensor.slice(0, 1, {});
  EXPECT_EQ(tensor.ref_count(), 2U);
  EXPECT_FALSE(tensor.can_mut());
  tensor.make_mut().copy_from(numbers({2}, 7));
  EXPECT_EQ(tensor.memory(), GetParam().memory);
  EXPECT_EQ(elements(view), Ints{1});
  EXPECT_TRUE(tensor.can_mut() && view.can_mut());
}

TEST_P(Storage, HandleMayBeAssignedToItself) {
  const Shape deep(12, 1);
  Tensor tensor = numbers(deep, 7);
  Tensor& same = tensor;
  tensor = same;
  tensor = std::move(same);
  EXPECT_EQ(tensor.shape().to_vector(), deep);
  EXPECT_EQ(elements(tensor), Ints{7});
  EXPECT_EQ(tensor.ref_count(), 1U);
}

TEST_P(Storage, CopiesFollowStridesAndSurviveOverlap) {
  const Tensor tensor = numbers({2, 2});
  const Tensor clone = tensor.permute({1, 0}).clone();
  EXPECT_TRUE(clone.is_contiguous() && clone.memory() == GetParam().memory);
  EXPECT_EQ(tensor.to(here).raw_data(), tensor.raw_data());
  tensor.copy_from(tensor.slice(0, {}, {}, -1));
  EXPECT_EQ(elements(tensor), (Ints{2, 3, 0, 1}));
  EXPECT_EQ(elements(clone), (Ints{0, 2, 1, 3}));
  EXPECT_EQ(elements(tensor.select(1, 1).to({.memory = Memory::mem}).to({.pool = "default"}).to(here)), (Ints{3, 1}));
  EXPECT_ERROR(invalid_argument, "must be the same", tensor.copy_from(numbers({4})));
  EXPECT_ERROR(invalid_argument, "must be the same", tensor.copy_from(zeros({2, 2}, DType::float32)));
}

TEST_P(Storage, ViewSurvivesPutAndShare) {
  const Tensor view = numbers({2, 3}).permute({1, 0}).slice(0, {}, {}, -2);
  EXPECT_EQ(elements(daemon.connect().claim(view.share()).tensor()), (Ints{2, 5, 0, 3}));
  client.put("view", view);
  EXPECT_EQ(elements(daemon.connect().get("view").tensor()), (Ints{2, 5, 0, 3}));
}

TEST_P(Storage, PrintsItsElementsAndCutsLongAxesShort) {
  const std::string ending = cat(", dtype=int32, memory=", to_string(GetParam().memory), ")");
  EXPECT_EQ(to_string(numbers({2, 2}).permute({1, 0})), "Tensor([[0, 2], [1, 3]], shape=[2, 2]" + ending);
  EXPECT_EQ(to_string(numbers({1000})), "Tensor([0, 1, ..., 998, 999], shape=[1000]" + ending);
  EXPECT_EQ(to_string(numbers({}, -7)), "Tensor(-7, shape=[]" + ending);
  EXPECT_EQ(to_string(numbers({0})), "Tensor([], shape=[0]" + ending);
}

TEST_P(Storage, GoesOutAndInThroughDLPackWithoutACopy) {
  const Tensor tensor = numbers({2, 3});
  DLManagedTensorVersioned* managed = tensor.permute({1, 0}).slice(0, 1, {}).to_dlpack();
  const DLTensor& exported = managed->dl_tensor;
  EXPECT_EQ(managed->version.major, 1U);
  EXPECT_EQ(managed->flags, 0U);
  EXPECT_EQ(exported.data, tensor.data<int>() + 1);
  EXPECT_EQ(Shape(exported.shape, exported.shape + exported.ndim), (Shape{2, 2}));
  EXPECT_EQ(Shape(exported.strides, exported.strides + exported.ndim), (Shape{1, 3}));
  EXPECT_EQ(tensor.ref_count(), 2U);
  Tensor imported = from_dlpack(managed);
  EXPECT_TRUE(imported.is_external());
  imported.copy_from(numbers({2, 2}, 10));
  EXPECT_EQ(elements(tensor), (Ints{0, 10, 12, 3, 11, 13}));
  imported.close();
  EXPECT_TRUE(tensor.can_mut());
}

TEST_P(SharedStorage, CountsEachOtherHolderOnce) {
  const Tensor tensor = numbers({2});
  const Client other = daemon.connect();
  const std::string ticket = tensor.share({.claims = 3});
  client.put("name", tensor, {.writable = true});
  EXPECT_EQ(tensor.ref_count(), 3U);
  std::vector held{other.claim(ticket).tensor(), other.claim(ticket).tensor()};
  EXPECT_EQ(tensor.ref_count(), 4U);
  client.remove("name");
  held.push_back(client.claim(ticket).tensor());
  held.push_back(held.back());
  EXPECT_EQ(tensor.ref_count(), 4U);
  held.clear();
  EXPECT_TRUE(tensor.can_mut());
}

TEST_P(SharedStorage, EveryProcessSeesTheVersionAndTheGradient) {
  const Tensor tensor = numbers({2});
  tensor.increment_version();
  Process other = elsewhere(tensor, [](const Tensor& claimed, const Line&) {
    EXPECT_EQ(claimed.increment_version(), 2U);
    claimed.set_grad(count_up(empty({2}, DType::int32), 7));
  });
  EXPECT_EQ(other.wait(), 0);
  EXPECT_EQ(tensor.version(), 2U);
  EXPECT_EQ(elements(tensor.grad()), (Ints{7, 8}));
}

TEST_P(SharedStorage, WriteGuardsOrderProcesses) {
  const Tensor counter = numbers({1});
  const auto add = [](const Tensor& claimed, const Line&) {
    for (int round = 0; round < 1000; ++round) {
      const WriteGuard guard = claimed.write();
      claimed.copy_from(count_up(empty({1}, DType::int32), elements(claimed)[0] + 1));
    }
  };
  Process adders[] = {elsewhere(counter, add), elsewhere(counter, add), elsewhere(counter, add)};
  for (Process& adder : adders) EXPECT_EQ(adder.wait(), 0);
  EXPECT_EQ(elements(counter), Ints{3000});
}

TEST_P(SharedStorage, ReadersDeathFreesTheLockAndTearsNothing) {
  const Tensor tensor = numbers({2});
  Process reader = elsewhere(tensor, [](const Tensor& claimed, const Line& parent) {
    const ReadGuard guard = claimed.read();
    parent.send();
    parent.receive();
  });
  reader.receive();
  reader.stop();
  EXPECT_ERROR(timeout, "to write", tensor.write(kBrief));
  reader.kill();
  EXPECT_FALSE(tensor.write().torn());
  EXPECT_EQ(tensor.version(), 1U);
}

TEST_P(SharedStorage, WritersDeathLeavesWhatItWroteTornUntilRewritten) {
  const Tensor tensor = numbers({3, 2});
  Process writer = elsewhere(tensor, [](const Tensor& claimed, const Line& parent) {
    const WriteGuard guard = claimed.slice(0, 1, {}).write();
    parent.send();
    parent.receive();
  });
  writer.receive();
  EXPECT_ERROR(timeout, "to read", tensor.read(kBrief));
  writer.kill();
  EXPECT_TRUE(tensor.read().torn());
  EXPECT_EQ(tensor.version(), 1U);
  EXPECT_FALSE(tensor.select(0, 0).write().torn());
  EXPECT_TRUE(tensor.select(0, 1).write().torn());
  EXPECT_TRUE(tensor.read().torn());
  tensor.select(0, 2).copy_from(numbers({2}));
  EXPECT_FALSE(tensor.read().torn());
}

TEST_P(SharedStorage, CopyBetweenTwoHoldsOnOneBufferSurvivesOverlap) {
  const Tensor tensor = numbers({4});
  client.put("name", tensor, {.writable = true});
  tensor.copy_from(client.get("name").tensor().slice(0, {}, {}, -1));
  EXPECT_EQ(elements(tensor), (Ints{3, 2, 1, 0}));
}

}  // namespace
}  // namespace tensord::test
