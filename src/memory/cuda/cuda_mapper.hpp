#pragma once

#include "memory/device.hpp"

namespace tensord::memory {

const DeviceMapper& cuda_mapper();

}  // namespace tensord::memory
