#include "memory/cuda/cuda_mapper.hpp"

#include "memory/cuda/gpu.hpp"

namespace tensord::memory {
namespace {

constexpr std::int32_t kDlpackCuda = 2;
constexpr std::int32_t kDlpackManaged = 13;

class CudaMapper final : public DeviceMapper {
 public:
  [[nodiscard]] Memory memory() const override { return Memory::cuda; }
  [[nodiscard]] std::int32_t dlpack_type() const override { return kDlpackCuda; }
  [[nodiscard]] bool takes_dlpack_type(std::int32_t type) const override {
    return type == kDlpackCuda || type == kDlpackManaged;
  }

  [[nodiscard]] const std::vector<DeviceInfo>& visible() const override { return cuda::visible_gpus(); }
  [[nodiscard]] const DeviceInfo& find(int ordinal) const override { return cuda::find_gpu(ordinal); }
  [[nodiscard]] const DeviceInfo& find(std::string_view uuid) const override { return cuda::find_gpu(uuid); }
  [[nodiscard]] const DeviceInfo* device_of(Stream stream) const override { return cuda::gpu_of_stream(stream); }
  [[nodiscard]] Device& open(const DeviceInfo& info) const override { return cuda::open_gpu(info); }
  [[nodiscard]] bool inherited() const noexcept override { return cuda::inherited(); }
};

}  // namespace

const DeviceMapper& cuda_mapper() {
  static constexpr CudaMapper kMapper;
  return kMapper;
}

}  // namespace tensord::memory
