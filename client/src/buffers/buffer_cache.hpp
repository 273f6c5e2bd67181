#pragma once

#include <array>
#include <bit>
#include <vector>

#include "base/sizes.hpp"
#include "buffers/pool_storage.hpp"

namespace tensord::detail {

// The buffers that a client has released and may use again, by size class. It owns them. The most recent is reused
// first, because it is likeliest to be in the CPU's cache.
class BufferCache {
 public:
  [[nodiscard]] bool full() const { return count_ == kMostBuffers; }

  void put(PoolStorage* storage) {
    classes_[class_of(storage->size())].push_back(storage);
    ++count_;
  }

  // Null if none fits.
  PoolStorage* take(std::uint32_t pool, std::uint64_t length) {
    const std::uint64_t wanted = round_up(length + (length == 0 ? 1 : 0), kAlignment);
    for (std::size_t size_class = class_of(wanted); size_class <= class_of(wanted + wanted / 4); ++size_class) {
      std::vector<PoolStorage*>& buffers = classes_[size_class];
      for (std::size_t age = 1; age <= std::min(buffers.size(), kMostTries); ++age) {
        PoolStorage* storage = buffers[buffers.size() - age];
        if (storage->pool() != pool || !fits_for_reuse(storage->size(), wanted)) continue;
        buffers[buffers.size() - age] = buffers.back();
        buffers.pop_back();
        --count_;
        return storage;
      }
    }
    return nullptr;
  }

  template <class Predicate>
  std::vector<std::unique_ptr<PoolStorage>> remove_if(Predicate predicate) {
    std::vector<std::unique_ptr<PoolStorage>> removed;
    for (std::vector<PoolStorage*>& buffers : classes_) {
      std::erase_if(buffers,
                    [&](PoolStorage* storage) { return predicate(*storage) && removed.emplace_back(storage); });
    }
    count_ -= removed.size();
    return removed;
  }

 private:
  static constexpr std::size_t kMostBuffers = 4096;
  static constexpr std::size_t kMostTries = 32;

  // Four classes for each doubling.
  static std::size_t class_of(std::uint64_t size) {
    const int shift = static_cast<int>(std::bit_width(size)) - 3;
    return 4 * shift + (size >> shift & 3);
  }

  std::array<std::vector<PoolStorage*>, 4 * std::bit_width(kMaxBytes)> classes_;
  std::size_t count_ = 0;
};

}  // namespace tensord::detail
