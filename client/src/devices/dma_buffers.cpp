// DMA-BUF descriptors, out to devices and in from them.

#include <algorithm>

#include "buffers/placement.hpp"
#include "devices/import_watcher.hpp"
#include "memory/dma/dma_buf.hpp"
#include "memory/dma/dma_mapper.hpp"
#include "session/client_state.hpp"
#include "tensors/tensor_access.hpp"
#include "wire/failure.hpp"

namespace tensord {
namespace {

using detail::Session;

std::uint32_t pool_for_import(const Session& session, const std::string& name) {
  const auto& pools = session.pools();
  const std::uint32_t preferred = detail::preferred_pool(pools, Memory::dma);
  if (name.empty() && preferred != Session::kNoPool) return preferred;
  // The daemon says what is wrong with a pool of another kind, or with the user's rights.
  const auto found = std::ranges::find_if(pools, [&](const wire::Pool& pool) {
    return name.empty() ? static_cast<Memory>(pool.memory) == Memory::dma : pool.name == name;
  });
  if (found != pools.end()) return found - pools.begin();
  if (!name.empty()) throw wire::no_such_pool(name);
  fail(Code::unsupported,
       "the daemon has no pool of dma memory to import into; give it one with memory = \"dma\" and, if it can open no "
       "heap, heap = \"none\"");
}

}  // namespace

int Tensor::export_dma_buf() const {
  const detail::Storage& storage = *detail::state_of(*this).storage;
  if (storage.memory() != Memory::dma) {
    fail(Code::unsupported, "the tensor is in ", to_string(storage.memory()),
         " memory, which has no DMA-BUF; allocate it in dma memory, or move it there with to()");
  }
  return memory::export_dma_buf(*storage.device_mapping()).release();
}

Tensor Client::import_dma_buf(int descriptor, ImportOptions options) const {
  Session& session = detail::ClientState::of(*this).session();
  const std::uint32_t pool = pool_for_import(session, options.pool);
  const memory::DmaBufFacts facts = memory::inspect_dma_buf(descriptor);
  if (options.shape.empty()) options.shape = {static_cast<std::int64_t>(facts.size * 8 / bits_of(options.dtype))};
  Layout layout(options.dtype, options.shape);
  layout.require_within(facts.size);

  std::optional<detail::ImportWatcher::Lease> watcher;
  if (options.on_release) watcher.emplace(session);
  detail::Response response =
      session.call(wire::Import{pool, facts.size, facts.writable, watcher ? watcher->secret() : ""}, {&descriptor, 1});
  const wire::Grant grant = response.as<wire::Grant>();
  detail::StorageRef storage = std::move(session.adopt({&grant, 1}, response).front());
  memory::note_device_use(*storage->device_mapping());
  pool_storage_in(*storage).mark_left_process();
  if (watcher) watcher->watch(grant.segment, std::move(options.on_release));
  return detail::make_tensor({std::move(storage), std::move(layout)});
}

}  // namespace tensord
