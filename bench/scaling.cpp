// Ten times the tensors, clients or bytes should cost ten times as much, and no more.

#include "base/sizes.hpp"
#include "harness.hpp"
#include "support/daemon.hpp"

namespace tensord::bench {
namespace {

// Tenfold work leaves the CPU's caches.
constexpr double kLinear = 15;

double publish_and_attach(int tensors) {
  const test::Daemon daemon(kConfig);
  const Client writer = daemon.connect();
  const Client reader = daemon.connect();
  std::vector<Bundle::Entry> entries;
  entries.reserve(tensors);
  for (int index = 0; index < tensors; ++index)
    entries.emplace_back(cat("layers.", index, ".weight"), zeros({256}, DType::float32));
  const Bundle bundle(std::move(entries));
  constexpr int kRounds = 20;
  const auto round = [&] {
    writer.put("model", bundle);
    benchmark::DoNotOptimize(reader.get("model"));
  };
  for (int warming = 0; warming < 3; ++warming) round();
  return seconds_for([&] {
           for (int count = 0; count < kRounds; ++count) round();
         }) /
         kRounds;
}

struct Cost {
  double seconds;
  double bytes;
};

// Each connects, attaches to a model and receives one message.
Cost serve_clients(int count) {
  const test::Daemon daemon(kConfig);
  const Client writer = daemon.connect();
  writer.put("model", zeros({1 << 20}, DType::float32));
  const Sender sender = writer.sender("news");
  const auto resident = [&] { return static_cast<double>(test::proc_bytes(daemon.pid(), "status", "VmRSS")); };
  const double before = resident();
  std::vector<std::pair<Value, Receiver>> clients;
  const double seconds = seconds_for([&] {
    for (int index = 0; index < count; ++index) {
      const Client client = daemon.connect();
      clients.emplace_back(client.get("model"), client.receiver("news"));
    }
    sender.send(writer.zeros({256}, DType::float32));
    for (const auto& client : clients) client.second.recv();
  });
  return {seconds, resident() - before};
}

double fill_and_read(std::int64_t bytes) {
  const test::Daemon daemon(kConfig);
  const Client writer = daemon.connect();
  const Client reader = daemon.connect();
  const auto work = [&] {
    writer.put("large", writer.zeros({bytes}, DType::uint8));
    const Tensor tensor = reader.get("large").tensor();
    const volatile std::uint8_t* data = tensor.data<std::uint8_t>();
    for (std::int64_t at = 0; at < bytes; at += 4096) static_cast<void>(data[at]);
  };
  return settled([&] {
    const double seconds = seconds_for(work);
    writer.remove("large");
    writer.trim();
    return seconds;
  });
}

void tenfold(const std::string& work, const std::string& usual, Goal goal,
             const std::function<double(int times)>& cost) {
  const std::string prefix = cat("scaling, ", work, "/");
  count(prefix + usual, [=] { return cost(1); });
  count(prefix + "tenfold", [=] { return cost(10); });
  target(work, prefix + "tenfold", goal, kLinear, prefix + usual);
}

}  // namespace

void add_scaling() {
  tenfold("`put` + `get` of 3,000 tensors", "for 300", Goal::times_at_most,
          [](int times) { return publish_and_attach(300 * times); });
  tenfold("500 clients connect, attach and receive", "for 50", Goal::times_at_most,
          [](int times) { return serve_clients(50 * times).seconds; });
  tenfold("the daemon's memory for them", "for 50", Goal::memory_at_most,
          [](int times) { return serve_clients(50 * times).bytes; });
  const auto bytes = [](int times) { return static_cast<std::int64_t>(256 * kMiB) * times; };
  tenfold("allocate, `put`, `get` and touch 2.5 GiB", "for 256 MiB", Goal::times_at_most,
          [=](int times) { return fill_and_read(bytes(times)); });
}

}  // namespace tensord::bench
