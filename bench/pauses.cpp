// What other clients notice of long work in a daemon with 1,000,000 names, and how soon such a daemon serves again.

#include <sched.h>

#include <atomic>
#include <fstream>
#include <random>
#include <thread>

#include "base/sizes.hpp"
#include "harness.hpp"
#include "support/daemon.hpp"

namespace tensord::bench {
namespace {

constexpr int kCachedNames = 1'000'000;
constexpr int kHoldsOfLargeClient = 200'000;
constexpr std::int64_t kCachedBytes = 4096;

// Another client, which asks again and again. A pause is the CPU time that the serving thread spends during one call.
class Bystander {
 public:
  explicit Bystander(const test::Daemon& daemon)
      : client_(daemon.connect()), times_(cat("/proc/", daemon.pid(), "/task/", daemon.pid(), "/schedstat")) {}

  // In milliseconds.
  double longest_pause_during(const std::function<void()>& work) {
    Nanos longest = 0;
    std::jthread asker([&](const std::stop_token& stop) {
      // Or its own wait for a core would count as a pause.
      const sched_param first{.sched_priority = 1};
      ::sched_setscheduler(0, SCHED_FIFO, &first);
      for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::microseconds(300))) {
        const Nanos before = cpu_time();
        const Nanos start = monotonic_now();
        benchmark::DoNotOptimize(client_.contains_many({"kv/0"}));
        // The kernel adds up a running thread's time only at each tick, so that can be too much.
        longest = std::max(longest, std::min(monotonic_now() - start, cpu_time() - before));
      }
    });
    work();
    asker = {};
    return 1000 * to_seconds(longest);
  }

 private:
  [[nodiscard]] Nanos cpu_time() const {
    Nanos time = 0;
    std::ifstream(times_) >> time;
    return time;
  }

  Client client_;
  std::string times_;
};

void put_cached(const Client& client, int count) {
  std::vector<std::pair<std::string, Value>> batch;
  for (int number = 0; number < count; ++number) {
    batch.emplace_back(cat("kv/", number), client.empty({kCachedBytes}, DType::uint8));
    if (batch.size() == 1000) client.put_many(std::exchange(batch, {}), {.evictable = true});
  }
}

void get_at_random(const Client& client, int gets) {
  std::mt19937 random(1);  // NOLINT(cert-*)
  std::vector<std::string> names(1000);
  for (int done = 0; done < gets; done += static_cast<int>(names.size())) {
    for (std::string& name : names) name = cat("kv/", random() % kCachedNames);
    benchmark::DoNotOptimize(client.get_many(names));
  }
}

void be_refused(const Client& client, std::int64_t bytes) {
  for (int attempt = 0; attempt < 200; ++attempt) {
    try {
      benchmark::DoNotOptimize(client.empty({bytes}, DType::uint8));
      fail(Code::system, "the allocation was not refused");
    } catch (const Error& error) {
      if (error.code() != Code::out_of_memory) throw;
    }
  }
}

void await_clients(const Client& client, std::uint64_t others) {
  if (!test::eventually([&] { return client.status().clients == others; })) fail(Code::system, "a client stays");
}

std::map<std::string, double> measure_pauses() {
  constexpr std::int64_t kCapacity = kCachedNames * kCachedBytes + 64 * kMiB;
  test::Daemon daemon(cat("[pool.default]\ncapacity = ", kCapacity, "\n"));
  const Client client = daemon.connect();
  Bystander bystander(daemon);
  std::map<std::string, double> pauses;
  const auto watch = [&](const char* name, const std::function<void()>& work) {
    pauses[name] = bystander.longest_pause_during(work);
  };

  watch("growth", [&] { put_cached(client, kCachedNames); });
  // Enough for the journal to be compacted.
  watch("compaction", [&] { get_at_random(client, 2 * kCachedNames); });
  watch("listing", [&] { benchmark::DoNotOptimize(client.names()); });

  test::Process large([&](const test::Line& parent) {
    const Client own = daemon.connect();
    std::vector<Tensor> held(kHoldsOfLargeClient);
    for (Tensor& tensor : held) tensor = own.empty({64}, DType::float32);
    parent.send();
    parent.receive();
    const test::Process child([&](const test::Line& line) {
      benchmark::DoNotOptimize(own.status());
      line.send();
      line.receive();
    });
    parent.send(child.receive());
    parent.receive();
  });
  large.receive();
  watch("refusal", [&] { be_refused(client, kCapacity); });
  watch("reports", [&] {
    for (int round = 0; round < 10; ++round) benchmark::DoNotOptimize(std::pair(client.metrics(), client.clients()));
  });
  watch("eviction", [&] { benchmark::DoNotOptimize(client.empty({256 * kMiB}, DType::uint8)); });
  watch("fork", [&] {
    large.send();
    large.receive();
  });
  watch("death", [&] {
    large.kill();
    await_clients(client, 1);
  });

  put_cached(client, kCachedNames);
  const pid_t serving = daemon.pid();
  pauses["restart"] = 1000 * seconds_for([&] {
                        daemon.crash(serving);
                        benchmark::DoNotOptimize(client.status());
                      });
  return pauses;
}

// It takes too long to be repeated.
double pause_for(const std::string& work) {
  static const std::map<std::string, double> kMeasured = measure_pauses();
  return kMeasured.at(work);
}

}  // namespace

void add_pauses() {
  const auto add = [](const std::string& work, const std::string& label, double bound) {
    count("pauses/" + work, [work] { return pause_for(work); });
    target(label, "pauses/" + work, Goal::count_at_most, bound);
  };
  add("growth", "the longest pause in milliseconds, while 1,000,000 names are put", 10);
  add("compaction", "the same while they are got and the journal is compacted", 10);
  add("listing", "the same while they are listed", 10);
  add("refusal", "the same while an allocation is refused, beside a client with 200,000 holds", 10);
  add("reports", "the same while the metrics and the clients are listed", 10);
  add("eviction", "the same while 256 MiB of them are evicted", 10);
  add("fork", "the same while that client forks", 10);
  add("death", "the same while it and its child die", 10);
  add("restart", "milliseconds from a kill to an answer, with those names", 1000);
}

}  // namespace tensord::bench
