#include "memory/cuda/mappings.hpp"

#include <algorithm>

#include "base/at_exit.hpp"

namespace tensord::memory::cuda {
namespace {

// It outlives the fences of its buffers, because unmapping does not wait for queued work.
class CudaMapping final : public Mapping {
 public:
  CudaMapping(CUcontext context, Device& gpu, std::uint64_t size, std::size_t granularity)
      : context_(context), gpu_(gpu), size_(size) {
    TENSORD_CUDA(cuMemAddressReserve, &address_, size, granularity, 0, 0);
  }
  CudaMapping(const CudaMapping&) = delete;
  CudaMapping& operator=(const CudaMapping&) = delete;
  ~CudaMapping() override {
    clean_up(context_, [this](const Driver& cu) {
      if (mapped_) cu.cuMemUnmap(address_, size_);
      cu.cuMemAddressFree(address_, size_);
    });
  }

  void map(CUmemGenericAllocationHandle handle, const CUmemAccessDesc& access) {
    TENSORD_CUDA(cuMemMap, address_, size_, 0, handle, 0);
    mapped_ = true;
    TENSORD_CUDA(cuMemSetAccess, address_, size_, &access, 1);
    open_to_peers(access);
  }

  [[nodiscard]] std::byte* data() const override { return reinterpret_cast<std::byte*>(address_); }
  [[nodiscard]] Device* device() const override { return &gpu_; }
  [[nodiscard]] bool is_open_to(const Device& peer) const override {
    return std::ranges::count(peers_, peer.info().ordinal) != 0;
  }

 private:
  // torch runs some copies between two GPUs on the one that has no access by default, which would be a fault.
  void open_to_peers(CUmemAccessDesc access) {
    const int own = access.location.id;
    for (const DeviceInfo& peer : visible_gpus()) {
      int is_peer = 0;
      if (peer.ordinal != own) TENSORD_CUDA(cuDeviceCanAccessPeer, &is_peer, device_at(peer.ordinal), device_at(own));
      access.location.id = peer.ordinal;
      // A system may allow only so many peers.
      if (is_peer != 0 && driver().cuMemSetAccess(address_, size_, &access, 1) == CUDA_SUCCESS)
        peers_.push_back(peer.ordinal);
    }
  }

  CUcontext context_;
  Device& gpu_;
  std::uint64_t size_;
  CUdeviceptr address_ = 0;
  bool mapped_ = false;
  std::vector<int> peers_;
};

class Registration final : public PageLock {
 public:
  Registration(CUcontext context, std::byte* mapping) : context_(context), mapping_(mapping) {}
  Registration(const Registration&) = delete;
  Registration& operator=(const Registration&) = delete;
  ~Registration() override {
    clean_up(context_, [this](const Driver& cu) { cu.cuMemHostUnregister(mapping_); });
  }

 private:
  CUcontext context_;
  std::byte* mapping_;
};

}  // namespace

std::unique_ptr<Mapping> map_segment(CUcontext context, Device& gpu, Fd segment, std::uint64_t size, bool writable) {
  const int ordinal = gpu.info().ordinal;
  CUmemGenericAllocationHandle handle = 0;
  // The descriptor goes by value, in the place of a pointer.
  TENSORD_CUDA(cuMemImportFromShareableHandle, &handle, reinterpret_cast<void*>(std::intptr_t{segment.get()}),
               CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  const AtExit release([&] { driver().cuMemRelease(handle); });
  auto mapping = std::make_unique<CudaMapping>(context, gpu, size, granularity_of(ordinal));
  mapping->map(handle, {allocation_properties(ordinal).location,
                        writable ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_READ});
  return mapping;
}

std::unique_ptr<PageLock> lock_pages(CUcontext context, std::byte* mapping, std::uint64_t size, bool writable) {
  const unsigned flags = CU_MEMHOSTREGISTER_PORTABLE | (writable ? 0 : CU_MEMHOSTREGISTER_READ_ONLY);
  if (driver().cuMemHostRegister_v2(mapping, size, flags) != CUDA_SUCCESS) return nullptr;
  return std::make_unique<Registration>(context, mapping);
}

}  // namespace tensord::memory::cuda
