#include "values/patched_bundle.hpp"

#include <algorithm>
#include <unordered_map>

#include "buffers/placement.hpp"
#include "session/session.hpp"
#include "values/packing.hpp"

namespace tensord::detail {
namespace {

// The tensors of a bundle that lie in one buffer.
struct BufferUse {
  Storage* buffer = nullptr;
  std::vector<TensorState*> tensors{};
  std::uint64_t live = 0;  // What a copy of them would take, if that is less than the buffer.

  [[nodiscard]] double fullness() const {
    return buffer->length() == 0 ? 1 : static_cast<double>(live) / static_cast<double>(buffer->length());
  }
};

std::vector<BufferUse> uses_of_buffers(std::vector<Bundle::Entry>& entries) {
  std::vector<BufferUse> uses;
  std::unordered_map<const Storage*, std::size_t> places;
  for (Bundle::Entry& entry : entries) {
    TensorState& tensor = TensorAccess::raw(entry.second);
    const auto [place, is_new] = places.emplace(tensor.storage.get(), uses.size());
    if (is_new) uses.push_back({tensor.storage.get()});
    uses[place->second].tensors.push_back(&tensor);
  }
  for (BufferUse& use : uses) use.live = std::min(Packing(use.tensors).length(), use.buffer->length());
  return uses;
}

bool shows_the_same(const Tensor& first, const Tensor& second) {
  const TensorState& one = state_of(first);
  const TensorState& other = state_of(second);
  return same_buffer(*one.storage, *other.storage) && one.layout == other.layout && one.image == other.image;
}

}  // namespace

std::string pool_beside(Storage& buffer) {
  const PoolStorage& pooled = pool_storage_in(buffer);
  const std::string& own = pooled.session().pools()[pooled.pool()].name;
  // Only a pool of DMA-BUFs can be one that takes no allocations. Any other pool could have other readers.
  const std::string other = buffer.memory() == Memory::dma ? near(buffer, {}).pool : "";
  return other.empty() ? own : other;
}

PatchedBundle::PatchedBundle(Session& session, const Bundle& changes, const PatchOptions& options)
    : session_(session),
      changes_(changes.begin(), changes.end()),
      placement_{.stream = options.stream, .timeout = options.timeout} {}

Bundle PatchedBundle::on(const Bundle& base, Storage& home) {
  place_changes(base, home);
  const std::vector<Bundle::Entry> merged = merge(base);
  std::vector<Bundle::Entry> entries = merged;
  for (auto& [key, tensor] : entries) {
    const auto move = moves_.find(key);
    if (move != moves_.end() && shows_the_same(move->second.from, tensor)) tensor = move->second.to;
  }
  moves_.clear();
  compact(entries);
  for (std::size_t index = 0; index < entries.size(); ++index) {
    const auto& [key, tensor] = entries[index];
    if (!shows_the_same(merged[index].second, tensor)) moves_[key] = {merged[index].second, tensor};
  }
  return TensorAccess::bundle_of_distinct(std::move(entries));
}

void PatchedBundle::place_changes(const Bundle& base, Storage& home) {
  ByPool misplaced;
  for (auto& [key, tensor] : changes_) {
    Storage& neighbour = base.contains(key) ? *state_of(base[key]).storage : home;
    const PoolStorage* pooled = as_pool_storage(*state_of(tensor).storage);
    const std::string pool = pool_beside(neighbour);
    const bool is_there =
        pooled != nullptr && &pooled->session() == &session_ &&
        (pooled->pool() == pool_storage_in(neighbour).pool() || session_.pools()[pooled->pool()].name == pool);
    if (!is_there) misplaced[pool].push_back(&TensorAccess::raw(tensor));
  }
  copy(misplaced);
}

std::vector<Bundle::Entry> PatchedBundle::merge(const Bundle& base) const {
  std::unordered_map<std::string_view, const Tensor*> changed;
  for (const auto& [key, tensor] : changes_) changed.emplace(key, &tensor);
  std::vector<Bundle::Entry> entries;
  entries.reserve(base.size() + changes_.size());
  for (const auto& [key, tensor] : base) {
    const auto change = changed.find(key);
    entries.emplace_back(key, change != changed.end() ? *change->second : tensor);
  }
  for (const Bundle::Entry& change : changes_) {
    if (!base.contains(change.first)) entries.push_back(change);
  }
  return entries;
}

void PatchedBundle::compact(std::vector<Bundle::Entry>& entries) const {
  std::vector<BufferUse> uses = uses_of_buffers(entries);
  std::uint64_t live = 0;
  std::uint64_t dead = 0;
  for (const BufferUse& use : uses) {
    live += use.live;
    dead += use.buffer->length() - use.live;
  }
  if (dead <= live) return;

  std::ranges::sort(uses, {}, &BufferUse::fullness);
  ByPool survivors;
  for (auto use = uses.begin(); dead > live; ++use) {
    dead -= use->buffer->length() - use->live;
    std::ranges::copy(use->tensors, std::back_inserter(survivors[pool_beside(*use->buffer)]));
  }
  copy(survivors);
}

void PatchedBundle::copy(const ByPool& tensors) const {
  for (const auto& [pool, of_pool] : tensors) {
    Placement placement = placement_;
    placement.pool = pool;
    const Packing packing(of_pool);
    packing.move_into(allocate_shared(session_, placement, packing.length()), placement.stream);
  }
}

}  // namespace tensord::detail
