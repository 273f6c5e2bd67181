#include "devices/gpu_placement.hpp"

#include <algorithm>
#include <charconv>

#include "base/fail.hpp"
#include "memory/cuda/gpu.hpp"

namespace tensord::detail {
namespace {

namespace cuda = memory::cuda;

const cuda::GpuInfo* numbered_gpu(const Placement& placement) {
  constexpr std::string_view kPrefix = "cuda:";
  const std::string& device = placement.device;
  if (!device.starts_with(kPrefix)) return nullptr;
  int ordinal = INT32_MAX;
  std::from_chars(device.data() + kPrefix.size(), device.data() + device.size(), ordinal);
  return &cuda::find_gpu(ordinal);
}

bool is_on_gpu(const wire::Pool& pool) { return static_cast<Memory>(pool.memory) == Memory::cuda; }

[[noreturn]] void fail_without_gpu_pools() {
  std::string why = "its config has none, or it found no GPU that works";
  try {
    cuda::visible_gpus();
  } catch (const Error& error) {
    why = error.what();
  }
  fail(Code::unsupported, "the daemon has no pool of cuda memory: ", why);
}

}  // namespace

bool allows_gpu(const Placement& placement, std::string_view uuid) {
  const cuda::GpuInfo* asked = numbered_gpu(placement);
  return asked == nullptr || asked->uuid == uuid;
}

std::uint32_t gpu_pool(const std::vector<wire::Pool>& pools, const Placement& placement) {
  if (std::ranges::none_of(pools, is_on_gpu)) fail_without_gpu_pools();
  const std::vector<cuda::GpuInfo>& visible = cuda::visible_gpus();
  const cuda::GpuInfo* asked = numbered_gpu(placement);
  if (asked == nullptr && visible.size() > 1) asked = cuda::gpu_of_stream(placement.stream);
  const std::span<const cuda::GpuInfo> gpus = asked != nullptr ? std::span(asked, 1) : std::span(visible);
  // For a pool that is not writable, the daemon says which right is missing.
  for (const bool writable : {true, false}) {
    for (const cuda::GpuInfo& gpu : gpus) {
      const auto pool = std::ranges::find_if(
          pools, [&](const wire::Pool& any) { return any.writable == writable && any.device == gpu.uuid; });
      if (pool != pools.end()) return pool - pools.begin();
    }
  }
  fail(Code::unsupported, "the daemon has no pool on cuda:", gpus.front().ordinal, ", which is ", gpus.front().uuid,
       "; add one to its config, or use another GPU");
}

std::string device_of(const Storage& storage) {
  return storage.gpu() != nullptr ? cat("cuda:", storage.gpu()->info().ordinal) : "cpu";
}

Placement on_device_of(const Storage& source, Placement placement) {
  const bool open = placement.pool.empty() && placement.memory.value_or(Memory::cuda) == Memory::cuda &&
                    (placement.device.empty() || placement.device == "cuda");
  if (open && source.gpu() != nullptr) placement.device = device_of(source);
  return placement;
}

}  // namespace tensord::detail
