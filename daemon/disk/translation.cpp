#include "daemon/disk/translation.hpp"

#include "daemon/disk/wall_time.hpp"

namespace tensord::daemon {

Extent extent_of(const broker::State& state, const SegmentStore& segments, broker::BufferId buffer) {
  const broker::Buffer& found = state.buffers.at(buffer);
  return {segments.share(found.place.segment), found.place.offset, found.length};
}

DiskChange disk_change_of(const broker::State& state, const SegmentStore& segments, const broker::Change& change) {
  const WallTime time;
  DiskChange translated{.durable = change.kind != broker::Change::Kind::spill};
  for (const broker::ChangeItem& item : change.items) {
    if (item.erases != 0) translated.erased.push_back(item.erases);
    if (!item.writes || !item.entry) continue;
    const broker::Name& name = *item.entry;
    translated.rows.push_back({name.revision, item.name, name.value.owner, name.persistent, time.of_past(name.since),
                               time.of_deadline(name.expiry), lengths_of(state, name.value), name.value.content});
    std::vector<Extent>& parts = translated.values.emplace_back();
    for (const broker::Part& part : name.value.parts) parts.push_back(extent_of(state, segments, part.buffer));
  }
  return translated;
}

std::vector<broker::CopySet> copies_of(std::vector<CatalogueRow> rows, std::uint64_t before) {
  const WallTime time;
  std::vector<broker::CopySet> copies;
  copies.reserve(rows.size());
  for (CatalogueRow& row : rows) {
    copies.push_back({std::move(row.name),
                      {.revision = row.revision,
                       .owner = row.owner,
                       .lengths = std::move(row.lengths),
                       .content = std::move(row.content),
                       .since = time.past(row.put_at),
                       .expiry = time.deadline(row.expires_at),
                       .persistent = row.persistent,
                       .used = ++before}});
  }
  return copies;
}

}  // namespace tensord::daemon
