#pragma once

#include "memory/cuda/gpu.hpp"
#include "memory/provider.hpp"

namespace tensord::memory {

const PoolKind& cuda_pools();

// Segments on one GPU, through the driver's virtual memory API. It makes no context, and so cannot touch their bytes.
// Throws `unsupported` unless one granule can be made and exported.
std::unique_ptr<Provider> cuda_provider(const DeviceInfo& gpu);

}  // namespace tensord::memory
