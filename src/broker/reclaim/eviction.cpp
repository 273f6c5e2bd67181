#include "broker/reclaim/eviction.hpp"

#include <algorithm>

namespace tensord::broker {
namespace {

// Each is a millisecond or two.
constexpr std::size_t kNamesSeenAtOnce = 1024;
constexpr std::size_t kNamesTakenAtOnce = 256;

}  // namespace

std::shared_ptr<Eviction> Eviction::begin(const Context& context, LimitEvictor& names, const Lack& lack) {
  return {new Eviction(context, names, lack), [dispose = context.settings().dispose](Eviction* ended) {
            std::unique_ptr<Eviction> owned(ended);
            const bool has_taken_turns = !ended->last_seen_.second.empty();
            if (dispose && has_taken_turns) dispose(std::move(owned));
          }};
}

Eviction::Search Eviction::search_some() {
  OldestFirst oldest;
  oldest.add(context_.state().evictable_names, last_seen_);
  oldest.add(context_.state().persistent_names, last_seen_);
  for (std::size_t seen = 1; !shortfall_.made_up(); ++seen) {
    if (!shortfall_.is_anyones()) oldest.keep_only(uid_);
    const OldestFirst::Use* use = oldest.next();
    // One that has been used since the search began may have been counted already.
    if (use == nullptr || use->first > began_) return Search::not_enough;
    consider(*use);
    if (seen < kNamesSeenAtOnce) continue;
    last_seen_ = *use;
    return Search::unfinished;
  }
  return Search::enough;
}

void Eviction::consider(const OldestFirst::Use& use) {
  const StoredValue& value = context_.state().names.at(use.second).value;
  const std::vector<Part> parts = distinct_parts(value);
  const auto would_help = [&](const Part& part) {
    const Buffer& buffer = context_.buffer(part.buffer);
    return buffer.daemon_refs == buffer.evictable_refs && shortfall_.eased_by(buffer, value.owner);
  };
  if (std::ranges::none_of(parts, would_help) || names_.is_held(parts, 0)) return;
  for (const Part& part : parts) {
    const std::uint32_t refs = context_.buffer(part.buffer).daemon_refs;
    if (refs == 1 || ++refs_lost_[part.buffer] == refs) shortfall_.free(part.buffer);
  }
  candidates_.push_back(use);
}

LimitEvictor::Victims Eviction::take_some() {
  const auto& names = context_.state().names;
  LimitEvictor::Victims victims;
  for (std::size_t seen = 0; seen < kNamesTakenAtOnce && has_more(); ++seen, candidates_.pop_front()) {
    auto& [used, key] = candidates_.front();
    const auto found = names.find(key);
    if (found == names.end() || !found->second.may_leave_memory() || found->second.used != used) continue;
    const std::vector<Part>& parts = found->second.value.parts;
    const auto is_needed = [&](const Part& part) { return shortfall_.needs(part.buffer); };
    if (std::ranges::any_of(parts, is_needed) && !names_.is_held(parts, 0)) victims.push_back(std::move(key));
  }
  return victims;
}

}  // namespace tensord::broker
