#pragma once

#include "broker/state/state.hpp"
#include "daemon/disk/disk_folder.hpp"
#include "daemon/memory/segment_store.hpp"

// Between the broker's state and what a disk's threads work with. Those that take segments throw if one was lost in a
// restart.
namespace tensord::daemon {

Extent extent_of(const broker::State& state, const SegmentStore& segments, broker::BufferId buffer);
DiskChange disk_change_of(const broker::State& state, const SegmentStore& segments, const broker::Change& change);
// They count as used in the order of the rows, and before anything in memory. `before` rows have come already.
std::vector<broker::CopySet> copies_of(std::vector<CatalogueRow> rows, std::uint64_t before);

}  // namespace tensord::daemon
