#include "daemon/memory/memory_monitor.hpp"

#include "shared/control.hpp"

namespace tensord::daemon {
namespace {

// About how much of the daemon's memory, outside the segments, a record takes.
std::uint64_t growth(const broker::Record& record) {
  if (const auto* set = std::get_if<broker::NameSet>(&record)) return stored_size(set->entry.value, set->name.size());
  if (const auto* set = std::get_if<broker::CopySet>(&record)) return stored_size(set->entry, set->name.size());
  if (const auto* added = std::get_if<broker::TicketAdded>(&record)) return stored_size(added->entry.value, 0);
  if (const auto* set = std::get_if<broker::GradientSet>(&record)) return stored_size(set->value, 0);
  return std::holds_alternative<broker::BufferAdded>(record) ? 3 * sizeof(shared::ControlCell) : 0;
}

std::uint64_t heap_needed_for(const broker::State& state) {
  constexpr std::uint64_t kPerBuffer = 256;
  constexpr std::uint64_t kPerClient = 4 * kKiB;
  std::uint64_t bytes = state.buffers.size() * kPerBuffer + state.clients.size() * kPerClient;
  for (const auto& [user, stored] : state.stored_bytes) bytes += stored;
  return bytes;
}

}  // namespace

MemoryMonitor::MemoryMonitor(EventLoop& loop, broker::Broker& broker, const SegmentStore& segments, Nanos linger)
    : broker_(broker), segments_(segments), linger_(linger), next_trim_(loop, [this] { trim_heap(); }) {
  merge_freed_blocks_at_once();
}

void MemoryMonitor::after_event(const std::vector<broker::Record>& records) {
  for (const broker::Record& record : records) grown_since_check_ += growth(record);
  if (grown_since_check_ >= kMiB) check();
  if (next_trim_.instant() == kNever) next_trim_.set(later_by(monotonic_now(), linger_));
}

void MemoryMonitor::check() {
  grown_since_check_ = 0;
  enlarge_heap_pages();
  std::string shortage = segments_.memory_shortage();
  is_short_ = !shortage.empty();
  broker_.set_memory_shortage(std::move(shortage));
}

void MemoryMonitor::trim_heap() {
  const std::uint64_t needed = heap_needed_for(broker_.state());
  if (!heap_.is_due(needed)) return;
  broker_.shrink_tables();
  heap_.trim(needed);
}

}  // namespace tensord::daemon
