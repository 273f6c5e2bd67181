// Takes the place of the other sources here in a build with TENSORD_CUDA=OFF.

#include "base/fail.hpp"
#include "memory/cuda/cuda_provider.hpp"

namespace tensord::memory {
namespace {

[[noreturn]] void fail_absent() {
  fail(Code::unsupported, "this build of tensord has no cuda memory; build it without TENSORD_CUDA=OFF");
}

}  // namespace

std::unique_ptr<Provider> cuda_provider(const DeviceInfo& /*gpu*/) { fail_absent(); }

bool cuda::is_installed() { return false; }
bool cuda::has_failed_to_start() { return false; }
const std::vector<DeviceInfo>& cuda::visible_gpus() { fail_absent(); }
const DeviceInfo& cuda::find_gpu(int /*ordinal*/) { fail_absent(); }
const DeviceInfo& cuda::find_gpu(std::string_view /*uuid*/) { fail_absent(); }
Device& cuda::open_gpu(const DeviceInfo& /*info*/) { fail_absent(); }
const DeviceInfo* cuda::gpu_of_stream(Stream /*stream*/) { fail_absent(); }
bool cuda::inherited() noexcept { return false; }

}  // namespace tensord::memory
