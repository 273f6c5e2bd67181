#include "broker/reports/watches.hpp"

#include "base/fail.hpp"
#include "broker/policy/limits.hpp"
#include "wire/limits.hpp"

namespace tensord::broker {

Outcome Watches::serve(Call& call, const wire::Watch& request) {
  const Peer& peer = context_.peer_of(call.client);
  const Audience audience{peer.uid, access_.readable_pools(peer)};
  const WatchKey key{call.client, request.watch};
  if (const auto known = watches_.find(key); known != watches_.end() && known->second.audience != audience) end(key);
  if (request.position == 0) return begin(key, audience, request.prefix);

  const auto found = watches_.find(key);
  if (found == watches_.end()) return wire::NameChanges{};
  Watch& watch = found->second;
  Feed& feed = watch.feed();
  if (request.position < watch.position || request.position > feed.changed.end()) return wire::NameChanges{};
  const std::uint64_t bytes = feed.changed.bytes();
  feed.changed.advance(key, std::exchange(watch.position, request.position), request.position);
  users_.at(audience.uid).bytes -= bytes - feed.changed.bytes();

  if (watch.position != feed.changed.end()) return next_page(watch);
  if (context_.expired(call, request.timeout)) return wire::NameChanges{watch.position};
  feed.awaiting.insert(watch.topic.id);
  return Wait{watch.topic, later_by(call.since, request.timeout)};
}

wire::NameChanges Watches::begin(WatchKey key, const Audience& audience, const std::string& prefix) {
  if (const auto repeated = watches_.find(key); repeated != watches_.end()) return {repeated->second.position};
  wire::check_text("prefix", prefix);
  const auto user = users_.find(audience.uid);
  if (const std::uint64_t limit = context_.settings().limits.waits;
      (user != users_.end() ? user->second.watches : 0) >= limit)
    refuse_at_limit(audience.uid, cat(limit, " watches"), "waits", "close some");

  const auto [of_prefix, is_new_prefix] = feeds_.try_emplace(prefix);
  if (is_new_prefix) ++prefix_lengths_[prefix.size()];
  Feed& feed = of_prefix->second[audience];
  feed.changed.join(key);
  watches_[key] = {of_prefix, audience, {Topic::Kind::watch, ++last_watch_}, feed.changed.end()};
  ++users_[audience.uid].watches;
  context_.show_records_to(this);
  return {feed.changed.end()};
}

Outcome Watches::next_page(const Watch& watch) {
  constexpr std::size_t kPage = 512;
  // A batch can wake many watches, each for a whole page.
  constexpr std::size_t kSentAtOnce = 4 * kPage;
  if (auto wait = disks_.await_catalogues()) return *wait;
  if (std::exchange(turn_, context_.now()) != context_.now()) sent_in_turn_ = 0;
  if (sent_in_turn_ >= kSentAtOnce) return context_.next_turn();

  const auto& names = watch.feed().changed.names();
  wire::NameChanges page;
  auto next = names.upper_bound(watch.position);
  for (; next != names.end() && page.changes.size() < kPage; ++next) {
    const auto& [position, name] = *next;
    page.changes.push_back({name, in_memory_or(name, on_disk(name)).revision_for(watch.audience)});
    page.position = position;
  }
  page.more = next != names.end();
  sent_in_turn_ += page.changes.size();
  return page;
}

void Watches::end(WatchKey key) {
  const auto entry = watches_.extract(key);
  if (entry.empty()) return;
  const Watch& watch = entry.mapped();
  Feed& feed = watch.feed();
  feed.awaiting.erase(watch.topic.id);
  context_.waits().wake(watch.topic);

  Usage& usage = users_.at(watch.audience.uid);
  const std::uint64_t bytes = feed.changed.bytes();
  feed.changed.leave(key, watch.position);
  usage.bytes -= bytes - feed.changed.bytes();
  if (--usage.watches == 0) users_.erase(watch.audience.uid);

  if (feed.changed.watches().empty()) watch.prefix->second.erase(watch.audience);
  if (watch.prefix->second.empty()) {
    if (const std::size_t length = watch.prefix->first.size(); --prefix_lengths_.at(length) == 0)
      prefix_lengths_.erase(length);
    feeds_.erase(watch.prefix);
  }
  if (watches_.empty()) context_.show_records_to(nullptr);
}

void Watches::end_all_of(ClientId client) {
  for (auto next = watches_.lower_bound({client, 0}); next != watches_.end() && next->first.first == client;)
    end(next++->first);
}

// `afterwards` gives the name as it is about to be.
template <class Afterwards>
void Watches::note(const std::string& name, const Afterwards& afterwards) {
  std::optional<std::pair<Sight, Sight>> change;
  std::set<Uid> beyond_limit;
  for (const auto& [length, count] : prefix_lengths_) {
    if (length > name.size()) break;
    const auto of_prefix = feeds_.find(std::string_view(name).substr(0, length));
    if (of_prefix == feeds_.end()) continue;
    if (!change) change.emplace(in_memory_or(name, on_disk(name)), afterwards());
    for (auto& [audience, feed] : of_prefix->second) {
      if (change->first.revision_for(audience) == change->second.revision_for(audience)) continue;
      const std::uint64_t bytes = feed.changed.bytes();
      feed.changed.add(name);
      std::uint64_t& of_user = users_.at(audience.uid).bytes;
      of_user += feed.changed.bytes() - bytes;
      if (of_user > kMostBytesOfUser) beyond_limit.insert(audience.uid);
      for (const std::uint64_t watch : std::exchange(feed.awaiting, {}))
        context_.waits().wake({Topic::Kind::watch, watch});
    }
  }
  for (const Uid uid : beyond_limit) give_up_slowest_of(uid);
}

void Watches::before(const Record& record) {
  if (const auto* set = std::get_if<NameSet>(&record)) {
    note(set->name, [&] { return sight_of(set->entry); });
  } else if (const auto* removed = std::get_if<NameRemoved>(&record)) {
    note(removed->name, [&] { return on_disk(removed->name); });
  } else if (const auto* copied = std::get_if<CopySet>(&record)) {
    note(copied->name, [&] { return in_memory_or(copied->name, sight_of(copied->entry)); });
  } else if (const auto* dropped = std::get_if<CopyRemoved>(&record)) {
    note(dropped->name, [&] { return in_memory_or(dropped->name, {}); });
  }
}

// From the largest feeds, until a quarter of the limit is free, so that this is seldom needed.
void Watches::give_up_slowest_of(Uid uid) {
  std::multimap<std::uint64_t, const NameFeed*, std::greater<>> by_size;
  for (const auto& [prefix, of_prefix] : feeds_) {
    for (const auto& [audience, feed] : of_prefix) {
      if (audience.uid == uid) by_size.emplace(feed.changed.bytes(), &feed.changed);
    }
  }
  for (const auto& [bytes, feed] : by_size) {
    if (users_.at(uid).bytes <= kMostBytesOfUser / 4 * 3) return;
    // The feed goes with its last watch.
    for (std::size_t left = feed->watches().size(); left > 0 && feed->bytes() > bytes / 2; --left)
      end(feed->watches().begin()->second);
  }
}

Watches::Sight Watches::on_disk(const std::string& name) const {
  const Copy* copy = context_.state().disks.copy_of(name);
  return copy != nullptr ? sight_of(*copy) : Sight();
}

Watches::Sight Watches::in_memory_or(const std::string& name, Sight otherwise) const {
  const auto found = context_.state().names.find(name);
  return found != context_.state().names.end() ? sight_of(found->second) : otherwise;
}

}  // namespace tensord::broker
