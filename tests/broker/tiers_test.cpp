// Random clients of a sparse pool with a disk, on a machine that fails, restarts and loses its power.

#include <gtest/gtest.h>

#include "broker/machine.hpp"
#include "support/trials.hpp"

namespace tensord::test {
namespace {

using broker::ClientId;

broker::Settings tiers_settings(std::uint64_t seed) {
  broker::Settings settings{.pools = {{.name = "main",
                                       .traits = {.granule = page_size(), .fast_granule = 2 * kMiB, .sparse = true},
                                       .capacity = (7 + seed % 5) * kMiB,
                                       .quota = seed % 3 == 0 ? std::optional(6 * kMiB) : std::nullopt,
                                       .writers = {.everyone = true},
                                       .prefixes = {"name "}}},
                            .linger = 20 * kSecond};
  if (seed % 4 == 1) settings.limits.names = 4;
  return settings;
}

// Each client does one thing at a time, and no two work on one name at once, so the right value is always known.
class TierTrial {
 public:
  explicit TierTrial(std::uint64_t seed)
      : random_(seed),
        machine_(tiers_settings(seed), {.phase = broker::DiskStatus::Phase::open,
                                        .spills = true,
                                        .capacity = (6 + seed % 7 * 3) * kMiB,
                                        .quota = seed % 5 == 0 ? std::optional(5 * kMiB) : std::nullopt}),
        has_old_clients_(seed % 2 == 0) {}

  void step() {
    const std::uint64_t kind = below(1000);
    if (workers_.size() < 4) {
      workers_[machine_.connect(1 + below(2), !has_old_clients_ || !chance(25))];
    } else if (kind < 450) {
      begin(std::next(workers_.begin(), static_cast<std::ptrdiff_t>(below(workers_.size())))->first);
    } else if (kind < 700) {
      machine_.finish_memory(chance(4));
    } else if (kind < 850) {
      machine_.finish_change(chance(8));
    } else if (kind < 950) {
      machine_.finish_read(chance(8));
    } else if (kind < 975) {
      machine_.pass(below(chance(80) ? kSecond : 40 * kSecond));
    } else if (kind < 985) {
      if (const auto& [id, worker] = *workers_.begin(); !worker.call) end(id);
    } else if (kind < 997) {
      machine_.restart(chance(50));
    } else {
      cut_power();
    }
    take_answers();
  }

  void wind_up() {
    settle();
    machine_.check_disk();
    while (!workers_.empty()) end(workers_.begin()->first);
    const ClientId root = machine_.connect(0, true);
    for (const auto& [name, known] : std::map(names_)) {
      ask(root, {wire::Remove{name}, {name}});
      settle();
    }
    end(root);
    for (int aging = 0; aging < 3; ++aging) machine_.pass(20 * kSecond);
    const broker::State& state = machine_.state();
    REQUIRE(state.segments.empty() && state.users.empty() && state.stored_bytes.empty() && state.name_count() == 0);
    machine_.check_disk();
  }

  [[nodiscard]] const Machine& machine() const { return machine_; }

 private:
  // What a name may hold. No bytes stand for no value.
  struct Version {
    std::vector<std::uint64_t> bytes;
    bool evictable = false;
    bool persistent = false;
    bool expires = false;
  };
  struct Asked {
    wire::Call call;
    std::vector<std::string> names{};
    std::vector<Version> versions{};
  };
  struct Worker {
    std::vector<wire::Grant> made;
    std::optional<Asked> call;
  };

  std::uint64_t below(std::uint64_t limit) { return random_() % limit; }
  bool chance(unsigned percent) { return below(100) < percent; }

  void ask(ClientId client, Asked asked) {
    busy_.insert(asked.names.begin(), asked.names.end());
    workers_[client].call = asked;
    machine_.send(client, std::move(asked.call));
  }
  void end(ClientId client) {
    machine_.kill(client);
    workers_.erase(client);
  }

  void begin(ClientId client) {
    Worker& worker = workers_.at(client);
    const std::vector<std::string> names{cat("name ", below(5)), cat("name ", 5 + below(5))};
    if (worker.call || busy_.contains(names[0]) || busy_.contains(names[1])) return;
    const std::uint64_t kind = below(100);
    if (!worker.made.empty() && kind < 4) return ask(client, {wire::Pin{worker.made[0].hold}});
    if (!worker.made.empty() && kind < 75) return put(client, names);
    if (!worker.made.empty() || kind < 45) {
      const std::uint64_t length = chance(30) ? below(20 * kKiB) : 1 + below(5 * kMiB / 2);
      return ask(client, {wire::Allocate{0, length, chance(50) ? 0 : kSecond}});
    }
    const std::string& name = names[below(2)];
    if (kind < 72) return ask(client, {wire::Get{name}, {name}});
    if (kind < 82) return ask(client, {wire::GetMany{names}, names});
    if (kind < 88) return ask(client, {wire::Remove{name}, {name}, {{}}});
    if (kind < 92) return ask(client, {wire::RemoveMany{names}, names, {{}, {}}});
    if (kind < 94) return ask(client, {wire::Trim{}});
    if (const auto found = machine_.state().names.find(name); found != machine_.state().names.end()) {
      Version version = names_.at(name).back();
      version.evictable = false;
      version.persistent = true;
      if (names_.at(name).size() == 1) ask(client, {wire::Persist{name, found->second.revision}, {name}, {version}});
    }
  }

  void put(ClientId client, const std::vector<std::string>& names) {
    const std::vector<wire::Grant>& made = workers_.at(client).made;
    const bool is_batch = made.size() == 2 && chance(60);
    wire::PutMany batch;
    Asked asked;
    for (std::size_t index = 0; index < (is_batch ? 2U : 1U); ++index) {
      const bool persistent = chance(25);
      Version version{.evictable = !persistent && chance(85), .persistent = persistent, .expires = chance(10)};
      wire::Put put{.name = names[is_batch ? index : below(2)],
                    .ttl = version.expires ? 1 + below(3 * kSecond) : 0,
                    .evictable = version.evictable,
                    .persist = persistent};
      for (const wire::Grant& grant : is_batch ? std::vector{made[index]} : made) {
        put.value.holds.push_back(grant.hold);
        version.bytes.push_back(machine_.read(grant));
      }
      asked.names.push_back(put.name);
      asked.versions.push_back(version);
      batch.puts.push_back(put);
    }
    asked.call = is_batch ? wire::Call(batch) : batch.puts[0];
    ask(client, asked);
  }

  void take_answers() {
    for (std::vector<broker::Answer> answers; !(answers = machine_.take_answers()).empty();) {
      for (const broker::Answer& answer : answers) take(answer.client, answer.result);
    }
  }

  void take(ClientId client, const wire::Result& result) {
    Worker& worker = workers_.at(client);
    const Asked asked = *std::exchange(worker.call, std::nullopt);
    for (const std::string& name : asked.names) busy_.erase(name);
    wire::Release release;
    std::size_t done = 0;
    if (const auto* failure = std::get_if<wire::Failure>(&result)) {
      const auto code = static_cast<Code>(failure->code);
      REQUIRE(code == Code::not_found || code == Code::out_of_memory || code == Code::system);
      if (code == Code::not_found) see(asked.names.at(0), {});
    } else if (const auto* grant = std::get_if<wire::Grant>(&result)) {
      machine_.write(*grant, ++last_bytes_);
      worker.made.push_back(*grant);
    } else if (const auto* pinned = std::get_if<wire::Pinned>(&result)) {
      machine_.lock(client, {{worker.made[0].segment, pinned->offset}, pinned->size});
    } else if (const auto* found = std::get_if<wire::Found>(&result)) {
      see(asked.names[0], found->grants, release);
    } else if (const auto* many = std::get_if<wire::FoundMany>(&result)) {
      std::span<const wire::Grant> rest = many->grants;
      for (std::size_t index = 0; index < many->items.size(); rest = rest.subspan(many->items[index++].parts))
        see(asked.names.at(index), rest.first(many->items[index].parts), release);
    } else if (const auto* served = std::get_if<wire::Revisions>(&result)) {
      done = served->revisions.size();
    } else if (!std::holds_alternative<wire::Trimmed>(result)) {
      REQUIRE(std::holds_alternative<wire::Published>(result) || std::holds_alternative<wire::Done>(result));
      done = 1;
    }
    for (std::size_t index = 0; index < done; ++index)
      names_[asked.names.at(index)] = {asked.versions.empty() ? Version() : asked.versions[index]};
    if (std::holds_alternative<wire::Put>(asked.call) || std::holds_alternative<wire::PutMany>(asked.call) ||
        worker.made.size() > 2) {
      for (const wire::Grant& grant : std::exchange(worker.made, {})) release.holds.push_back(grant.hold);
    }
    if (!release.holds.empty()) machine_.send(client, release);
  }

  void see(const std::string& name, std::span<const wire::Grant> grants, wire::Release& release) {
    std::vector<std::uint64_t> bytes;
    for (const wire::Grant& grant : grants) {
      bytes.push_back(machine_.read(grant));
      release.holds.push_back(grant.hold);
    }
    see(name, bytes);
  }
  void see(const std::string& name, const std::vector<std::uint64_t>& bytes) {
    const std::vector<Version>& possible = names_.try_emplace(name, 1).first->second;
    REQUIRE(std::ranges::any_of(possible, [&](const Version& version) {
      return version.bytes == bytes || (bytes.empty() && (version.evictable || version.expires));
    }));
  }

  void cut_power() {
    machine_.cut_power(chance(50), chance(50));
    for (const auto& [id, worker] : std::exchange(workers_, {})) {
      for (std::size_t index = 0; worker.call && index < worker.call->versions.size(); ++index)
        names_.try_emplace(worker.call->names[index], 1).first->second.push_back(worker.call->versions[index]);
    }
    for (auto& [name, possible] : names_) {
      for (Version& version : possible) {
        if (!version.persistent && !version.evictable) version = {};
      }
    }
    busy_.clear();
  }

  void settle() {
    for (int round = 0; round < 100; ++round) {
      while (machine_.finish_memory(false) || machine_.finish_change(false) || machine_.finish_read(false))
        take_answers();
      take_answers();
      if (std::ranges::none_of(workers_, [](const auto& worker) { return worker.second.call.has_value(); })) break;
      machine_.pass(kSecond);
    }
    while (machine_.finish_memory(false) || machine_.finish_change(false) || machine_.finish_read(false))
      take_answers();
  }

  std::mt19937_64 random_;
  Machine machine_;
  bool has_old_clients_;
  std::map<ClientId, Worker> workers_;
  std::map<std::string, std::vector<Version>> names_;
  std::set<std::string> busy_;
  std::uint64_t last_bytes_ = 0;
};

// BROKER_TEST_SEED and BROKER_TEST_RUNS repeat one run, or search further.
TEST(RandomTiers, NeverLoseAPersistentValueBringBackAnOldOneOrTouchLockedPages) {
  constexpr std::uint64_t kRuns = 20;
  const std::uint64_t first = from_environment("BROKER_TEST_SEED", 0);
  const std::uint64_t runs = from_environment("BROKER_TEST_RUNS", kRuns);
  std::set<std::size_t> records;
  for (std::uint64_t seed = first; seed < first + runs; ++seed) {
    int step = 0;
    try {
      TierTrial trial(seed);
      for (; step < 1200; ++step) trial.step();
      trial.wind_up();
      records.insert(trial.machine().records_seen.begin(), trial.machine().records_seen.end());
    } catch (const std::exception& error) {
      FAIL() << "seed " << seed << ", step " << step << ": " << error.what();
    }
  }
  for (std::size_t kind = broker::Record(broker::RangeAdded{}).index(); kind < std::variant_size_v<broker::Record>;
       ++kind)
    EXPECT_TRUE(runs < kRuns || records.contains(kind)) << "no record of kind " << kind;
}

}  // namespace
}  // namespace tensord::test
