#include "buffers/placement.hpp"

#include <algorithm>
#include <cstring>

#include "base/text.hpp"
#include "buffers/local_storage.hpp"
#include "connection/time_limit.hpp"
#include "devices/device_choice.hpp"
#include "devices/device_copy.hpp"
#include "memory/mappers.hpp"
#include "session/client_state.hpp"
#include "tensors/tensor_access.hpp"
#include "wire/failure.hpp"

namespace tensord::detail {
namespace {

Memory memory_of(const wire::Pool& pool) { return static_cast<Memory>(pool.memory); }

// The kind that the memory and the device ask for between them, if any.
std::optional<Memory> kind_asked(const Placement& placement) {
  if (placement.device.empty()) return placement.memory;
  const memory::DeviceMapper* named = kind_of_device(placement.device);
  if (named != nullptr && placement.memory.value_or(Memory::auto_) == Memory::auto_) return named->memory();
  if (placement.memory && named != memory::devices_for(*placement.memory)) {
    fail(Code::invalid_argument, "device ", placement.device, " has no ", to_string(*placement.memory),
         " memory; give only one of the two");
  }
  return placement.memory;
}

bool suits(Memory memory, const Placement& placement) {
  const std::optional<Memory> kind = kind_asked(placement);
  if (kind.value_or(Memory::auto_) != Memory::auto_) return memory == kind;
  return (!kind && placement.device.empty()) || memory::devices_for(memory) == nullptr;
}

bool suits(const Storage& storage, const Placement& placement) {
  const memory::Device* device = storage.device();
  if (device == nullptr) return suits(storage.memory(), placement);
  return suits(device->kind().memory(), placement) && allows_device(placement, device->info().uuid);
}

std::uint32_t named_pool(Session& session, const Placement& placement) {
  std::span<const wire::Pool> pools = session.pools();
  auto pool = std::ranges::find(pools, placement.pool, &wire::Pool::name);
  // A daemon serves before its GPU driver has started, so a pool that seems to be missing may still come.
  if (pool == pools.end() || lacks_device(*pool)) {
    session.await_pools();
    pools = session.pools();
    pool = std::ranges::find(pools, placement.pool, &wire::Pool::name);
  }
  if (pool == pools.end()) throw wire::no_such_pool(placement.pool);
  if (!suits(memory_of(*pool), placement)) {
    fail(Code::invalid_argument, "pool ", quote(pool->name), " has ", to_string(memory_of(*pool)),
         " memory, not what was asked for");
  }
  if (!lacks_device(*pool) && !allows_device(placement, pool->device)) {
    fail(Code::invalid_argument, "pool ", quote(pool->name), " is on ", printable(pool->device), ", which is not ",
         placement.device, " in this process; give only one of the two");
  }
  return pool - pools.begin();
}

std::uint32_t pool_of_kind(const Session& session, Memory memory) {
  const auto& pools = session.pools();
  if (const std::uint32_t pool = preferred_pool(pools, memory); pool != Session::kNoPool) return pool;
  // The daemon then says which right is missing.
  const auto pool =
      std::find_if(pools.begin(), pools.end(), [&](const wire::Pool& any) { return memory_of(any) == memory; });
  if (pool == pools.end()) {
    const std::string_view needs = memory::mapper_for(memory).requirement();
    fail(Code::unsupported, "the daemon has no pool of ", to_string(memory), " memory",
         needs.empty() ? "" : ", which needs ", needs, "; tensorctl pools lists what it has");
  }
  return pool - pools.begin();
}

std::uint32_t awaited_device_pool(Session& session, const memory::DeviceMapper& kind, const Placement& placement) {
  try {
    return device_pool(kind, session.pools(), placement);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a task cannot wait inside this block.
  }
  session.await_pools();
  const std::vector<wire::Pool>& pools = session.pools();
  try {
    return device_pool(kind, pools, placement);
  } catch (const Error&) {
    // The daemon then says what is wrong with it.
    const auto faulty =
        std::ranges::find_if(pools, [](const wire::Pool& pool) { return pool.writable && lacks_device(pool); });
    if (faulty == pools.end()) throw;
    return faulty - pools.begin();
  }
}

StorageRef allocate_in(Session& session, std::uint32_t pool, Seconds timeout, Stream stream, std::uint64_t length,
                       Fill fill) {
  bool zeroed = false;
  StorageRef storage = session.allocate(pool, length, from_seconds(timeout.count()), &zeroed);
  if (storage->device() != nullptr) {
    set_own_stream(*storage, stream);
    if (fill == Fill::zeros) zero_on_device(*storage);
  } else if (fill == Fill::zeros && !zeroed) {
    const CpuAccess access(*storage, true);
    std::memset(storage->data(), 0, length);
  }
  return storage;
}

// Whether `auto` goes on to the next kind after this.
bool is_shortage(const Error& error) {
  const Code code = error.code();
  return code == Code::out_of_memory || code == Code::unsupported || code == Code::permission_denied ||
         code == Code::unavailable;
}

}  // namespace

std::uint32_t preferred_pool(const std::vector<wire::Pool>& pools, Memory memory) {
  std::uint32_t preferred = Session::kNoPool;
  for (std::uint32_t pool = pools.size(); pool-- > 0;) {
    if (!pools[pool].writable || memory_of(pools[pool]) != memory) continue;
    preferred = pool;
    if (pools[pool].name == "default") break;
  }
  return preferred;
}

Home::Home(ClientState& client) : client_(client.shared_from_this()) {}

Home::Home(Storage& storage) {
  if (const PoolStorage* pooled = as_pool_storage(storage)) {
    client_ = pooled->session().owner();
    if (!client_ || !pooled->session().gone()) session_ = &pooled->session();
  } else {
    client_ = as_local_storage(storage)->origin().lock();
  }
}

Session& Home::session() const {
  if (session_ != nullptr && (!client_ || !session_->connection().found_lost() || !session_->gone())) return *session_;
  return (client_ ? *client_ : ClientState::of_process()).session();
}

Session& Home::session_for_cache() const {
  return session_ != nullptr ? *session_ : (client_ ? *client_ : ClientState::of_process()).session_for_cache();
}

StorageRef allocate_shared(Session& session, const Placement& placement, std::uint64_t length, Fill fill) {
  const std::optional<Memory> kind = kind_asked(placement);
  if (kind == Memory::mem)
    fail(Code::invalid_argument, "mem is the process's own heap: it is in no pool and cannot be shared");
  const TimeLimit limit(placement.timeout);
  if (!placement.pool.empty())
    return allocate_in(session, named_pool(session, placement), placement.timeout, placement.stream, length, fill);
  if (const std::uint32_t dma = preferred_pool(session.pools(), Memory::dma);
      kind == Memory::auto_ && dma != Session::kNoPool) {
    try {
      return allocate_in(session, dma, Seconds(0), nullptr, length, fill);
    } catch (const Error& error) {
      if (!is_shortage(error)) throw;
    }
  }
  const Memory memory = !kind || kind == Memory::auto_ ? Memory::shm : *kind;
  const memory::DeviceMapper* devices = kind ? memory::devices_for(memory) : nullptr;
  const std::uint32_t pool =
      devices != nullptr ? awaited_device_pool(session, *devices, placement) : pool_of_kind(session, memory);
  return allocate_in(session, pool, placement.timeout, placement.stream, length, fill);
}

static StorageRef allocate_across_restart(const Home& home, const Placement& placement, std::uint64_t length,
                                          Fill fill) {
  Session& session = home.session_for_cache();
  const std::vector<wire::Pool>& pools = session.pools();
  std::optional<Error> failure;
  try {
    return allocate_shared(session, placement, length, fill);
  } catch (const Error& error) {
    failure.emplace(error);
  }
  if (!session.outdates(pools, *failure)) throw Error(*failure);
  return allocate_shared(home.session(), placement, length, fill);
}

StorageRef allocate(const Home& home, const Placement& placement, std::uint64_t length, Fill fill) {
  const std::optional<Memory> kind = kind_asked(placement);
  if (kind != Memory::mem || !placement.pool.empty()) {
    try {
      const TimeLimit limit(placement.timeout);
      return allocate_across_restart(home, placement, length, fill);
    } catch (const Error& error) {
      if (kind != Memory::auto_ || !placement.pool.empty() || !is_shortage(error)) throw;
    }
  }
  return LocalStorage::on_heap(length, fill == Fill::zeros, home.client());
}

bool satisfies(Storage& storage, const Placement& placement) {
  if (!suits(storage, placement)) return false;
  const PoolStorage* pooled = as_pool_storage(storage);
  return placement.pool.empty() ||
         (pooled != nullptr && pooled->session().pools()[pooled->pool()].name == placement.pool);
}

Placement near(Storage& source, Placement placement) {
  if (placement.memory == Memory::auto_ || !placement.pool.empty() || !suits(source, placement)) return placement;
  const PoolStorage* pooled = as_pool_storage(source);
  if (source.device() != nullptr &&
      (pooled == nullptr || pooled->session().gone() || !pooled->session().pools()[pooled->pool()].writable))
    return on_device_of(source, std::move(placement));
  if (pooled != nullptr && !pooled->session().gone()) {
    const auto& pools = pooled->session().pools();
    const std::uint32_t pool = pools[pooled->pool()].writable ? pooled->pool() : preferred_pool(pools, source.memory());
    if (pool != Session::kNoPool) placement.pool = pools[pool].name;
  }
  if (placement.pool.empty() && !kind_asked(placement)) placement.memory = Memory::mem;
  return placement;
}

Tensor copy_of(const Tensor& source, const Home& home, const Placement& placement) {
  const TensorState& from = state_of(source);
  TensorState to{.layout = from.image ? from.layout.at_offset(0) : Layout(from.layout.dtype(), from.layout.shape()),
                 .image = from.image};
  to.storage = allocate(home, from.storage->device() != nullptr ? on_device_of(*from.storage, placement) : placement,
                        to.image ? padded_size(to.image, to.layout) : to.layout.nbytes(), Fill::anything);
  copy_elements(to, from, placement.stream);
  return make_tensor(std::move(to));
}

}  // namespace tensord::detail
