#include "session/pool_directory.hpp"

#include "buffers/placement.hpp"
#include "shared/ledger.hpp"

namespace tensord::detail {

PoolDirectory::PoolDirectory(std::vector<wire::Pool> pools) { publish(std::move(pools)); }

void PoolDirectory::publish(std::vector<wire::Pool> pools) {
  if (pools.size() > shared::kMaxPools) pools.resize(shared::kMaxPools);
  if (!lists_.empty() && pools == lists_.front()) return;
  current_ = &lists_.emplace_front(std::move(pools));
  default_pool_ = preferred_pool(lists_.front(), Memory::shm);
}

}  // namespace tensord::detail
