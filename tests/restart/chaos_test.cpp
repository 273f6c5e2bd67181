// Kills the daemon and its clients at random under mixed load, stops and continues the daemon and the keeper, and makes
// requests that crash the daemon. Each worker keeps a model of what was acknowledged to
// it, in memory that outlives it, and checks every answer against that.
//
// CHAOS_KILLS and CHAOS_SEED change the run. The seed fixes every choice but not the timing.

#include <sys/mman.h>
#include <sys/wait.h>

#include <csignal>
#include <deque>
#include <random>
#include <thread>

#include "base/time.hpp"
#include "support/tensors.hpp"
#include "support/trials.hpp"

namespace tensord::test {
namespace {

constexpr int kWorkers = 3;
constexpr int kNames = 6;

// A stamp fixes a tensor's size and every word of it. 0 stands for no tensor.
using Stamp = std::uint64_t;

std::int64_t words_of(Stamp stamp) { return static_cast<std::int64_t>(stamp % 16 == 0 ? 140000 : 2 + stamp % 3 * 500); }

Tensor stamped(const Client& client, Stamp stamp) {
  Tensor tensor = client.empty({words_of(stamp)}, DType::uint64, {.timeout = kPatient});
  auto* words = static_cast<Stamp*>(tensor.mutable_raw_data());
  words[0] = stamp;
  for (std::size_t done = 1; done < tensor.size(); done *= 2) {
    std::memcpy(words + done, words, std::min(done, tensor.size() - done) * sizeof(Stamp));
  }
  return tensor;
}

Stamp stamp_of(const Tensor& tensor) {
  const auto* words = static_cast<const Stamp*>(tensor.raw_data());
  REQUIRE(tensor.shape()[0] == words_of(words[0]) &&
          std::memcmp(words, words + 1, tensor.nbytes() - sizeof(Stamp)) == 0);
  return words[0];
}

struct Model {
  struct Name {
    Stamp acknowledged = 0;
    Stamp intended = 0;  // It differs while a call is in flight, and after a death in one either may be true.
  };
  struct Ticket {
    std::array<char, 128> text{};
    Stamp stamp = 0;
    // The claims that are left are at least one number and at most the other.
    int least = 0;
    int most = 0;
  };
  enum class Life { mortal, spared, doomed };

  std::array<Name, kNames> names;
  Ticket ticket;
  Stamp last_stamp = 0;
  std::uint64_t last_revision = 0;
  std::uint64_t puts_begun = 0;
  std::uint64_t puts_acknowledged = 0;
  std::atomic<std::uint64_t> steps = 0;
  std::atomic<Life> life = Life::mortal;
};

// What the test, the workers and their children share.
struct Shared {
  std::array<Model, kWorkers> models;
  std::atomic<std::uint64_t> messages = 0;
  std::atomic<bool> failed = false;
  std::array<char, 1024> failure{};

  void check(const std::function<void()>& body) {
    try {
      body();
    } catch (const std::exception& error) {
      if (!failed.exchange(true)) std::strncpy(failure.data(), error.what(), failure.size() - 1);
    }
  }
};

template <class Call>
bool succeeds(Code refusal, Call call) {
  try {
    call();
    return true;
  } catch (const Error& error) {
    if (error.code() != refusal) throw;
    return false;
  }
}

class Worker {
 public:
  Worker(const Daemon& daemon, Shared& shared, int number, std::uint64_t seed)
      : client_(daemon.connect()), shared_(shared), model_(shared.models.at(number)), number_(number), random_(seed) {
    for (int index = 0; index < kNames; ++index) {
      Model::Name& name = model_.names.at(index);
      const Stamp found = look_up(name_of(number, index));
      REQUIRE(found == name.acknowledged || found == name.intended);
      name = {found, found};
    }
  }

  void step() {
    const std::uint64_t kind = random_() % 100;
    const int index = static_cast<int>(random_() % kNames);
    ++model_.steps;
    if (kind < 25) return put(index);
    if (kind < 35) return remove(index);
    if (kind < 53) return REQUIRE(look_up(name_of(number_, index)) == model_.names.at(index).acknowledged);
    if (kind < 68) return static_cast<void>(look_up(name_of(static_cast<int>(random_() % kWorkers), index)));
    if (kind < 83) return model_.ticket.stamp == 0 ? share() : claim();
    if (kind < 95) return keep(stamped(client_, next_stamp()));
    if (kind < 98) return give_up_making();
    if (kind < 99) return fork();
    client_.trim();
  }

  // Checks the model one last time, and removes all that is in it.
  void wind_up() {
    for (int index = 0; index < kNames; ++index) remove(index);
    while (model_.ticket.stamp != 0) claim();
  }

 private:
  static std::string name_of(int worker, int index) { return cat(worker, "/", index); }
  Stamp next_stamp() { return ++model_.last_stamp * kWorkers + number_; }

  void keep(const Tensor& tensor) {
    held_.emplace_back(tensor, stamp_of(tensor));
    if (held_.size() <= 6) return;
    REQUIRE(stamp_of(held_.front().first) == held_.front().second);
    held_.pop_front();
  }

  Stamp look_up(const std::string& name) {
    Tensor tensor;
    if (!succeeds(Code::not_found, [&] { tensor = client_.get(name).tensor(); })) return 0;
    keep(tensor);
    return stamp_of(tensor);
  }

  // A put or a remove that took effect twice would be refused the second time, or would use up a second revision.
  void put(int index) {
    Model::Name& name = model_.names.at(index);
    const Stamp stamp = next_stamp();
    const Tensor tensor = stamped(client_, stamp);
    name.intended = stamp;
    ++model_.puts_begun;
    const std::uint64_t revision = client_.put(name_of(number_, index), tensor, {.replace = name.acknowledged != 0});
    name.acknowledged = stamp;
    ++model_.puts_acknowledged;
    REQUIRE(revision > std::exchange(model_.last_revision, revision));
  }

  void remove(int index) {
    Model::Name& name = model_.names.at(index);
    name.intended = 0;
    REQUIRE(succeeds(Code::not_found, [&] { client_.remove(name_of(number_, index)); }) == (name.acknowledged != 0));
    name.acknowledged = 0;
  }

  // A ticket whose text died with its maker would rightly stay, and hide a leak. So the worker is spared meanwhile.
  void share() {
    const Stamp stamp = next_stamp();
    const Tensor tensor = stamped(client_, stamp);
    if (auto mortal = Model::Life::mortal; !model_.life.compare_exchange_strong(mortal, Model::Life::spared)) return;
    model_.ticket = {.stamp = stamp, .least = 3, .most = 3};
    tensor.share({.ttl = kForever, .claims = 3}).copy(model_.ticket.text.data(), model_.ticket.text.size() - 1);
    model_.life = Model::Life::mortal;
  }

  void claim() {
    Model::Ticket& ticket = model_.ticket;
    const bool must_work = ticket.least-- > 0;
    Tensor tensor;
    if (!succeeds(Code::not_found, [&] { tensor = client_.claim(ticket.text.data()).tensor(); })) {
      REQUIRE(!must_work);
      ticket.stamp = 0;
      return;
    }
    REQUIRE(ticket.most-- > 0 && stamp_of(tensor) == ticket.stamp);
    keep(tensor);
  }

  // If a resignation were lost, all workers would wait for it.
  void give_up_making() {
    const auto refuse = []() -> Value { fail(Code::closed, "no"); };
    REQUIRE(!succeeds(Code::closed, [&] { client_.get_or_put("never made", refuse, {.timeout = kPatient}); }));
  }

  // The parent lets go at once and allocates, which would overwrite what the child had not been given.
  void fork() {
    if (child_ != 0) REQUIRE(::waitpid(child_, nullptr, 0) == child_);
    child_ = ::fork();
    REQUIRE(child_ >= 0);
    if (child_ != 0) return held_.clear();
    shared_.check([&] {
      for (int round = 0; round < 3; ++round) {
        stamped(client_, 1);
        client_.trim();
        for (const auto& [tensor, stamp] : held_) REQUIRE(stamp_of(tensor) == stamp);
      }
    });
    ::_exit(0);
  }

  Client client_;
  Shared& shared_;
  Model& model_;
  int number_;
  std::mt19937_64 random_;
  std::deque<std::pair<Tensor, Stamp>> held_;
  pid_t child_ = 0;
};

// Each sender's messages count up, and a blocking receiver misses none from its first on.
void send_for_ever(const Daemon& daemon, std::uint64_t generation) {
  const Client client = daemon.connect();
  const Sender sender = client.sender("in", {.min_receivers = 1});
  for (Stamp stamp = generation << 32;;) sender.send(stamped(client, ++stamp));
}

void receive_for_ever(const Daemon& daemon, Shared& shared, bool forwards) {
  const Client client = daemon.connect();
  const Receiver receiver = client.receiver(forwards ? "in" : "out", {.depth = 4});
  const Sender sender = forwards ? client.sender("out", {.min_receivers = 1}) : Sender();
  std::map<std::uint64_t, Stamp> last_by_sender;
  std::deque<std::pair<Tensor, Stamp>> kept;
  while (true) {
    const Tensor tensor = receiver.recv().tensor();
    const Stamp stamp = stamp_of(tensor);
    const Stamp last = std::exchange(last_by_sender[stamp >> 32], stamp);
    // What a forwarder had taken dies with it, and its successor may overtake it.
    REQUIRE(forwards ? last == 0 || stamp == last + 1 : stamp != last);
    if (forwards) sender.send(tensor);
    if (!forwards) ++shared.messages;
    if (stamp % 5 == 0) kept.emplace_back(tensor, stamp);
    if (kept.size() > 3) kept.pop_front();
    for (const auto& [earlier, its_stamp] : kept) REQUIRE(stamp_of(earlier) == its_stamp);
    // Leaves the cores to the others.
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
}

class Chaos : public testing::Test {
 protected:
  // The workers, and then a sender, a forwarder and a receiver.
  static constexpr int kProcesses = kWorkers + 3;

  ~Chaos() override { ::munmap(&shared, sizeof shared); }

  void start(int number) {
    processes.at(number).emplace([this, number, seed = random(), generation = ++started](const Line&) {
      shared.check([&] {
        if (number == kWorkers) send_for_ever(daemon, generation);
        if (number > kWorkers) receive_for_ever(daemon, shared, number == kWorkers + 1);
        for (Worker worker(daemon, shared, number, seed);;) worker.step();
      });
    });
  }

  // A call of its may still be on its way until the daemon has seen it end.
  void kill_client(int number) {
    const auto is_doomed = [&] {
      auto mortal = Model::Life::mortal;
      return shared.failed || shared.models.at(number).life.compare_exchange_strong(mortal, Model::Life::doomed);
    };
    ASSERT_TRUE(number >= kWorkers || eventually(is_doomed));
    const pid_t pid = processes.at(number).value().pid();
    processes.at(number).reset();
    if (random() % 2 == 0) kill_daemon();
    ASSERT_TRUE(eventually([&] { return std::ranges::count(observer.clients(), pid, &ClientInfo::pid) == 0; }));
    if (number < kWorkers) shared.models.at(number).life = Model::Life::mortal;
  }

  void kill_daemon() {
    daemon.crash(observer.status().pid);
    ++kills;
    if (random() % 8 != 0) return;
    // And its successor, while that recovers.
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 20000));
    const pid_t keeper = daemon.keeper().pid();
    const std::string child = read_file(cat("/proc/", keeper, "/task/", keeper, "/children"));
    if (child.empty()) return;
    daemon.crash(std::stoi(child));
    ++kills;
  }

  // One that is stopped holds up only those who need it.
  void pause_daemon_or_keeper() {
    const ServingProcess serving(observer.status().pid);
    const std::uint64_t whom = random() % 3;
    ++pauses;
    if (whom != 0) daemon.keeper().stop();
    if (whom != 1) serving.stop();
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 50000));
    if (whom == 1) {
      // More than the keeper's socket has room for.
      for (int count = 0; count < 100; ++count) static_cast<void>(daemon.connect());
      EXPECT_TRUE(all_go_on());
    }
    serving.signal(SIGCONT);
    if (random() % 2 == 0) {
      daemon.crash(serving.pid());
      ++kills;
    }
    daemon.keeper().signal(SIGCONT);
  }

  void leave_daemon_to_the_watchdog() {
    const ServingProcess serving(observer.status().pid);
    daemon.allow_deaths(1);
    serving.stop();
    // It is continued so that it can abort, and may answer once more while another of its threads does that.
    EXPECT_TRUE(eventually([&] { return observer.status().pid != serving.pid(); }));
  }

  // Its text is new each time, since the like of a refused request crashes nothing.
  void make_a_fatal_request() {
    daemon.allow_deaths(2);
    EXPECT_ERROR(system, "has crashed the daemon twice", observer.get("fault/throw", {.newer_than = ++fatal_requests}));
  }

  [[nodiscard]] std::uint64_t steps() const {
    std::uint64_t sum = 0;
    for (const Model& model : shared.models) sum += model.steps;
    return sum;
  }
  // The keeper's sockets and shared memory, but not what it replaces at each start.
  [[nodiscard]] std::size_t stored() {
    std::size_t count = 0;
    for (const auto& entry : std::filesystem::directory_iterator(cat("/proc/", daemon.keeper().pid(), "/fd"))) {
      std::error_code closed;
      const std::string file = std::filesystem::read_symlink(entry, closed);
      count += file.starts_with("socket:") || (file.starts_with("/memfd:") && !contains(file, "config"));
    }
    return count;
  }
  // No process is stuck, as it would be after a lost wake-up.
  [[nodiscard]] bool all_go_on() const {
    std::vector<std::pair<const std::atomic<std::uint64_t>*, std::uint64_t>> counts{
        {&shared.messages, shared.messages}};
    for (const Model& model : shared.models) counts.emplace_back(&model.steps, model.steps);
    const auto has_risen = [](const auto& count) { return *count.first > count.second + 8; };
    return eventually([&] { return shared.failed || std::ranges::all_of(counts, has_risen); });
  }

  Shared& shared =
      *new (::mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0)) Shared;
  std::mt19937_64 random{from_environment("CHAOS_SEED", 1)};
  // Small enough that allocations take caches back, and quick to give memory back.
  Daemon daemon{cat("linger = '50ms'\n", pool_config("48MiB")),
                write_no_core_files,
                {kSanitized ? "--watchdog=6s" : "--watchdog=2s"},
                program("faulty_daemon")};
  Client observer = daemon.connect();
  std::array<std::optional<Process>, kProcesses> processes;
  std::uint64_t started = 0;
  std::uint64_t kills = 0;
  std::uint64_t pauses = 0;
  std::uint64_t fatal_requests = 0;
};

TEST_F(Chaos, NothingIsLostDoubledCorruptedOrLeaked) {
  daemon.restart();
  const std::size_t stored_at_first = stored();
  const std::uint64_t first_revision = observer.put("first", stamped(observer, 7));
  observer.remove("first");
  Process waiter([&](const Line&) {
    shared.check([&] { REQUIRE(stamp_of(daemon.connect().get("last", {.timeout = kForever}).tensor()) == 7); });
  });
  for (int number = 0; number < kProcesses; ++number) start(number);

  const std::uint64_t wanted = from_environment("CHAOS_KILLS", kSanitized ? 30 : 100);
  for (std::uint64_t round = 1; kills < wanted && !shared.failed && !HasFailure(); ++round) {
    ASSERT_TRUE(kills % 4 != 0 || all_go_on()) << "after " << kills << " kills";
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 20000));
    if (round % 1000 == 10) leave_daemon_to_the_watchdog();
    if (round % 25 == 5) make_a_fatal_request();
    if (round % 5 == 0) {
      pause_daemon_or_keeper();
    } else if (random() % 3 != 0) {
      kill_daemon();
    } else {
      const int number = static_cast<int>(random() % kProcesses);
      kill_client(number);
      start(number);
    }
  }
  ASSERT_TRUE(all_go_on());
  for (int number = 0; number < kProcesses; ++number) kill_client(number);

  std::uint64_t begun = 0;
  std::uint64_t acknowledged = 0;
  for (int number = 0; number < kWorkers; ++number) {
    shared.check([&] { Worker(daemon, shared, number, 0).wind_up(); });
    begun += shared.models.at(number).puts_begun;
    acknowledged += shared.models.at(number).puts_acknowledged;
  }
  ASSERT_FALSE(shared.failed) << shared.failure.data() << ", after " << kills << " kills";
  const std::uint64_t puts = observer.put("last", stamped(observer, 7)) - first_revision - 1;
  EXPECT_TRUE(acknowledged <= puts && puts <= begun) << acknowledged << " <= " << puts << " <= " << begun;
  EXPECT_EQ(waiter.wait(), 0);
  observer.remove("last");

  EXPECT_TRUE(eventually([&] { return observer.status().clients == 0; }));
  EXPECT_FALSE(shared.failed) << shared.failure.data();
  EXPECT_EQ(observer.status().names + observer.status().tickets + observer.status().waiting, 0U);
  EXPECT_TRUE(eventually([&] { return observer.pools().at(0).reserved_bytes == 0; }));
  EXPECT_TRUE(eventually([&] { return stored() == stored_at_first; })) << stored() << ", not " << stored_at_first;
  std::cout << kills << " kills of the daemon, " << started << " of clients, " << pauses << " pauses, "
            << fatal_requests << " fatal requests, " << steps() << " steps, " << puts << " puts, " << shared.messages
            << " messages\n";
}

}  // namespace
}  // namespace tensord::test
