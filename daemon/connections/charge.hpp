#pragma once

#include <cassert>
#include <cstdint>
#include <utility>

namespace tensord::daemon {

// One holder's share of a total, which must outlive it. The share comes back when the charge is destroyed.
class Charge {
 public:
  explicit Charge(std::uint64_t& total) : total_(total) {}
  Charge(const Charge&) = delete;
  Charge& operator=(const Charge&) = delete;
  ~Charge() { set(0); }

  void set(std::uint64_t amount) {
    assert(total_ >= amount_);
    total_ += amount - std::exchange(amount_, amount);
  }
  [[nodiscard]] std::uint64_t amount() const { return amount_; }

 private:
  std::uint64_t& total_;
  std::uint64_t amount_ = 0;
};

}  // namespace tensord::daemon
