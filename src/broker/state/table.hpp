#pragma once

#include <algorithm>
#include <boost/unordered_map.hpp>
#include <iterator>
#include <vector>

namespace tensord::broker {

// A hash table for millions of entries. Growing one such table would take a tenth of a second, so beyond a few thousand
// entries it is many tables, which grow one at a time. Entries never move. A look-up in Boost's table misses the cache
// less than in std's.
template <class Key, class Value>
class Table {
 public:
  using Shard = boost::unordered_map<Key, Value>;
  using key_type = Key;
  using value_type = typename Shard::value_type;
  static constexpr std::size_t kShards = 1024;

  class Iterator {
   public:
    using iterator_category = std::forward_iterator_tag;
    using value_type = Table::value_type;
    using difference_type = std::ptrdiff_t;
    using pointer = const value_type*;
    using reference = const value_type&;

    Iterator() = default;
    Iterator(const Table* table, const Shard* shard, typename Shard::const_iterator at)
        : table_(table), shard_(shard), at_(at) {}

    reference operator*() const { return *at_; }
    pointer operator->() const { return &*at_; }
    Iterator& operator++() { return ++at_ != shard_->end() ? *this : *this = table_->first_from(shard_ + 1); }
    Iterator operator++(int) { return std::exchange(*this, std::next(*this)); }
    bool operator==(const Iterator& other) const { return shard_ == other.shard_ && at_ == other.at_; }

   private:
    const Table* table_ = nullptr;
    const Shard* shard_ = nullptr;
    typename Shard::const_iterator at_;
  };

  // Where the key belongs once the table has been split. Numbers that follow each other stay together.
  static std::size_t shard_of(const Key& key) {
    if constexpr (std::is_integral_v<Key>) {
      return key / 1024 % kShards;
    } else {
      return std::hash<Key>()(key) % kShards;
    }
  }
  // One, or kShards.
  [[nodiscard]] const std::vector<Shard>& shards() const { return shards_; }

  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] bool empty() const { return size_ == 0; }
  [[nodiscard]] Iterator begin() const { return first_from(shards_.data()); }
  [[nodiscard]] Iterator end() const { return {}; }
  [[nodiscard]] Iterator find(const Key& key) const {
    const Shard& shard = shards_[index_of(key)];
    const auto found = shard.find(key);
    return found == shard.end() ? end() : Iterator(this, &shard, found);
  }
  [[nodiscard]] bool contains(const Key& key) const { return find(key) != end(); }
  [[nodiscard]] const Value& at(const Key& key) const { return shards_[index_of(key)].at(key); }
  Value& at(const Key& key) { return shards_[index_of(key)].at(key); }

  // Returns the key's value, and whether that is new.
  std::pair<Value&, bool> insert(const Key& key) {
    if (size_ == kMostInOne && shards_.size() == 1) split();
    const auto [entry, is_new] = shards_[index_of(key)].try_emplace(key);
    size_ += is_new;
    return {entry->second, is_new};
  }
  void erase(const Key& key) { size_ -= shards_[index_of(key)].erase(key); }
  // Hash tables do not shrink by themselves.
  void shrink() {
    if (empty()) *this = {};
    for (Shard& shard : shards_) {
      if (shard.size() < shard.bucket_count() / 8) shard.rehash(2 * shard.size() + 1);
    }
  }

  bool operator==(const Table& other) const {
    return size_ == other.size_ && std::all_of(begin(), end(), [&](const value_type& entry) {
             const Iterator found = other.find(entry.first);
             return found != other.end() && found->second == entry.second;
           });
  }

 private:
  static constexpr std::size_t kMostInOne = 4096;

  [[nodiscard]] std::size_t index_of(const Key& key) const { return shards_.size() == 1 ? 0 : shard_of(key); }
  [[nodiscard]] Iterator first_from(const Shard* shard) const {
    for (; shard != shards_.data() + shards_.size(); ++shard) {
      if (!shard->empty()) return {this, shard, shard->begin()};
    }
    return end();
  }
  void split() {
    Shard all = std::move(shards_.front());
    shards_ = std::vector<Shard>(kShards);
    while (!all.empty()) {
      Shard& shard = shards_[shard_of(all.begin()->first)];
      shard.insert(all.extract(all.begin()));
    }
  }

  std::vector<Shard> shards_ = std::vector<Shard>(1);
  std::size_t size_ = 0;
};

}  // namespace tensord::broker
