#pragma once

#include <cstdint>
#include <stdexcept>
#include <vector>

namespace tensord::broker {

// Hands out small numbers, those given back first, so that tables indexed by them stay dense.
class Slots {
 public:
  static constexpr std::uint32_t kMost = 1U << 22;

  [[nodiscard]] std::uint32_t next() const { return free_.empty() ? end_ : free_.back(); }
  [[nodiscard]] std::uint32_t taken() const { return end_ - static_cast<std::uint32_t>(free_.size()); }

  // Any free number, not only next(). Throws std::out_of_range for another.
  void take(std::uint32_t slot) {
    if (slot >= kMost) throw std::out_of_range("no table is that large");
    for (; end_ <= slot; ++end_) {
      places_.push_back(static_cast<std::uint32_t>(free_.size()));
      free_.push_back(end_);
    }
    const std::uint32_t place = places_[slot];
    if (place >= free_.size() || free_[place] != slot) throw std::out_of_range("the slot is taken");
    places_[free_.back()] = place;
    free_[place] = free_.back();
    free_.pop_back();
  }
  void give_back(std::uint32_t slot) {
    places_.at(slot) = static_cast<std::uint32_t>(free_.size());
    free_.push_back(slot);
    if (taken() == 0 && end_ > kKept) *this = {};
  }

  // Whether the same numbers are taken. In what order the others come is not kept across a restart.
  bool operator==(const Slots& other) const {
    return (end_ == other.end_ && free_ == other.free_) || taken_numbers() == other.taken_numbers();
  }

 private:
  static constexpr std::uint32_t kKept = 1024;

  [[nodiscard]] std::vector<bool> taken_numbers() const {
    std::vector<bool> taken(end_, true);
    for (const std::uint32_t slot : free_) taken[slot] = false;
    while (!taken.empty() && !taken.back()) taken.pop_back();
    return taken;
  }

  std::uint32_t end_ = 0;
  std::vector<std::uint32_t> free_;
  std::vector<std::uint32_t> places_;  // Where each number is in `free_`, if it is free.
};

}  // namespace tensord::broker
