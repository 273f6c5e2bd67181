#include "harness.hpp"

#include <sched.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>
#include <thread>

#include "progress.hpp"
#include "report.hpp"

namespace tensord::bench {
namespace {

std::vector<Target> targets;
std::map<std::string, Samples> results;
cpu_set_t all_cores;
Progress progress;
std::size_t measurements = 0;

benchmark::internal::Benchmark* add(const std::string& name, const std::function<void(benchmark::State&)>& run) {
  ++measurements;
  return benchmark::RegisterBenchmark(name.c_str(), [=](benchmark::State& state) {
    progress.begin(name, state.max_iterations);
    const CoreTime start = CoreTime::now();
    run(state);
    results[name].cores.add_since(start);
  });
}

class Collector : public benchmark::BenchmarkReporter {
 public:
  bool ReportContext(const Context& /*context*/) override { return true; }

  void ReportRuns(const std::vector<Run>& runs) override {
    for (const Run& run : runs) {
      if (run.run_type != Run::RT_Iteration) continue;
      const auto quantity = run.counters.find("quantity");
      results[run.run_name.function_name].runs.push_back(
          quantity != run.counters.end() ? quantity->second.value
                                         : run.real_accumulated_time / static_cast<double>(run.iterations));
    }
  }
};

}  // namespace

bool State::time_pass() {
  const Nanos now = monotonic_now();
  if (last_ == 0) {
    // The short loops with which Google Benchmark finds its count have not warmed up.
    if (whole_.iterations() < 5) return false;
    stop_ = now + 30 * kMillisecond;
  } else {
    passes_.push_back(to_seconds(now - last_));
  }
  last_ = monotonic_now();
  return left_-- > 0 && now < stop_;
}

void measure(const std::string& name, const Body& body) {
  const auto run = [=](benchmark::State& whole) {
    State state(whole, results[name].passes);
    body(state);
  };
  add(name, run)->UseRealTime()->MinTime(0.1);
}

void count(const std::string& name, const std::function<double()>& quantity) {
  add(name, [=](benchmark::State& state) {
    for ([[maybe_unused]] auto pass : state) state.counters["quantity"] = quantity();
  })->Iterations(1);
}

void target(const std::string& label, const std::string& measured, Goal goal, double bound, const std::string& floor) {
  targets.push_back({label, measured, goal, bound, floor});
}

double settled(const std::function<double()>& once) {
  once();
  std::array times{once(), once(), once()};
  std::sort(times.begin(), times.end());
  return times[1];
}

Pin::Pin(int nth) {
  cpu_set_t one;
  CPU_ZERO(&one);
  nth %= CPU_COUNT(&all_cores);
  for (int core = 0; CPU_COUNT(&one) == 0; ++core) {
    if (CPU_ISSET(core, &all_cores) && nth-- == 0) CPU_SET(core, &one);
  }
  ::sched_setaffinity(0, sizeof one, &one);
}

Pin::~Pin() { ::sched_setaffinity(0, sizeof all_cores, &all_cores); }

}  // namespace tensord::bench

int main(int argc, char** argv) {
  using namespace tensord::bench;
  ::sched_getaffinity(0, sizeof all_cores, &all_cores);
  // glibc takes shortcuts in malloc and in mutexes until a process has had a second thread. Real servers have.
  std::thread([] {}).join();

  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &files);

  constexpr std::size_t kRepetitions = 7;
  const bool runs_all = argc == 1;
  std::string repetitions = "--benchmark_repetitions=" + std::to_string(kRepetitions);
  std::string interleaving = "--benchmark_enable_random_interleaving=true";
  std::vector<char*> arguments{argv[0], repetitions.data(), interleaving.data()};
  arguments.insert(arguments.end(), argv + 1, argv + argc);
  argc = static_cast<int>(arguments.size());
  benchmark::Initialize(&argc, arguments.data());
  if (benchmark::ReportUnrecognizedArguments(argc, arguments.data())) return 2;

#ifdef TENSORD_GPU_BENCH
  add_gpu();
#else
  add_storage();
  add_requests();
  add_channels();
  add_scaling();
  add_weights();
  add_daemon();
  add_restart();
  add_pauses();
  add_disk();
  add_dma();
#endif
  Collector collector;
  if (runs_all) progress.expect(measurements * kRepetitions);
  const CoreTime start = CoreTime::now();
  benchmark::RunSpecifiedBenchmarks(&collector);
  CoreTime cores;
  cores.add_since(start);
  progress.finish();
  const char* json_file = std::getenv("TENSORD_BENCH_JSON");
  report(targets, results, cores, json_file != nullptr ? json_file : "");
}
