#include "memory/providers.hpp"

#include "base/fail.hpp"
#include "memory/cuda/cuda_provider.hpp"
#include "memory/dma/dma_provider.hpp"
#include "memory/shm/shm_provider.hpp"

namespace tensord::memory {

std::array<const PoolKind*, 3> pool_kinds() { return {&shm_pools(), &dma_pools(), &cuda_pools()}; }

const PoolKind& pool_kind(Memory memory) {
  for (const PoolKind* kind : pool_kinds()) {
    if (kind->memory() == memory) return *kind;
  }
  fail(Code::unsupported, "this daemon has no ", to_string(memory), " memory");
}

}  // namespace tensord::memory
