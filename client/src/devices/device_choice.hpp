#pragma once

#include <tensord/options.hpp>

#include "buffers/storage.hpp"
#include "memory/device.hpp"
#include "wire/messages.hpp"

// Which device a Placement means. Its number is this process's own, and pools name theirs by UUID.
namespace tensord::detail {

// The kind that a name such as "cuda" or "cuda:1" belongs to, or null for "cpu" and for no name. Throws for any other.
const memory::DeviceMapper* kind_of_device(std::string_view name);

// Whether the placement names this device, or none in particular.
bool allows_device(const Placement& placement, std::string_view uuid);

// The first writable pool on the device that is asked for or, if none is, on the stream's or the calling thread's
// device, else on any that this process sees.
std::uint32_t device_pool(const memory::DeviceMapper& kind, const std::vector<wire::Pool>& pools,
                          const Placement& placement);

// "cpu", or a name such as "cuda:0".
std::string device_of(const Storage& storage);

// The placement, on the source's device unless it says otherwise.
Placement on_device_of(const Storage& source, Placement placement);

// Whether it is a pool on a device that the daemon has not found, or not yet.
[[nodiscard]] bool lacks_device(const wire::Pool& pool);

}  // namespace tensord::detail
