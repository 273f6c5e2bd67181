#include "broker/objects/batches.hpp"

#include <numeric>

#include "base/fail.hpp"
#include "wire/limits.hpp"

namespace tensord::broker {
namespace {

// What an item has cost. A buffer is about as much work as this many bytes of a value's description.
constexpr std::uint64_t kWorkOfPart = 512;
constexpr std::uint64_t kWorkOfBatch = 2 * kMiB;

std::uint64_t work_of(std::size_t parts, const wire::Content& content) {
  return parts * kWorkOfPart + content.index.size() + content.annotations.size();
}

// `serve` returns the work that the item was. If it throws, it must have changed nothing.
template <class Item, class Serve>
void serve_in_order(const std::vector<Item>& items, const Serve& serve) {
  std::uint64_t work = 0;
  for (std::size_t index = 0; index < std::min(items.size(), wire::kMaxBatch) && work < kWorkOfBatch; ++index) {
    try {
      work += serve(items[index]);
    } catch (const Error&) {
      if (index == 0) throw;
      return;
    }
  }
}

}  // namespace

const Name* Batches::find(const std::string& name) const {
  const auto found = context_.state().names.find(name);
  return found == context_.state().names.end() ? nullptr : &found->second;
}

// `edit` is one of the editor's.
template <class Item, class Edit, class Work>
Outcome Batches::edit_in_order(const Call& call, const std::vector<Item>& items, const Edit& edit,
                               const Work& work_for) {
  NameEditor::Draft draft;
  wire::Revisions served;
  Outcome last = served;
  serve_in_order(items, [&](const Item& item) {
    const std::uint64_t work = work_for(item);
    last = edit(item, draft);
    const auto* published = std::get_if<wire::Published>(std::get_if<wire::Result>(&last));
    if (published == nullptr) return kWorkOfBatch;
    served.revisions.push_back(published->revision);
    return work;
  });
  return served.revisions.empty() ? last : editor_.finish(call, draft, std::move(served));
}

Outcome Batches::serve(Call& call, const wire::PutMany& batch) {
  return edit_in_order(
      call, batch.puts, [&](const wire::Put& put, NameEditor::Draft& draft) { return editor_.put(call, put, draft); },
      [](const wire::Put& put) { return work_of(put.value.holds.size(), put.value.content); });
}

Outcome Batches::serve(Call& call, const wire::RemoveMany& batch) {
  return edit_in_order(
      call, batch.names,
      [&](const std::string& name, NameEditor::Draft& draft) { return editor_.remove(call, name, draft); },
      [&](const std::string& name) {
        const Name* stored = find(name);
        return stored == nullptr ? 0 : work_of(stored->value.parts.size(), {});
      });
}

Outcome Batches::serve(Call& call, const wire::GetMany& batch) {
  if (auto wait = disks_.await_catalogues()) return *wait;
  wire::FoundMany served;
  std::optional<Wait> fetch;
  serve_in_order(batch.names, [&](const std::string& name) {
    wire::check_name(name);
    wire::Found found;
    if (const Name* stored = find(name)) {
      found = names_.grant(call, *stored, false);
      if (!batch.peek) names_.note_use(name, *stored);
    } else if (const Copy* copy = context_.state().disks.copy_of(name)) {
      access_.require(call, Right::read, copy->pool);
      if (served.items.empty()) fetch = fetches_.await(call, name, *copy, 0);
      fetch_ahead(call, batch.names, served.items.size());
      return kWorkOfBatch;
    }
    served.grants.insert(served.grants.end(), found.grants.begin(), found.grants.end());
    served.items.push_back({static_cast<std::uint32_t>(found.grants.size()), std::move(found.content), found.revision});
    return work_of(found.grants.size(), served.items.back().content);
  });
  return fetch ? Outcome(*fetch) : served;
}

// So that the disk is never idle. Much more could be evicted again before it is got.
void Batches::fetch_ahead(const Call& call, const std::vector<std::string>& names, std::size_t first) {
  constexpr std::size_t kMostAhead = 64;
  std::uint64_t bytes = 0;
  for (std::size_t index = first; index < std::min(names.size(), first + kMostAhead); ++index) {
    const Copy* copy = find(names[index]) == nullptr ? context_.state().disks.copy_of(names[index]) : nullptr;
    if (copy == nullptr || !access_.may(context_.peer_of(call.client), Right::read, copy->pool)) continue;
    const PoolConfig& pool = context_.config(copy->pool);
    bytes += std::reduce(copy->lengths.begin(), copy->lengths.end());
    if (bytes > std::min(pool.capacity, pool.quota.value_or(UINT64_MAX)) / 8) return;
    fetches_.start(names[index], *copy);
  }
}

Outcome Batches::serve(Call& call, const wire::ContainsMany& batch) const {
  if (auto wait = disks_.await_catalogues()) return *wait;
  const Peer& peer = context_.peer_of(call.client);
  wire::Revisions served;
  serve_in_order(batch.names, [&](const std::string& name) -> std::uint64_t {
    if (const Name* stored = find(name)) {
      served.revisions.push_back(access_.may(peer, Right::read, stored->value) ? stored->revision : 0);
      return work_of(stored->value.parts.size(), {});
    }
    const Copy* copy = context_.state().disks.copy_of(name);
    served.revisions.push_back(copy != nullptr && access_.may(peer, Right::read, copy->pool) ? copy->revision : 0);
    return 0;
  });
  return served;
}

}  // namespace tensord::broker
