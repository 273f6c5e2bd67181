#pragma once

#include <string>

#include "memory/cuda/api.hpp"

// libcuda.so.1, loaded on first use so that the same binaries run where there is none.
namespace tensord::memory::cuda {

// Starts the driver on first use. Throws `unsupported`, with the reason, if there is none that this process can use.
const Driver& driver();

// Throws `out_of_memory`, `unsupported` or `system` unless the result is a success.
void check(CUresult result, const char* function);

#define TENSORD_CUDA(function, ...) check(driver().function(__VA_ARGS__), #function)

CUdevice device_at(int ordinal);
int attribute_of(CUdevice device, CUenum attribute);
// Those of all memory in pools.
CUmemAllocationProp allocation_properties(int ordinal);
std::size_t granularity_of(int ordinal);

}  // namespace tensord::memory::cuda
