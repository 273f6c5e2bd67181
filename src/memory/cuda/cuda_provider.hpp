#pragma once

#include "memory/cuda/gpu.hpp"
#include "memory/provider.hpp"

namespace tensord::memory {

const PoolKind& cuda_pools();

// All but the granules, which are each GPU's own.
inline constexpr Traits kCudaTraits{.zeroed_by_system = false,
                                    .read_only_descriptor = false,
                                    .reusable_after_writer_death = false,
                                    .discardable = false,
                                    .through_driver = true};

// Segments on one GPU, through the driver's virtual memory API. It makes no context, and so cannot touch their bytes.
// Throws `unsupported` unless one granule can be made and exported.
std::unique_ptr<Provider> cuda_provider(const DeviceInfo& gpu);

}  // namespace tensord::memory
