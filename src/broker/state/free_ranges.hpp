#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

namespace tensord::broker {

struct Place {
  std::uint64_t segment = 0;
  std::uint64_t offset = 0;

  auto operator<=>(const Place&) const = default;
};

struct Range {
  Place place;
  std::uint64_t size = 0;

  [[nodiscard]] Place end() const { return {place.segment, place.offset + size}; }
  [[nodiscard]] bool overlaps(const Range& other) const { return place < other.end() && other.place < end(); }
  // What is left from the first multiple of `alignment` on, which is a power of two.
  [[nodiscard]] Range aligned(std::uint64_t alignment) const;
  // The pages that lie wholly inside it.
  [[nodiscard]] Range whole_pages() const;
  bool operator==(const Range&) const = default;
};

// A set of ranges in segments, such as the gaps between a pool's buffers. Neighbours are merged, and the tightest fit
// is chosen.
class FreeRanges {
 public:
  [[nodiscard]] std::optional<Place> find(std::uint64_t size, std::uint64_t alignment = 1) const;
  // The range that has this byte.
  [[nodiscard]] std::optional<Range> around(Place place) const;
  [[nodiscard]] bool overlaps(const Range& range) const;
  // At most `count` of them, the largest first.
  [[nodiscard]] std::vector<Range> largest(std::size_t count) const;
  // The same for their whole pages, until those make up `bytes`.
  [[nodiscard]] std::vector<Range> largest_pages(std::uint64_t bytes, std::size_t count) const;
  [[nodiscard]] std::vector<Range> in_segment(std::uint64_t segment) const;
  [[nodiscard]] std::uint64_t bytes() const { return bytes_; }
  [[nodiscard]] std::uint64_t bytes_in_whole_pages() const { return bytes_in_whole_pages_; }

  void add(Place place, std::uint64_t size);
  // The range must lie within one gap.
  void take(Place place, std::uint64_t size);
  // Takes whatever lies in the range, and returns how many bytes that was.
  std::uint64_t remove(const Range& range);
  void forget_segment(std::uint64_t segment);

  bool operator==(const FreeRanges&) const = default;

 private:
  using Gap = std::map<Place, std::uint64_t>::iterator;

  void insert(Place place, std::uint64_t size);
  Gap erase(Gap gap);

  std::map<Place, std::uint64_t> by_place_;
  std::set<std::pair<std::uint64_t, Place>> by_size_;
  std::uint64_t bytes_ = 0;
  std::uint64_t bytes_in_whole_pages_ = 0;
};

}  // namespace tensord::broker
