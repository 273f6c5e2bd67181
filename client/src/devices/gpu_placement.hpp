#pragma once

#include <tensord/options.hpp>

#include "buffers/storage.hpp"
#include "wire/messages.hpp"

// Which GPU a Placement means. Its number is this process's own, and pools name theirs by UUID.
namespace tensord::detail {

// Whether the placement names this GPU, or none in particular.
bool allows_gpu(const Placement& placement, std::string_view uuid);

// The first writable pool on the GPU that is asked for or, if none is, on the stream's or the calling thread's GPU,
// else on any that this process sees.
std::uint32_t gpu_pool(const std::vector<wire::Pool>& pools, const Placement& placement);

// "cpu" or "cuda:N".
std::string device_of(const Storage& storage);

// The placement, on the source's GPU unless it says otherwise.
Placement on_device_of(const Storage& source, Placement placement);

}  // namespace tensord::detail
