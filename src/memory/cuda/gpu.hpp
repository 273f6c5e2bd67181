#pragma once

#include "memory/device.hpp"

// CUDA, without its header. The functions here start the driver when they are first called. They throw `unsupported`,
// with the reason, where there is no driver or GPU, and in a build that leaves CUDA out. A Stream is a CUstream of a
// GPU's primary context.
namespace tensord::memory::cuda {

// Neither of these starts it. The second is not true of a driver that merely finds no GPU.
bool is_installed();
bool has_failed_to_start();

const std::vector<DeviceInfo>& visible_gpus();
const DeviceInfo& find_gpu(int ordinal);
const DeviceInfo& find_gpu(std::string_view uuid);

// Whether this process was forked from one that had started the driver. It must then leave everything of CUDA alone.
bool inherited() noexcept;

// It lasts as long as the process: letting go of a primary context could reset it under other libraries.
Device& open_gpu(const DeviceInfo& info);

// The GPU of a stream. For a default stream it is that of the calling thread's context, or null if there is none.
const DeviceInfo* gpu_of_stream(Stream stream);

}  // namespace tensord::memory::cuda
