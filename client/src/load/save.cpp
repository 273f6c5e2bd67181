#include "formats/save.hpp"

#include <deque>

#include "devices/device_copy.hpp"

namespace tensord {

void save(const Value& value, const std::string& path) {
  const Bundle bundle = value.is_bundle() ? value.bundle() : Bundle{{"", value.tensor()}};
  std::vector<formats::TensorToSave> tensors;
  std::deque<detail::CpuAccess> reading;
  detail::TensorState on_host;
  for (const auto& [key, tensor] : bundle) {
    const detail::TensorState& state = detail::state_of(tensor);
    if (state.storage->device() != nullptr) {
      // One at a time: the host may have less memory than the GPU.
      tensors.push_back({key, nullptr, Layout(tensor.dtype(), tensor.shape()), [&on_host, &state] {
                           on_host = {};
                           on_host = downloaded(state);
                           return on_host.storage->data();
                         }});
      continue;
    }
    reading.emplace_back(*state.storage, false);
    tensors.push_back({key, state.storage->data(), state.layout});
  }
  formats::save(path, tensors, value.is_bundle(), value.meta());
}

}  // namespace tensord
