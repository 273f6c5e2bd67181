// DMA-BUFs that clients bring.

#include "base/text.hpp"
#include "daemon/common/log.hpp"
#include "daemon/server.hpp"
#include "memory/dma/dma_buf.hpp"
#include "wire/failure.hpp"

namespace tensord::daemon {
namespace {

void require_as_described(const wire::Import& import, const std::vector<Fd>& descriptors) {
  if (descriptors.size() != 1) fail(Code::invalid_argument, "an Import must carry one descriptor");
  const memory::DmaBufFacts facts = memory::inspect_dma_buf(descriptors.front().get());
  if (facts.size != import.size || (import.writable && !facts.writable))
    fail(Code::invalid_argument, "the DMA-BUF does not have the size or the access that the Import states");
}

}  // namespace

void Server::import(Connection& connection, wire::Request request, std::vector<Fd>& descriptors) {
  const wire::Import import = std::get<wire::Import>(request.call);
  try {
    if (import.pool >= pools_.size() || pools_[import.pool].config().memory != Memory::dma)
      fail(Code::invalid_argument, "a DMA-BUF can be imported only into a pool of dma memory");
    require_as_described(import, descriptors);
  } catch (const Error& error) {
    return connection.send({.id = request.id, .result = wire::failure_of(error)});
  }

  const std::uint64_t last_id = broker_.state().last_id;
  broker_.handle(connection.client, std::move(request), monotonic_now());
  // No other segment is committed in the event that adds it. There is none after a refusal or for a retry.
  const auto& segments = broker_.state().segments;
  for (auto added = segments.upper_bound(last_id); added != segments.end(); ++added) {
    if (!added->second.committed) continue;
    try {
      // Before the journal names it, so that a successor finds it.
      supervisor_.keep(Kept::segment, added->first, descriptors.front().get());
    } catch (const Error& error) {
      log::warning("an imported buffer would not survive a restart: ", error.what());
    }
    return segments_.adopt(added->first, pools_[import.pool].provider().adopt(std::move(descriptors.front())),
                           import.size);
  }
}

}  // namespace tensord::daemon
