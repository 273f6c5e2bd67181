// Random clients, and a random system, against the broker. The model checks every event.

#include <gtest/gtest.h>

#include <random>

#include "broker/model.hpp"
#include "broker/rig.hpp"
#include "broker/state/snapshot.hpp"
#include "journal/encoding.hpp"

namespace tensord::test {
namespace {

using Use = Model::Use;

constexpr Nanos kLinger = 20 * kSecond;
constexpr Nanos kRetryInterval = 250 * kMillisecond;
constexpr unsigned kTraitCombinations = 64;

memory::Traits traits_of(std::uint64_t bits) {
  const auto bit = [&](int index) { return (bits >> index & 1) != 0; };
  return {.granule = bit(0) ? 512 * kKiB : 4 * kKiB,
          .fast_granule = 2 * kMiB,
          .divisible = !bit(1),
          .zeroed_by_system = !bit(2),
          .read_only_descriptor = !bit(3),
          .reusable_after_writer_death = !bit(4),
          .foreign = bit(5)};
}

// Root does anything. User 1 writes the first pool, users 2 and 3 both, and user 4 only reads the first.
broker::Settings settings_of(std::uint64_t seed) {
  return {.pools = {{.name = "first",
                     .traits = traits_of(seed),
                     .capacity = (3 + seed % 5) * kMiB,
                     .writers = {.uids = {1, 2}, .gids = {30}},
                     .readers = {.everyone = true},
                     .prefixes = {"first/"}},
                    {.name = "second",
                     .traits = traits_of(seed / 3),
                     .capacity = 9 * kMiB,
                     .quota = 3 * kMiB,
                     .writers = {.gids = {20, 30}},
                     .readers = {.uids = {1}},
                     .prefixes = {"second/"}}},
          .linger = kLinger};
}

class Simulation {
 public:
  explicit Simulation(std::uint64_t seed) : random_(seed), rig_(settings_of(seed)) {
    model_.settings = settings_of(seed);
    model_.now = rig_.now;
    // Runs that store little keep their pools turning over, and runs without garbage are checked more tightly.
    stores_ = chance(70);
    lies_ = chance(40);
  }

  void step() {
    if (model_.clients.size() < 3) return connect();
    const ClientId client = pick(model_.clients);
    const std::uint64_t kind = below(100);
    if (kind < 20) return allocate(client);
    if (kind < 38) return let_go(client);
    if (kind < 50) return finish_segment(chance(8));
    if (kind < 54) return pass(below(chance(90) ? kSecond : 2 * kLinger));
    if (kind < 56) return nudge(client);
    if (kind < 58) return reconnect(client);
    if (kind < 60) return cancel(client);
    if (kind < 62) return model_.clients.size() < 6 ? fork(client) : kill(client);
    if (kind < 64) return kill(client);
    if (kind < 65) return lies_ ? scribble(client) : connect();
    if (kind < 66) return request(client, wire::Trim{});
    if (kind < 68) return request(client, wire::ListPools{});
    if (kind < 69) return request(client, wire::ListHolds{model_.clients.at(pick(model_.clients)).peer.pid});
    if (kind < 71) return import(client);
    if (kind < 73) return await_returns(client);
    if (kind < 79 && stores_) return watch(client);
    if (stores_) use_values(client);
  }

  // What a compacted journal would hold is the whole state.
  void check_snapshot() {
    broker::State rebuilt(2);
    broker::snapshot(rig_.broker.state(), [&](const broker::Record& record) { replay(record, rebuilt); });
    REQUIRE(rebuilt == rig_.broker.state());
  }

  void wind_up() {
    while (!model_.clients.empty()) kill(pick(model_.clients));
    connect(0);
    const ClientId root = pick(model_.clients);
    while (!model_.names.empty()) request(root, wire::Remove{pick(model_.names)});
    kill(root);
    while (!uncommitted().empty()) finish_segment(false);
    // The tickets expire, and then it takes two agings.
    for (int round = 0; round < 3; ++round) pass(kLinger);

    const broker::State& state = rig_.broker.state();
    REQUIRE(rig_.broker.next_deadline() == kNever && replayed_ == state);
    REQUIRE(state.segments.empty() && state.buffers.empty() && state.stored_bytes.empty() &&
            state.sponsored_tickets.empty());
    REQUIRE(state.users.empty() && state.name_expiries.empty() && state.evictable_names.empty());
    REQUIRE(state.client_by_secret.empty() && state.ticket_expiries.empty() && state.lock_tokens.taken() == 0);
    for (const broker::PoolUsage& pool : state.pools) {
      REQUIRE(pool.cells.taken() == 0 && pool == broker::PoolUsage{.cells = pool.cells});
    }
  }

  // The kinds of record and of result that have come up.
  std::set<std::size_t> records_seen;
  std::set<std::size_t> results_seen;

 private:
  std::uint64_t below(std::uint64_t limit) { return random_() % limit; }
  bool chance(unsigned percent) { return below(100) < percent; }
  template <class Map>
  typename Map::key_type pick(const Map& map) {
    return std::next(map.begin(), static_cast<std::ptrdiff_t>(below(map.size())))->first;
  }
  Nanos any_timeout() { return chance(35) ? 0 : chance(30) ? kNever : below(2 * kSecond); }
  std::string any_name() { return std::array{"a", "b", "first/c", "second/d"}[below(4)]; }
  std::string any_ticket() { return cat("an unguessable ticket ", below(3)); }
  // One that is not there, now and then.
  HoldId any_hold(ClientId client) {
    const auto& holds = model_.clients.at(client).holds;
    for (int attempt = 0; attempt < 4 && !holds.empty(); ++attempt) {
      const HoldId hold = pick(holds);
      if (holds.at(hold).use == Use::in_use || holds.at(hold).use == Use::garbage) return hold;
    }
    return random_();
  }
  wire::Value any_value(ClientId client) {
    wire::Value value{.holds = {any_hold(client)}, .content = {.index = cat(random_())}};
    while (chance(25)) value.holds.push_back(any_hold(client));
    return value;
  }

  // By way of the journal's encoding.
  void replay(const broker::Record& record, broker::State& state) {
    encoded_.clear();
    journal::encode(record, encoded_);
    std::string_view bytes = encoded_.view();
    state.apply(journal::decode_record(bytes));
    REQUIRE(bytes.empty());
    records_seen.insert(record.index());
  }

  void observe() {
    rig_.broker.publish();
    const broker::Output output = std::exchange(rig_.broker.output(), {});
    for (const broker::Record& record : output.records) replay(record, replayed_);
    for (const broker::Answer& answer : output.answers) results_seen.insert(answer.result.index());
    model_.observe(output, rig_.broker.state());
    REQUIRE(replayed_ == rig_.broker.state() && rig_.broker.next_deadline() > rig_.now);
  }

  void connect() { connect(static_cast<broker::Uid>(below(5))); }
  void connect(broker::Uid uid) {
    const broker::Peer peer{.uid = uid, .gids = {10 * uid}, .pid = static_cast<std::int32_t>(1 + below(3))};
    admit(rig_.add_client(peer), {.peer = peer});
  }
  void admit(ClientId id, Model::Client client) {
    client.secret = rig_.broker.state().clients.at(id).secret;
    model_.clients[id] = std::move(client);
    observe();
  }

  void kill(ClientId client) {
    model_.remove_client(client);
    rig_.kill(client);
    observe();
  }

  void fork(ClientId parent) {
    Model::Client child{.peer = model_.clients.at(parent).peer};
    std::map<HoldId, std::uint64_t> inherited;
    for (const auto& [id, hold] : model_.clients.at(parent).holds) {
      if (hold.use != Use::in_use || chance(10)) continue;
      child.holds[id] = hold;
      inherited[id] = model_.buffers.at(hold.part.buffer).grant.length;
    }
    admit(rig_.fork(parent, inherited), child);
  }

  // The daemon has now heard of all that the client has released.
  void heard(ClientId id) {
    observe();
    Model::Client& client = model_.clients.at(id);
    client.owes_nudge = false;
    for (const auto& [number, hold] : client.holds) REQUIRE(hold.use != Use::released);
  }

  void nudge(ClientId client) {
    rig_.broker.handle_release_signal(client, rig_.now);
    heard(client);
  }

  void request(ClientId id, const wire::Call& call) {
    Model::Client& client = model_.clients.at(id);
    wire::Request request{.id = ++last_request_, .call = call};
    while (client.unacknowledged.size() > 2) {
      request.received.push_back(pick(client.unacknowledged));
      client.unacknowledged.erase(request.received.back());
    }
    client.unanswered[request.id] = {call, rig_.now};
    rig_.broker.handle(id, request, rig_.now);
    heard(id);
  }

  // For calls without a reply. `change` is their effect on the model, which must follow that of earlier releases.
  void notify(ClientId client, const wire::Call& call, const std::function<void()>& change) {
    nudge(client);
    change();
    ++last_request_;
    REQUIRE(rig_.broker.take_one_way(client, last_request_) && !rig_.broker.take_one_way(client, last_request_));
    rig_.broker.handle(client, {.call = call}, rig_.now);
    observe();
  }

  // As if the replies that it has not acknowledged had been lost.
  void reconnect(ClientId id) {
    Model::Client& client = model_.clients.at(id);
    auto again = std::exchange(client.unanswered, {});
    again.merge(client.unacknowledged);
    if (chance(50)) rig_.broker.disconnect(id);
    REQUIRE(rig_.broker.resume_client(client.peer, rig_.broker.state().clients.at(id).secret, rig_.now) == id);
    for (auto& [number, request] : again) {
      request.since = rig_.now;
      client.unanswered[number] = request;
      rig_.broker.handle(id, {.id = number, .call = request.call}, rig_.now);
      heard(id);
    }
  }

  void cancel(ClientId id) {
    const Model::Client& client = model_.clients.at(id);
    const auto& requests = chance(50) ? client.unanswered : client.unacknowledged;
    const RequestId request = requests.empty() ? random_() : pick(requests);
    notify(id, wire::Cancel{request}, [&] { model_.cancel(id, request); });
  }

  void allocate(ClientId client) {
    for (auto& [id, hold] : model_.clients.at(client).holds) {
      if (hold.use != Use::cached || chance(50)) continue;
      wire::Grant& grant = model_.buffers.at(hold.part.buffer).grant;
      grant.length = grant.size - below(kAlignment);
      // The model has dropped those that were revoked.
      REQUIRE(rig_.ledger(client).try_reuse(id, grant.length));
      hold.use = Use::in_use;
      return;
    }
    const std::uint64_t length = chance(15)   ? below(2) * below(8 * kKiB)
                                 : chance(65) ? kMiB - below(3) * 300 * kKiB
                                              : kMiB + 1 + below(5) * 500 * kKiB;
    request(client, wire::Allocate{chance(30) ? 1U : 0U, length, any_timeout()});
  }

  void import(ClientId client) {
    const std::string watcher = chance(80) ? model_.clients.at(pick(model_.clients)).secret : "";
    request(client, wire::Import{chance(30) ? 1U : 0U, (3 + below(2)) * 512 * kKiB, chance(70), watcher});
  }

  void await_returns(ClientId id) {
    nudge(id);
    Model::Client& client = model_.clients.at(id);
    const std::vector<SegmentId> taken = chance(50) ? model_.returned(client) : std::vector<SegmentId>();
    for (const SegmentId segment : taken) client.imports.erase(segment);
    request(id, wire::AwaitReturns{taken, any_timeout()});
  }

  // Like the library, it has one request at a time for a watch.
  void watch(ClientId id) {
    Model::Client& client = model_.clients.at(id);
    if (client.watches.empty())
      return request(id, wire::Watch{++last_watch_, 0, std::array{"", "", "second/", "a"}[below(4)]});
    const std::uint64_t number = pick(client.watches);
    if (chance(5)) return notify(id, wire::Unwatch{number}, [&] { client.watches.erase(number); });
    const auto is_watching = [](const auto& entry) { return std::holds_alternative<wire::Watch>(entry.second.call); };
    if (std::ranges::none_of(client.unanswered, is_watching))
      request(id,
              wire::Watch{.watch = number, .position = client.watches.at(number).position, .timeout = any_timeout()});
  }

  void let_go(ClientId id) {
    Model::Client& client = model_.clients.at(id);
    if (client.holds.empty()) return;
    const HoldId number = pick(client.holds);
    if (chance(15)) return notify(id, wire::Release{{number, number}}, [&] { client.holds.erase(number); });
    // A hold that another thread is reclaiming still has a handle.
    for (const auto& [request, waiting] : client.unanswered) {
      if (std::holds_alternative<wire::Reclaim>(waiting.call)) return;
    }
    Model::Hold& hold = client.holds.at(number);
    const shared::Ledger ledger = rig_.ledger(id);
    if (hold.use == Use::in_use && chance(70) && ledger.try_cache(number)) {
      hold.use = Use::cached;
      return require_private(hold.part.buffer);
    }
    if (hold.use == Use::released || (hold.use == Use::cached && chance(80))) return;
    const bool was_shared =
        hold.use == Use::in_use && !client.spoiled_ring && ledger.read(number).has(shared::kElsewhere);
    const bool wakes = ledger.release(number);
    // It may be the last thing that keeps the buffer, or that keeps another holder from reclaiming it.
    if (was_shared && rig_.broker.state().buffers.at(hold.part.buffer).daemon_refs == 0) REQUIRE(wakes);
    client.owes_nudge |= wakes;
    hold.use = hold.use == Use::garbage || client.spoiled_ring ? Use::garbage : Use::released;
    client.owes_nudge&& chance(80) ? nudge(id) : observe();
  }

  // What a client may cache, it will write again without asking.
  void require_private(BufferId id) {
    const broker::Buffer& buffer = rig_.broker.state().buffers.at(id);
    REQUIRE(buffer.holds.size() == 1 && buffer.daemon_refs == 0 && !model_.settings.pools[buffer.pool].traits.foreign);
    for (const auto& [key, gradient] : model_.gradients) REQUIRE(key.first != id);
    observe();
  }

  void scribble(ClientId id) {
    Model::Client& client = model_.clients.at(id);
    const shared::Ledger ledger = rig_.ledger(id);
    if (chance(30)) {
      shared::LedgerHeader& header = ledger.header();
      for (auto* word : {&header.ring_put, &header.ring_taken, &header.ring_overflowed}) *word = random_();
      for (auto& slot : header.ring) slot = chance(90) ? below(16) : random_();
      client.spoiled_ring = true;
    }
    for (auto& [number, hold] : client.holds) {
      if (hold.use != Use::released && chance(50)) continue;
      // A client may freeze its own hold at any time, so kLent is no lie.
      ledger.entry(number).word =
          (chance(20) ? random_() : number - shared::slot_of(number) + below(128)) & ~shared::kLent;
      ledger.entry(number).length = random_() >> below(64);
      hold.use = Use::garbage;
      model_.buffers.at(hold.part.buffer).length_known = false;
    }
  }

  void use_values(ClientId client) {
    const std::uint64_t kind = below(100);
    const auto base = static_cast<std::uint32_t>(below(2));
    const std::uint64_t revision = model_.revision - std::min(model_.revision, below(3));
    const std::string name = any_name();
    // The model takes evictions to follow an event's answers, so the request's own releases must not cause one.
    const bool evictable = name == "b" || name == "second/d";
    if (evictable) nudge(client);
    if (kind < 4) {
      return request(client, wire::PutMany{{{any_name(), any_value(client), chance(30)},
                                            {any_name(), any_value(client), false, chance(30)}}});
    }
    if (kind >= 34 && kind < 38) return request(client, wire::GetMany{{name, any_name(), any_name()}, chance(30)});
    if (kind >= 48 && kind < 50) return request(client, wire::RemoveMany{{name, any_name()}});
    if (kind < 8) {
      const std::uint64_t present = model_.names.contains(name) ? model_.names.at(name).revision : 0;
      return request(client, wire::Put{.name = name,
                                       .value = any_value(client),
                                       .replace_up_to = chance(70) ? present : revision,
                                       .exactly = true,
                                       .keep_retention = chance(50)});
    }
    if (kind < 18) {
      return request(client, wire::Put{name, any_value(client), chance(30), chance(20), revision,
                                       chance(25) ? 1 + below(kSecond) : 0, evictable && chance(80)});
    }
    if (kind < 38) {
      return request(client, wire::Get{name, chance(70) ? 0 : revision, any_timeout(), chance(25), chance(30)});
    }
    if (kind < 50) return request(client, wire::Remove{name});
    if (kind < 54) return notify(client, wire::Resign{name}, [&] { model_.resign(client, name); });
    if (kind < 62) {
      const std::string sponsor = chance(70) ? model_.clients.at(pick(model_.clients)).secret : "";
      return request(client, wire::Share{any_ticket(), any_value(client), 1 + below(3 * kSecond), base + 1, sponsor});
    }
    if (kind < 72) return request(client, wire::Claim{any_ticket()});
    if (kind < 82) {
      return request(client, wire::SetGradient{any_hold(client), base, chance(85) ? any_value(client) : wire::Value{}});
    }
    if (kind < 88) return request(client, wire::GetGradient{any_hold(client), base});
    if (kind < 93) return request(client, wire::CountHolders{any_hold(client)});
    request(client, wire::Reclaim{any_hold(client), any_timeout()});
  }

  [[nodiscard]] std::map<SegmentId, Model::Segment> uncommitted() const {
    auto segments = model_.segments;
    std::erase_if(segments, [](const auto& entry) { return entry.second.committed; });
    return segments;
  }

  void finish_segment(bool fails) {
    if (uncommitted().empty()) return;
    const SegmentId segment = pick(uncommitted());
    if (fails) {
      model_.system_refuses_until = rig_.now + kRetryInterval;
      const Code code = chance(80) ? Code::out_of_memory : Code::system;
      rig_.broker.segment_failed(segment, {static_cast<std::uint32_t>(code), "no"}, rig_.now);
    } else {
      model_.segments.at(segment).committed = true;
      rig_.broker.segment_committed(segment, rig_.now);
    }
    observe();
  }

  // Like the server, it wakes the broker only when that has asked for it.
  void pass(Nanos duration) {
    model_.now = rig_.now += duration;
    model_.expire();
    if (rig_.broker.next_deadline() <= rig_.now) rig_.broker.advance(rig_.now);
    observe();
  }

  std::mt19937_64 random_;
  Rig rig_;
  Model model_;
  broker::State replayed_{2};
  journal::Bytes encoded_;
  RequestId last_request_ = 0;
  std::uint64_t last_watch_ = 0;
  bool stores_ = false;
  bool lies_ = false;
};

// BROKER_TEST_SEED and BROKER_TEST_RUNS repeat one run, or search further.
TEST(RandomBroker, AgreesWithANaiveModelOverEveryMemoryTrait) {
  const std::uint64_t first = from_environment("BROKER_TEST_SEED", 0);
  const std::uint64_t runs = from_environment("BROKER_TEST_RUNS", kTraitCombinations);
  std::set<std::size_t> records;
  std::set<std::size_t> results;
  for (std::uint64_t seed = first; seed < first + runs; ++seed) {
    Simulation simulation(seed);
    int step = 0;
    try {
      for (; step < 400; ++step) {
        simulation.step();
        if (step % 20 == 0) simulation.check_snapshot();
      }
      simulation.wind_up();
    } catch (const std::exception& error) {
      FAIL() << "seed " << seed << ", step " << step << ": " << error.what();
    }
    records.merge(simulation.records_seen);
    results.merge(simulation.results_seen);
  }
  if (runs < kTraitCombinations) return;
  EXPECT_EQ(records.size(), std::variant_size_v<broker::Record> - 25)
      << "every kind of record but PeerChanged, the channels', and those of long forks, sparse segments and disks: "
      << testing::PrintToString(records);
  EXPECT_EQ(results.size(), 15) << "every kind of result that these calls have";
}

}  // namespace
}  // namespace tensord::test
