#include "base/fail.hpp"
#include "memory/cuda/cuda_provider.hpp"

namespace tensord::memory {
namespace {

class CudaPools final : public PoolKind, private PoolDriver {
 public:
  [[nodiscard]] Memory memory() const override { return Memory::cuda; }
  [[nodiscard]] const PoolDriver* driver() const override { return this; }

  [[nodiscard]] std::unique_ptr<Provider> provider(const PoolOptions& options) const override {
    return cuda_provider(cuda::find_gpu(options.device));
  }

  [[nodiscard]] Survey survey() const override {
    Survey survey;
    std::vector<DeviceInfo> gpus;
    try {
      gpus = cuda::visible_gpus();
    } catch (const Error& error) {
      if (cuda::has_failed_to_start()) survey.driver_fault = error.what();
    }
    for (const DeviceInfo& gpu : gpus) {
      try {
        cuda_provider(gpu);
        survey.working.push_back({cat("cuda", gpu.ordinal), {.device = gpu.uuid}});
      } catch (const Error& error) {
        survey.broken.emplace_back(error.what());
      }
    }
    return survey;
  }

 private:
  [[nodiscard]] bool is_installed() const override { return cuda::is_installed(); }
  [[nodiscard]] Traits common_traits() const override { return kCudaTraits; }

  [[nodiscard]] const DeviceInfo& find_device(const std::string& name) const override {
    return name.starts_with("cuda:") ? cuda::find_gpu(std::stoi(name.substr(name.find(':') + 1)))
                                     : cuda::find_gpu(name);
  }
};

}  // namespace

const PoolKind& cuda_pools() {
  static constexpr CudaPools kKind;
  return kKind;
}

}  // namespace tensord::memory
