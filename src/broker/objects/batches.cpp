#include "broker/objects/batches.hpp"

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

Outcome Batches::serve(Call& call, const wire::PutMany& batch) {
  wire::Revisions served;
  wire::Result last = served;
  serve_in_order(batch.puts, [&](const wire::Put& put) {
    last = std::get<wire::Result>(names_.serve(call, put));
    const auto* published = std::get_if<wire::Published>(&last);
    if (published == nullptr) return kWorkOfBatch;
    served.revisions.push_back(published->revision);
    return work_of(put.value.holds.size(), put.value.content);
  });
  return served.revisions.empty() ? last : served;
}

Outcome Batches::serve(Call& call, const wire::GetMany& batch) {
  wire::FoundMany served;
  serve_in_order(batch.names, [&](const std::string& name) {
    wire::check_name(name);
    wire::Found found;
    if (const Name* stored = find(name)) {
      found = names_.grant(call, *stored, false);
      if (!batch.peek) names_.note_use(name, *stored);
    }
    served.grants.insert(served.grants.end(), found.grants.begin(), found.grants.end());
    served.items.push_back({static_cast<std::uint32_t>(found.grants.size()), std::move(found.content), found.revision});
    return work_of(found.grants.size(), served.items.back().content);
  });
  return served;
}

Outcome Batches::serve(Call& call, const wire::ContainsMany& batch) const {
  const Peer& peer = context_.peer_of(call.client);
  wire::Revisions served;
  serve_in_order(batch.names, [&](const std::string& name) {
    const Name* stored = find(name);
    served.revisions.push_back(stored != nullptr && access_.may(peer, Right::read, stored->value) ? stored->revision
                                                                                                  : 0);
    return stored == nullptr ? 0 : work_of(stored->value.parts.size(), {});
  });
  return served;
}

Outcome Batches::serve(Call& call, const wire::RemoveMany& batch) {
  wire::Revisions served;
  serve_in_order(batch.names, [&](const std::string& name) -> std::uint64_t {
    wire::check_name(name);
    access_.require_control_of_name(call, name);
    const Name* stored = find(name);
    served.revisions.push_back(stored == nullptr ? 0 : stored->revision);
    if (stored == nullptr) return 0;
    const std::uint64_t work = work_of(stored->value.parts.size(), {});
    names_.remove(name);
    return work;
  });
  return served;
}

}  // namespace tensord::broker
