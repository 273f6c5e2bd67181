#include "broker/broker.hpp"

#include "base/fail.hpp"
#include "shared/control.hpp"
#include "wire/failure.hpp"
#include "wire/limits.hpp"
#include "wire/request_traits.hpp"

namespace tensord::broker {
namespace {

constexpr std::uint64_t kMaxAnswerBytes = 64 * kMiB;
// A client keeps this much whatever its user's other clients do.
constexpr std::uint64_t kFewAnswerBytes = 64 * kKiB;

[[noreturn]] void refuse_unknown_request() {
  fail(Code::unsupported, "this daemon does not know the request, or not at this point; is it older than the client?");
}

}  // namespace

Broker::Broker(Settings settings)
    : settings_(std::move(settings)),
      state_(settings_.pools.size()),
      counters_(settings_.pools.size()),
      slab_on_its_way_(settings_.pools.size()) {}

ClientId Broker::add_client(const Peer& peer, const std::string& secret, shared::Ledger ledger, Nanos now) {
  begin_event(now);
  require_some_right(peer);
  require_room_for_client(peer, false, 0);
  return admit(peer, secret, ledger);
}

ClientId Broker::admit(const Peer& peer, const std::string& secret, shared::Ledger ledger) {
  if (secret.size() < 16 || secret.size() > 64 || state_.client_by_secret.contains(secret)) {
    fail(Code::invalid_argument, "a client's secret must be 16 to 64 random bytes of its own");
  }
  if (state_.lock_tokens.taken() == UINT16_MAX)
    fail(Code::out_of_memory, "a daemon has at most ", UINT16_MAX, " clients");
  const ClientId client = state_.last_id + 1;
  const std::uint32_t token = state_.lock_tokens.next() + 1;
  commit(ClientAdded{client, peer, secret, token, now_});
  ledgers_[client] = ledger;
  return client;
}

ClientId Broker::fork_client(ClientId parent, const wire::Fork& fork, shared::Ledger ledger, Nanos now) {
  begin_event(now);
  // Also after a refusal, the parent must learn that the Fork has been handled.
  fork_handled(parent, fork.number);
  require_room_for_client(peer_of(parent), true, std::uint64_t{fork.loans} + state_.clients.at(parent).slots.taken());
  const ClientId child = admit(peer_of(parent), fork.secret, ledger);
  for_each_hold(parent, [&](const Hold& hold) {
    if (ledger.read(hold.id).state == shared::HoldState::gone) return;
    mark_shared(parent, hold.id);
    ledgers_.at(parent).set_flags(hold.id, shared::kWatched);
    ledger.set_flags(hold.id, shared::kElsewhere | shared::kWatched);
    // Marking a lent hold freezes it.
    commit(HoldAdded{child, hold.id, state_.clients.at(parent).find_hold(hold.id)->part});
  });
  inherit_loans(parent, child, fork);
  collect_releases(child);
  finish_event();
  return child;
}

ClientId Broker::resume_client(const Peer& peer, const std::string& secret, Nanos now) {
  begin_event(now);
  const auto found = state_.client_by_secret.find(secret);
  if (found == state_.client_by_secret.end()) fail(Code::not_found, "the daemon does not know this client");
  disconnect(found->second);
  change_peer(found->second, peer);
  return found->second;
}

void Broker::change_peer(ClientId client, const Peer& peer) {
  if (peer != peer_of(client)) commit(PeerChanged{client, peer});
}

void Broker::remove_client(ClientId client, Nanos now) {
  begin_event(now);
  disconnect(client);
  const Client& dead = state_.clients.at(client);
  const shared::Ledger ledger = ledgers_.at(client);
  while (!dead.making.empty()) resign(client, std::string(*dead.making.begin()));
  leave_channels(client);

  for_each_hold(client, [&](const Hold& hold) {
    const Buffer& buffer = state_.buffers.at(hold.part.buffer);
    const shared::HoldWord seen = ledger.read(hold.id);
    const bool in_use = seen.state == shared::HoldState::in_use;
    if (in_use && hold.part.writable && !seen.has(shared::kLent) &&
        !settings_.pools[buffer.pool].traits.reusable_after_writer_death &&
        !state_.segments.at(buffer.place.segment).tainted) {
      commit(SegmentTainted{buffer.place.segment});
    }
    if (in_use) settings_.control_tables[buffer.pool][buffer.cell].evict(dead.lock_token);
    if (!revoke(client, hold.id, seen)) release(client, hold.id);
  });
  for (PoolId pool = 0; pool < counters_.size(); ++pool) {
    if (!may(dead.peer, Right::write, pool)) continue;
    counters_[pool].hits += ledger.header().counters[pool].hits.load(std::memory_order_relaxed);
    counters_[pool].returned += ledger.header().counters[pool].returned.load(std::memory_order_relaxed);
  }
  start_tickets_sponsored_by(client);
  commit(ClientRemoved{client});
  ledgers_.erase(client);
  finish_event();
}

void Broker::handle(ClientId client, wire::Request request, Nanos now) {
  begin_event(now);
  ++requests_;
  const auto& answers = state_.clients.at(client).answers;
  for (const RequestId received : request.received) {
    if (answers.contains(received)) commit(AnswerForgotten{client, received});
  }
  // Those who waited for what it has released come before this request.
  collect_releases(client);
  finish_event();

  if (!has_reply(request.call)) {
    std::visit(
        [&]<class Message>(const Message& message) {
          if constexpr (wire::kTraitsOf<Message>.delivery == wire::Delivery::one_way) take(client, message);
        },
        request.call);
  } else if (const auto kept = answers.find(request.id); kept != answers.end()) {
    // A daemon before may not have got as far as publishing it.
    if (!std::holds_alternative<wire::Found>(kept->second) && !std::holds_alternative<wire::Borrow>(request.call)) {
      for (const wire::Grant& granted : grants_in(kept->second)) cells_to_reset_.push_back(granted.buffer);
    }
    output_.answers.push_back({client, request.id, kept->second});
  } else if (!waits_.has(client, request.id)) {
    run({.client = client,
         .id = request.id,
         .message = std::move(request.call),
         .since = now,
         .arrival = requests_,
         .uid = peer_of(client).uid});
  }
  finish_event();
}

void Broker::handle_release_signal(ClientId client, Nanos now) {
  begin_event(now);
  collect_returns(client);
  collect_releases(client);
  finish_event();
}

void Broker::advance(Nanos now) {
  begin_event(now);
  if (now >= next_aging_) age();
  finish_event();
}

void Broker::shrink_tables() {
  const auto shrink = [](auto& table) {
    if (table.size() < table.bucket_count() / 8) table.rehash(2 * table.size() + 1);
  };
  shrink(state_.names);
  shrink(state_.buffers);
}

Nanos Broker::next_deadline() const {
  const auto first = [](const auto& expiries) { return expiries.empty() ? kNever : expiries.begin()->first; };
  return std::min({waits_.next_deadline(), first(state_.ticket_expiries), first(state_.name_expiries), next_aging_});
}

wire::Welcome Broker::welcome(ClientId client) const {
  wire::Welcome welcome{wire::kVersion, {wire::kFeatures.begin(), wire::kFeatures.end()}};
  for (PoolId pool = 0; pool < settings_.pools.size(); ++pool) {
    welcome.pools.push_back(
        {.name = settings_.pools[pool].name,
         .memory = static_cast<std::uint32_t>(settings_.pools[pool].memory),
         .readable = may(peer_of(client), Right::read, pool),
         .writable = may_write(client, pool) && !settings_.pools[pool].removed && !settings_.pools[pool].traits.foreign,
         .device = settings_.pools[pool].device});
  }
  return welcome;
}

void Broker::commit(Record record) {
  state_.apply(record);
  output_.records.push_back(std::move(record));
}

void Broker::begin_event(Nanos now) {
  now_ = now;
  expire_tickets();
  expire_names();
  free_unheld_buffers();
}

void Broker::finish_event() {
  free_unheld_buffers();
  while (std::optional<Call> call = waits_.next_due(now_)) {
    if (settings_.on_woken) settings_.on_woken(&*call);
    run(std::move(*call));
    if (settings_.on_woken) settings_.on_woken(nullptr);
    free_unheld_buffers();
  }
  if (!charges_told_.empty()) review_allowances();
}

// Hello, Fork and GetMetrics are the server's, and only at their proper moments.
Broker::Outcome Broker::serve(Call& /*call*/, std::monostate /*unknown*/) { refuse_unknown_request(); }
Broker::Outcome Broker::serve(Call& /*call*/, const wire::Hello& /*hello*/) { refuse_unknown_request(); }
Broker::Outcome Broker::serve(Call& /*call*/, const wire::GetMetrics& /*get*/) { refuse_unknown_request(); }
void Broker::take(ClientId /*client*/, const wire::Fork& /*fork*/) {}

void Broker::take(ClientId client, const wire::Release& released) {
  for (const HoldId hold : released.holds) release(client, hold);
}

void Broker::run(Call call) {
  try {
    const auto dispatch = [&]<class Message>(const Message& message) -> Outcome {
      if constexpr (wire::kTraitsOf<Message>.delivery == wire::Delivery::one_way) {
        refuse_unknown_request();
      } else {
        return serve(call, message);
      }
    };
    Outcome outcome = std::visit(dispatch, call.message);
    if (auto* result = std::get_if<wire::Result>(&outcome)) return answer(call, std::move(*result));
    if (waits_.count(call.uid) >= settings_.limits.waits) {
      refuse_at_limit(call.uid, cat(settings_.limits.waits, " calls waiting at once"), "waits", "wait for less");
    }
    waits_.park(std::move(call), std::get<Wait>(std::move(outcome)));
  } catch (const Error& error) {
    answer(call, wire::failure_of(error));  // NOLINT(*-use-after-move)
  }
}

void Broker::answer(const Call& call, wire::Result result) {
  if (takes_effect(call.message) && !std::holds_alternative<wire::Failure>(result)) {
    const Client& client = state_.clients.at(call.client);
    const auto too_large = [&] {
      return client.answer_bytes > kMaxAnswerBytes ||
             (client.answer_bytes > kFewAnswerBytes &&
              state_.usage_of(client.peer.uid).answer_bytes > settings_.limits.queued_bytes);
    };
    while (client.answers.size() >= wire::kMaxRememberedReplies || too_large()) {
      commit(AnswerForgotten{call.client, client.answers.begin()->first});
    }
    commit(AnswerKept{call.client, call.id, result});
  }
  output_.answers.push_back({call.client, call.id, std::move(result)});
}

void Broker::cancel(ClientId client, RequestId request) {
  waits_.drop(client, request);
  const auto& answers = state_.clients.at(client).answers;
  const auto kept = answers.find(request);
  if (kept == answers.end()) return;
  const auto* joined = std::get_if<wire::Joined>(&kept->second);
  if (joined != nullptr && find_end(client, joined->end) != nullptr) remove_end(joined->end);
  if (const auto* elected = std::get_if<wire::Elected>(&kept->second)) resign(client, elected->name);
  for (const wire::Grant& granted : grants_in(kept->second)) release(client, granted.hold);
  commit(AnswerForgotten{client, request});
}

}  // namespace tensord::broker
