#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <utility>

namespace tensord::broker {

struct Place {
  std::uint64_t segment = 0;
  std::uint64_t offset = 0;

  auto operator<=>(const Place&) const = default;
};

// The gaps between the buffers of a pool's slabs. Neighbours are merged, and the tightest fit is chosen.
class FreeRanges {
 public:
  [[nodiscard]] std::optional<Place> find(std::uint64_t size) const;
  [[nodiscard]] std::uint64_t bytes() const { return bytes_; }

  void add(Place place, std::uint64_t size);
  // The range must lie within one gap.
  void take(Place place, std::uint64_t size);
  void forget_segment(std::uint64_t segment);

  bool operator==(const FreeRanges&) const = default;

 private:
  using Gap = std::map<Place, std::uint64_t>::iterator;

  void insert(Place place, std::uint64_t size);
  Gap erase(Gap gap);

  std::map<Place, std::uint64_t> by_place_;
  std::set<std::pair<std::uint64_t, Place>> by_size_;
  std::uint64_t bytes_ = 0;
};

}  // namespace tensord::broker
