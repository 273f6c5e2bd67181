#pragma once

#include <array>

#include "memory/device.hpp"

// The kinds of memory that a client can map. A further kind is a folder beside shm/, dma/ and cuda/, and one entry
// here.
namespace tensord::memory {

// Throws `unsupported` for a kind that this build cannot map.
const Mapper& mapper_for(Memory memory);
// Null unless it is a kind that lies on devices.
const DeviceMapper* devices_for(Memory memory);
// All such kinds.
std::array<const DeviceMapper*, 1> device_kinds();
// The kind whose streams and page locks serve host memory.
const DeviceMapper& host_device_kind();

// For tests, which stand a device in for a kind of memory. Call it before the first client connects.
void install_mapper(Memory memory, const Mapper& (*mapper)());

}  // namespace tensord::memory
