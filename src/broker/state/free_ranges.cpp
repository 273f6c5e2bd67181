#include "broker/state/free_ranges.hpp"

#include <stdexcept>

namespace tensord::broker {

std::optional<Place> FreeRanges::find(std::uint64_t size) const {
  const auto gap = by_size_.lower_bound({size, {}});
  return gap == by_size_.end() ? std::nullopt : std::optional(gap->second);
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

void FreeRanges::forget_segment(std::uint64_t segment) {
  auto gap = by_place_.lower_bound({segment, 0});
  while (gap != by_place_.end() && gap->first.segment == segment) gap = erase(gap);
}

void FreeRanges::insert(Place place, std::uint64_t size) {
  if (size == 0) return;
  by_place_.emplace(place, size);
  by_size_.emplace(size, place);
  bytes_ += size;
}

FreeRanges::Gap FreeRanges::erase(Gap gap) {
  by_size_.erase({gap->second, gap->first});
  bytes_ -= gap->second;
  return by_place_.erase(gap);
}

}  // namespace tensord::broker
