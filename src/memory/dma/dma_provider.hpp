#pragma once

#include <vector>

#include "memory/provider.hpp"

namespace tensord::memory {

const PoolKind& dma_pools();

// Besides these two, a heap is the name of a device in /dev/dma_heap.
inline constexpr std::string_view kUdmabuf = "udmabuf";
// For a pool that holds only imported buffers.
inline constexpr std::string_view kNoHeap = "none";

// The heaps whose buffers this process can allocate and map, best first: CMA, system, any others, udmabuf.
std::vector<std::string> working_dma_heaps();

// One DMA-BUF for each segment, from this heap or, if it is empty, the best. Throws what is missing if there is none.
std::unique_ptr<Provider> dma_provider(const std::string& heap);

}  // namespace tensord::memory
