// What surviving costs, how soon the next daemon serves, and a daemon with very many names and clients.

#include <sys/resource.h>

#include <random>

#include "base/sizes.hpp"
#include "harness.hpp"
#include "support/daemon.hpp"

namespace tensord::bench {
namespace {

std::string name_of(int number) { return cat("sample/", number); }

void put_names(const Client& client, int first, int end) {
  for (int number = first; number < end; ++number) client.put(name_of(number), client.empty({64}, DType::float32));
}

test::Daemon on_second_core(std::vector<std::string> options = {}) {
  const Pin pin(1);
  return test::Daemon(kConfig, {}, std::move(options));
}

// Without a keeper there is no journal.
void puts(State& state, bool journal) {
  const test::Daemon daemon = journal ? on_second_core() : on_second_core({"--no-keeper"});
  const Pin pin(0);
  const Client client = daemon.connect();
  const Tensor source = zeros({256}, DType::float32);
  for (int pass = 0; pass < 10000; ++pass) client.put("small", source);
  for ([[maybe_unused]] auto pass : state) client.put("small", source);
}

double milliseconds_until_served_again() {
  test::Daemon daemon(kConfig);
  const Client client = daemon.connect();
  put_names(client, 0, 10000);
  const pid_t serving = daemon.pid();
  return 1000 * seconds_for([&] {
           daemon.crash(serving);
           benchmark::DoNotOptimize(client.get(name_of(0)));
         });
}

// Of names that are picked at random.
double seconds_for_gets(const Client& client, int names, int gets, std::mt19937& random) {
  std::vector<std::string> picked(gets);
  for (std::string& name : picked) name = name_of(static_cast<int>(random() % names));
  return seconds_for([&] {
    for (const std::string& name : picked) benchmark::DoNotOptimize(client.get(name));
  });
}

struct Scale {
  double get_among_ten = 0;
  double get_among_a_million = 0;
  double bytes_per_name = 0;
};

Scale measure_scale() {
  constexpr int kNames = 1000000;
  const test::Daemon small = on_second_core();
  const test::Daemon daemon = on_second_core();
  const Pin pin(0);
  const Client among_ten = small.connect();
  const Client client = daemon.connect();
  put_names(among_ten, 0, 10);
  put_names(client, 0, 10);

  const test::Process others([&](const test::Line& parent) {
    rlimit limit{};
    ::getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = limit.rlim_max;
    ::setrlimit(RLIMIT_NOFILE, &limit);
    std::vector<std::pair<Client, Value>> clients(1000);
    for (auto& [other, held] : clients) held = (other = daemon.connect()).get(name_of(0));
    parent.send("connected");
    parent.receive();
  });
  if (others.receive() != "connected") fail(Code::out_of_memory, "cannot connect 1,000 clients");
  put_names(client, 10, kNames);
  // Means over turns of each daemon, and so many that the large journal is compacted meanwhile.
  constexpr int kGets = 2000000;
  constexpr int kTurns = 40;
  Scale scale;
  std::mt19937 random(1);  // NOLINT(cert-*)
  for (int turn = 0; turn < kTurns; ++turn) {
    scale.get_among_ten += seconds_for_gets(among_ten, 10, kGets / kTurns, random) / kGets;
    scale.get_among_a_million += seconds_for_gets(client, kNames, kGets / kTurns, random) / kGets;
  }
  // At its peak, with the control cells and both files of the journal, but without the tensors.
  scale.bytes_per_name = static_cast<double>(test::proc_bytes(daemon.pid(), "status", "VmHWM")) / kNames;
  return scale;
}

// It takes too long to be repeated.
const Scale& scale() {
  static const Scale measured = measure_scale();
  return measured;
}

}  // namespace

void add_restart() {
  measure("journal/put without", [](State& state) { puts(state, false); });
  measure("journal/put", [](State& state) { puts(state, true); });
  target("`put` of 1 KiB with the journal", "journal/put", Goal::times_at_most, 1.1, "journal/put without");

  count("restart/milliseconds", milliseconds_until_served_again);
  target("milliseconds from a kill to a `get`, with 10,000 names", "restart/milliseconds", Goal::count_at_most, 100);

  count("scale/get among ten", [] { return scale().get_among_ten; });
  count("scale/get among a million", [] { return scale().get_among_a_million; });
  count("scale/bytes per name", [] { return scale().bytes_per_name; });
  target("`get` with 1,000 clients and 1,000,000 names", "scale/get among a million", Goal::times_at_most, 1.5,
         "scale/get among ten");
  target("the daemon's memory for each of those names", "scale/bytes per name", Goal::bytes_at_most, kKiB);
}

}  // namespace tensord::bench
