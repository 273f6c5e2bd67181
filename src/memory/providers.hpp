#pragma once

#include <tensord/memory.hpp>

#include <array>

#include "memory/provider.hpp"

// The kinds of memory that a daemon can have pools of. A further kind is a folder beside shm/, dma/ and cuda/, one
// entry here, and one in mappers.hpp.
namespace tensord::memory {

// In the order in which a daemon without a config makes their pools.
std::array<const PoolKind*, 3> pool_kinds();
// Throws `unsupported` for one that this build does not know.
const PoolKind& pool_kind(Memory memory);

}  // namespace tensord::memory
