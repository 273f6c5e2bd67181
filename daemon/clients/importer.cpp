#include "daemon/clients/importer.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "daemon/common/log.hpp"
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

// The segment that the request's answer grants, if this event has added it. A retry is granted the earlier one again.
std::optional<broker::SegmentId> new_segment_for(broker::ClientId client, broker::RequestId request,
                                                 const broker::Output& output) {
  for (const broker::Answer& answer : output.answers) {
    const auto* grant = std::get_if<wire::Grant>(&answer.result);
    if (answer.client != client || answer.request != request || grant == nullptr) continue;
    const auto adds_it = [&](const broker::Record& record) {
      const auto* added = std::get_if<broker::SegmentAdded>(&record);
      return added != nullptr && added->segment == grant->segment;
    };
    if (std::ranges::any_of(output.records, adds_it)) return grant->segment;
  }
  return std::nullopt;
}

}  // namespace

void Importer::import(Connection& connection, wire::Request request, std::vector<Fd>& descriptors) {
  const wire::Import import = std::get<wire::Import>(request.call);
  try {
    if (import.pool >= pools_.size() || pools_[import.pool].config().memory != Memory::dma)
      fail(Code::invalid_argument, "a DMA-BUF can be imported only into a pool of dma memory");
    require_as_described(import, descriptors);
  } catch (const Error& error) {
    return connection.send({.id = request.id, .result = wire::failure_of(error)});
  }

  const broker::RequestId id = request.id;
  broker_.handle(connection.client, std::move(request), monotonic_now());
  const std::optional<broker::SegmentId> segment = new_segment_for(connection.client, id, broker_.output());
  if (!segment) return;
  try {
    // Before the journal names it, so that a successor finds it.
    supervisor_.keep(Kept::segment, *segment, descriptors.front().get());
  } catch (const Error& error) {
    log::warning("an imported buffer would not survive a restart: ", error.what());
  }
  segments_.adopt(*segment, *pools_[import.pool].provider(), std::move(descriptors.front()), import.size);
}

}  // namespace tensord::daemon
