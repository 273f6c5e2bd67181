// Round trips to the daemon, beside those of a bare socket.

#include <sys/socket.h>

#include <thread>

#include "base/sizes.hpp"
#include "checkpoint.hpp"
#include "harness.hpp"
#include "support/daemon.hpp"
#include "wire/socket.hpp"

namespace tensord::bench {
namespace {

// The client is on the first core.
struct Arrangement {
  std::string name;
  int server_core;
  bool polling;

  [[nodiscard]] test::Daemon start_daemon() const {
    const Pin pin(server_core);
    return test::Daemon(cat(polling ? "" : "spin = 0\n", "[pool.default]\ncapacity = '2GiB'\n"));
  }
  [[nodiscard]] Client connect(const test::Daemon& daemon) const {
    return polling ? daemon.connect() : tensord::connect({.socket = daemon.socket(), .spin = Seconds(0)});
  }
};

void bare_round_trips(State& state, const Arrangement& arrangement) {
  const auto sockets = wire::socket_pair();
  std::array<char, 64> message{};
  const auto receive = [&](const Fd& socket) {
    while (::recv(socket.get(), message.data(), message.size(), arrangement.polling ? MSG_DONTWAIT : 0) <= 0) {
    }
  };
  const auto send = [&](const Fd& socket) { ::send(socket.get(), message.data(), message.size(), 0); };
  const test::Process echo([&](const test::Line&) {
    const Pin pin(arrangement.server_core);
    while (true) {
      receive(sockets.second);
      send(sockets.second);
    }
  });
  const Pin pin(0);
  for ([[maybe_unused]] auto pass : state) {
    send(sockets.first);
    receive(sockets.first);
  }
}

void gets(State& state, const Arrangement& arrangement, std::size_t waiting = 0) {
  const test::Daemon daemon = arrangement.start_daemon();
  const Pin pin(0);
  const Client client = arrangement.connect(daemon);
  client.put("small", zeros({256}, DType::float32));
  std::vector<std::jthread> waiters;
  while (waiters.size() < waiting)
    waiters.emplace_back([&] { std::ignore = client.get("end", {.timeout = kForever}); });
  while (client.status().waiting < waiting) std::this_thread::yield();
  for (int pass = 0; pass < 1000; ++pass) benchmark::DoNotOptimize(client.get("small"));
  for ([[maybe_unused]] auto pass : state) benchmark::DoNotOptimize(client.get("small"));
  client.put("end", zeros({1}, DType::float32));
}

// The first get of a new client, which has nothing mapped.
double median_attach(const Arrangement& arrangement) {
  const test::Daemon daemon = arrangement.start_daemon();
  daemon.connect().load("model", shared_checkpoint());
  const Pin pin(0);
  std::vector<double> times(101);
  for (double& time : times) {
    const Client client = arrangement.connect(daemon);
    Value model;
    time = seconds_for([&] { model = client.get("model"); });
  }
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

}  // namespace

void add_requests() {
  for (const Arrangement& arrangement :
       {Arrangement{"sleeping, one core", 0, false}, Arrangement{"sleeping, two cores", 1, false},
        Arrangement{"polling, two cores", 1, true}}) {
    const std::string prefix = cat("request, ", arrangement.name, "/");
    const std::string floor = prefix + "socket round trip";
    measure(floor, [=](State& state) { bare_round_trips(state, arrangement); });
    measure(prefix + "get", [=](State& state) { gets(state, arrangement); });
    target(cat("`get` + release of 1 KiB, ", arrangement.name), prefix + "get", Goal::times_at_most,
           arrangement.polling ? 3 : 1.4, floor);
    measure(prefix + "get beside waiters", [=](State& state) { gets(state, arrangement, 500); });
    target("the same beside 500 threads that wait", prefix + "get beside waiters", Goal::times_at_most, 2,
           prefix + "get");
    if (arrangement.polling) continue;
    count(prefix + "attach", [=] { return median_attach(arrangement); });
    target(cat("attach 1 GiB in 300 tensors, ", arrangement.name), prefix + "attach", Goal::times_at_most, 10, floor);
  }
}

}  // namespace tensord::bench
