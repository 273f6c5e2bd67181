#include "memory/cuda/cuda_provider.hpp"

#include <fcntl.h>

#include "base/fail.hpp"
#include "memory/cuda/driver.hpp"

namespace tensord::memory {
namespace cuda {
namespace {

// The memory lives until the last handle, descriptor and mapping of it in any process is gone.
class CudaSegment final : public Segment {
 public:
  CudaSegment() = default;
  CudaSegment(const CudaSegment&) = delete;
  CudaSegment& operator=(const CudaSegment&) = delete;
  ~CudaSegment() override {
    file_.reset();
    if (release_ != nullptr) release_(handle_);
  }

  void create(const CUmemAllocationProp& properties, std::uint64_t size) {
    TENSORD_CUDA(cuMemCreate, &handle_, size, &properties, 0);
    release_ = driver().cuMemRelease;
    int exported = -1;
    TENSORD_CUDA(cuMemExportToShareableHandle, &exported, handle_, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    file_.reset(exported);
    ::fcntl(exported, F_SETFD, FD_CLOEXEC);
  }

  // An allocation is made whole, and cannot be freed in part.
  void commit(std::uint64_t /*offset*/, std::uint64_t /*size*/) override {}
  void discard(std::uint64_t /*offset*/, std::uint64_t /*size*/) override {}

  [[nodiscard]] Fd open(bool /*writable*/) const override { return reopen(file_.get(), true); }

 private:
  Fd file_;
  CUmemGenericAllocationHandle handle_ = 0;
  decltype(Driver::cuMemRelease) release_ = nullptr;
};

class CudaProvider final : public Provider {
 public:
  CudaProvider(int ordinal, bool for_rdma)
      : properties_(allocation_properties(ordinal)),
        granule_(granularity_of(ordinal)),
        integrated_(attribute_of(device_at(ordinal), CU_DEVICE_ATTRIBUTE_INTEGRATED) != 0) {
    properties_.allocFlags.gpuDirectRDMACapable = for_rdma ? 1 : 0;
  }

  [[nodiscard]] Traits traits() const override {
    Traits traits = kCudaTraits;
    traits.granule = traits.fast_granule = granule_;
    return traits;
  }

  [[nodiscard]] bool takes_host_memory() const override { return integrated_; }

  [[nodiscard]] std::unique_ptr<Segment> create(std::uint64_t /*id*/, std::uint64_t size) override {
    auto segment = std::make_unique<CudaSegment>();
    segment->create(properties_, size);
    return segment;
  }

 private:
  CUmemAllocationProp properties_;
  std::uint64_t granule_;
  bool integrated_;
};

std::unique_ptr<Provider> tried_provider(int ordinal, bool for_rdma) {
  auto provider = std::make_unique<CudaProvider>(ordinal, for_rdma);
  try {
    static_cast<void>(provider->create(0, provider->traits().granule));
  } catch (const Error& error) {
    // A full GPU is a working one, and what fills it may be this daemon's own segments from before a restart.
    if (error.code() != Code::out_of_memory) throw;
  }
  return provider;
}

// Network libraries such as UCX can register only memory that was made for it. Some systems offer that and then refuse.
std::unique_ptr<Provider> best_provider(int ordinal) {
  try {
    if (attribute_of(device_at(ordinal), CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) != 0)
      return tried_provider(ordinal, true);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
  return tried_provider(ordinal, false);
}

// The attributes only give a reason to print. Whether it works is found by trying.
const char* likely_reason(int ordinal) {
  const CUdevice device = device_at(ordinal);
  if (attribute_of(device, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) == 0)
    return "it has no virtual memory management: ";
  if (attribute_of(device, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED) == 0)
    return "it cannot export memory as a descriptor: ";
  return "";
}

}  // namespace
}  // namespace cuda

std::unique_ptr<Provider> cuda_provider(const DeviceInfo& gpu) {
  try {
    return cuda::best_provider(gpu.ordinal);
  } catch (const Error& error) {
    fail(Code::unsupported, gpu.uuid, " cannot share memory: ", cuda::likely_reason(gpu.ordinal), error.what());
  }
}

}  // namespace tensord::memory
