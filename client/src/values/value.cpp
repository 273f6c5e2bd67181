#include <tensord/value.hpp>

#include <algorithm>
#include <mutex>
#include <numeric>

#include "base/text.hpp"
#include "tensors/tensor_access.hpp"

namespace tensord {

struct Bundle::State {
  std::vector<Entry> entries;
  // Sorted on the first look-up, so that attaching to a bundle does not pay for it.
  mutable std::once_flag sorted;
  mutable std::vector<const Entry*> by_key;

  const std::vector<const Entry*>& index() const {
    std::call_once(sorted, [this] {
      by_key.reserve(entries.size());
      for (const Entry& entry : entries) by_key.push_back(&entry);
      std::sort(by_key.begin(), by_key.end(), [](const Entry* a, const Entry* b) { return a->first < b->first; });
    });
    return by_key;
  }

  const Entry* find(std::string_view key) const {
    const auto found =
        std::partition_point(index().begin(), index().end(), [&](const Entry* entry) { return entry->first < key; });
    return found != by_key.end() && (*found)->first == key ? *found : nullptr;
  }
};

Bundle detail::TensorAccess::bundle_of_distinct(std::vector<Bundle::Entry> entries) {
  auto state = std::make_shared<Bundle::State>();
  state->entries = std::move(entries);
  Bundle bundle;
  bundle.state_ = std::move(state);
  return bundle;
}

Bundle::Bundle(std::vector<Entry> entries) : Bundle(detail::TensorAccess::bundle_of_distinct(std::move(entries))) {
  const Entry* previous = nullptr;
  for (const Entry* entry : state_->index()) {
    const auto& [key, tensor] = *entry;
    if (!is_utf8(key)) fail(Code::invalid_argument, "the key ", quote(key), " is not UTF-8");
    if (!tensor) fail(Code::closed, "the tensor under the key ", quote(key), " is closed or empty");
    if (previous != nullptr && previous->first == key)
      fail(Code::invalid_argument, "the key ", quote(key), " is given twice");
    previous = entry;
  }
}

std::size_t Bundle::size() const noexcept { return state_ ? state_->entries.size() : 0; }
const Bundle::Entry* Bundle::begin() const noexcept { return state_ ? state_->entries.data() : nullptr; }

std::uint64_t Bundle::nbytes() const {
  return std::accumulate(begin(), end(), std::uint64_t{0},
                         [](std::uint64_t sum, const Entry& entry) { return sum + entry.second.nbytes(); });
}

bool Bundle::contains(std::string_view key) const { return state_ && state_->find(key) != nullptr; }

Tensor Bundle::operator[](std::string_view key) const {
  const Entry* entry = state_ ? state_->find(key) : nullptr;
  if (entry == nullptr) fail(Code::not_found, "the bundle has no key ", quote(key));
  return entry->second;
}

Tensor Value::tensor() const {
  if (is_bundle_) fail(Code::invalid_argument, "the value is a bundle, not a single tensor; use bundle()");
  detail::state_of(tensor_);
  return tensor_;
}

Bundle Value::bundle() const {
  if (is_bundle_) return bundle_;
  detail::state_of(tensor_);
  fail(Code::invalid_argument, "the value is a single tensor, not a bundle; use tensor()");
}

}  // namespace tensord
