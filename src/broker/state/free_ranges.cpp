#include "broker/state/free_ranges.hpp"

#include <algorithm>
#include <stdexcept>

#include "base/sizes.hpp"

namespace tensord::broker {

Range Range::aligned(std::uint64_t alignment) const {
  const std::uint64_t start = std::min((place.offset + alignment - 1) & ~(alignment - 1), end().offset);
  return {{place.segment, start}, end().offset - start};
}

Range Range::whole_pages() const {
  const std::uint64_t page = page_size();
  const Range rest = aligned(page);
  return {rest.place, rest.size & ~(page - 1)};
}

std::optional<Place> FreeRanges::find(std::uint64_t size, std::uint64_t alignment) const {
  // A tight one may start badly. After a few of those, it takes one that is large enough wherever it starts.
  constexpr int kMostTries = 8;
  auto gap = by_size_.lower_bound({size, {}});
  for (int tries = 1; gap != by_size_.end(); ++tries) {
    if (const Range usable = Range{gap->second, gap->first}.aligned(alignment); usable.size >= size)
      return usable.place;
    gap = tries < kMostTries ? std::next(gap) : by_size_.lower_bound({size + alignment, {}});
  }
  return std::nullopt;
}

std::optional<Range> FreeRanges::around(Place place) const {
  auto gap = by_place_.upper_bound(place);
  if (gap == by_place_.begin()) return std::nullopt;
  --gap;
  const Range range{gap->first, gap->second};
  return place < range.end() ? std::optional(range) : std::nullopt;
}

bool FreeRanges::overlaps(const Range& range) const {
  const auto after = by_place_.lower_bound(range.place);
  return (after != by_place_.end() && after->first < range.end()) || around(range.place);
}

std::vector<Range> FreeRanges::largest(std::size_t count) const {
  std::vector<Range> ranges;
  for (auto gap = by_size_.rbegin(); gap != by_size_.rend() && ranges.size() < count; ++gap)
    ranges.push_back({gap->second, gap->first});
  return ranges;
}

std::vector<Range> FreeRanges::largest_pages(std::uint64_t bytes, std::size_t count) const {
  std::vector<Range> found;
  std::uint64_t left = std::min(bytes, bytes_in_whole_pages_);
  for (auto gap = by_size_.rbegin(); left != 0 && found.size() < count; ++gap) {
    const Range pages = Range{gap->second, gap->first}.whole_pages();
    if (pages.size != 0) found.push_back(pages);
    left -= std::min(left, pages.size);
  }
  return found;
}

std::vector<Range> FreeRanges::in_segment(std::uint64_t segment) const {
  std::vector<Range> ranges;
  for (auto gap = by_place_.lower_bound({segment, 0}); gap != by_place_.end() && gap->first.segment == segment; ++gap)
    ranges.push_back({gap->first, gap->second});
  return ranges;
}

void FreeRanges::add(Place place, std::uint64_t size) {
  if (const auto after = by_place_.find({place.segment, place.offset + size}); after != by_place_.end()) {
    size += after->second;
    erase(after);
  }
  if (auto before = by_place_.lower_bound(place); before != by_place_.begin()) {
    --before;
    if (Place{before->first.segment, before->first.offset + before->second} == place) {
      place = before->first;
      size += before->second;
      erase(before);
    }
  }
  insert(place, size);
}

void FreeRanges::take(Place place, std::uint64_t size) {
  auto gap = by_place_.upper_bound(place);
  if (gap == by_place_.begin()) throw std::out_of_range("the range is not free");
  const auto [start, length] = *--gap;
  if (start.segment != place.segment || size > length || place.offset - start.offset > length - size) {
    throw std::out_of_range("the range is not free");
  }
  erase(gap);
  insert(start, place.offset - start.offset);
  insert({place.segment, place.offset + size}, start.offset + length - place.offset - size);
}

std::uint64_t FreeRanges::remove(const Range& range) {
  const std::uint64_t before = bytes_;
  for (Place at = range.place; overlaps({at, range.end().offset - at.offset}) && at < range.end();) {
    if (!around(at)) at = by_place_.lower_bound(at)->first;
    const Place end = std::min(around(at).value_or(range).end(), range.end());
    take(at, end.offset - at.offset);
    at = end;
  }
  return before - bytes_;
}

void FreeRanges::forget_segment(std::uint64_t segment) {
  auto gap = by_place_.lower_bound({segment, 0});
  while (gap != by_place_.end() && gap->first.segment == segment) gap = erase(gap);
}

void FreeRanges::insert(Place place, std::uint64_t size) {
  if (size == 0) return;
  by_place_.emplace(place, size);
  by_size_.emplace(size, place);
  bytes_ += size;
  bytes_in_whole_pages_ += Range{place, size}.whole_pages().size;
}

FreeRanges::Gap FreeRanges::erase(Gap gap) {
  by_size_.erase({gap->second, gap->first});
  bytes_ -= gap->second;
  bytes_in_whole_pages_ -= Range{gap->first, gap->second}.whole_pages().size;
  return by_place_.erase(gap);
}

}  // namespace tensord::broker
