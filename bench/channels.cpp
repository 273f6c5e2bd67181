// Channels, beside iceoryx and the bare floors.

#include <sys/mman.h>

#include <csignal>
#include <cstring>
#include <filesystem>

#include "base/sizes.hpp"
#include "harness.hpp"
#include "shared/futex.hpp"
#include "support/daemon.hpp"

namespace tensord::bench {
namespace {

constexpr std::int64_t kFrameBytes = 1920 * 1080 * 3;
constexpr std::uint32_t kFrameDepth = 2;
// A sender whose receivers keep up fills one frame while they look at the other.
constexpr std::size_t kRotation = 2;

// This process is on the first core.
struct Arrangement {
  int echo_core;
  bool polling;
};

auto in_passes_of(State& state) {
  return [&state](const auto& round_trip) {
    for ([[maybe_unused]] auto pass : state) round_trip();
  };
}

// Half of the mean of a tenth of a second's round trips.
auto one_way_into(double& seconds) {
  return [&seconds](const auto& round_trip) {
    constexpr int kTripsBetweenClocks = 100;
    const Nanos start = monotonic_now();
    double trips = 0;
    for (; monotonic_now() < start + 100 * kMillisecond; trips += kTripsBetweenClocks) {
      for (int trip = 0; trip < kTripsBetweenClocks; ++trip) round_trip();
    }
    seconds = to_seconds(monotonic_now() - start) / trips / 2;
  };
}

template <class Repeat>
void bare_round_trips(Arrangement arrangement, const Repeat& repeat) {
  struct alignas(128) Word {
    std::atomic<std::uint32_t> count;
  };
  void* page = ::mmap(nullptr, 2 * sizeof(Word), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  auto* words = static_cast<Word*>(page);
  const auto send = [&](Word& word, std::uint32_t count) {
    word.count.store(count, std::memory_order_release);
    if (!arrangement.polling) shared::futex_wake_all(word.count);
  };
  const auto receive = [&](Word& word, std::uint32_t count) {
    while (word.count.load(std::memory_order_acquire) != count) {
      if (!arrangement.polling) ::syscall(SYS_futex, &word.count, FUTEX_WAIT, count - 1, nullptr);
    }
  };
  {
    const test::Process echo([&](const test::Line&) {
      const Pin pin(arrangement.echo_core);
      for (std::uint32_t count = 1; true; ++count) {
        receive(words[0], count);
        send(words[1], count);
      }
    });
    const Pin pin(0);
    std::uint32_t count = 0;
    const auto round_trip = [&] {
      send(words[0], ++count);
      receive(words[1], count);
    };
    for (int warming = 0; warming < 1000; ++warming) round_trip();
    repeat(round_trip);
  }
  ::munmap(page, 2 * sizeof(Word));
}

void round_trips(State& state, Arrangement arrangement, std::int64_t bytes) {
  const test::Daemon daemon(kConfig);
  const Seconds spin = arrangement.polling ? kForever : Seconds(0);
  const test::Process echo([&](const test::Line&) {
    const Pin pin(arrangement.echo_core);
    const Client client = daemon.connect();
    const Receiver rx = client.receiver("ping", {.spin = spin});
    const Sender tx = client.sender("pong", {.min_receivers = 1});
    while (true) {
      rx.recv();
      tx.send(client.empty({bytes}, DType::uint8));
    }
  });
  const Pin pin(0);
  const Client client = daemon.connect();
  const Receiver rx = client.receiver("pong", {.spin = spin});
  const Sender tx = client.sender("ping", {.min_receivers = 1});
  const auto round_trip = [&] {
    tx.send(client.empty({bytes}, DType::uint8));
    rx.recv();
  };
  for (int warming = 0; warming < 1000; ++warming) round_trip();
  for ([[maybe_unused]] auto pass : state) round_trip();
}

double bare_one_way() {
  double seconds = 0;
  bare_round_trips({1, true}, one_way_into(seconds));
  return seconds;
}

// As in iceoryx2's benchmark: each side allocates its next message before it waits, and drops what it has received
// before it sends.
double one_way() {
  const test::Daemon daemon(kConfig);
  const auto join = [&](const char* outward, const char* inward) {
    const Client client = daemon.connect();
    const Receiver rx = client.receiver(inward, {.spin = kForever});
    return [client, rx, tx = client.sender(outward, {.min_receivers = 1})](bool waits) {
      const Tensor next = client.empty({8192}, DType::uint8);
      if (waits) rx.recv();
      tx.send(next);
    };
  };
  const test::Process echo([&](const test::Line&) {
    const Pin pin(1);
    for (const auto turn = join("pong", "ping"); true;) turn(true);
  });
  const Pin pin(0);
  const auto turn = join("ping", "pong");
  for (int warming = 0; warming < 1000; ++warming) turn(warming > 0);
  double seconds = 0;
  one_way_into(seconds)([&] { turn(true); });
  return seconds;
}

void requests(State& state, Arrangement arrangement, const Group& group) {
  const test::Daemon daemon(kConfig);
  const Seconds spin = arrangement.polling ? kForever : Seconds(0);
  const test::Process replica([&](const test::Line&) {
    const Pin pin(arrangement.echo_core);
    const Client client = daemon.connect();
    for (const Receiver rx = client.receiver("model", {.spin = spin}, group); true;)
      rx.recv().reply(client.empty({64}, DType::uint8));
  });
  const Pin pin(0);
  const Client client = daemon.connect();
  const Sender tx = client.sender("model", {.min_receivers = 1, .spin = spin});
  const auto request = [&] { tx.request(client.empty({64}, DType::uint8)); };
  for (int warming = 0; warming < 1000; ++warming) request();
  for ([[maybe_unused]] auto pass : state) request();
}

double iceoryx_round_trip(std::int64_t bytes) {
  const test::TempDir folder;
  const std::string config = folder.write(
      "roudi.toml", cat("[general]\nversion = 1\n[[segment]]\n[[segment.mempool]]\nsize = ", bytes, "\ncount = 8\n"));
  test::Process roudi({ICEORYX_ROUDI, "--config-file", config}, folder / "log");
  // It refuses to start beside another RouDi, which must then be left alone.
  if (!test::eventually(
          [&] { return test::read_file(folder / "log").find("ready for clients") != std::string::npos; })) {
    fail(Code::unavailable, "RouDi does not start: ", test::read_file(folder / "log"));
  }
  const auto side = [&](const char* role, int core) {
    const Pin pin(core);
    return test::Process({test::program("iceoryx-round-trip"), role, cat(bytes), "30000"}, folder / role);
  };
  test::Process pong = side("pong", 1);
  const bool worked = side("ping", 0).wait() == 0 && pong.wait() == 0;
  roudi.signal(SIGTERM);
  roudi.wait();
  if (!worked) fail(Code::system, "iceoryx failed: ", test::read_file(folder / "ping"));
  return std::stod(test::read_file(folder / "ping"));
}

void fill_alone(State& state) {
  const test::Daemon daemon(kConfig);
  const Client client = daemon.connect();
  std::vector<Tensor> frames(kRotation);
  for (Tensor& frame : frames)
    std::memset((frame = client.empty({kFrameBytes}, DType::uint8)).mutable_raw_data(), 1, kFrameBytes);
  std::size_t count = 0;
  for ([[maybe_unused]] auto pass : state) {
    std::memset(frames[count % kRotation].mutable_raw_data(), static_cast<int>(count), kFrameBytes);
    benchmark::ClobberMemory();
    ++count;
  }
}

void send_frames(State& state, std::uint32_t receivers) {
  const test::Daemon daemon(kConfig);
  std::vector<test::Process> viewers;
  viewers.reserve(receivers);
  for (std::uint32_t viewer = 0; viewer < receivers; ++viewer) {
    viewers.emplace_back([&](const test::Line&) {
      const Receiver rx = daemon.connect().receiver("camera", {.depth = kFrameDepth});
      while (true) {
        const Message frame = rx.recv();
        if (frame.tensor().values<std::uint8_t>().back() != static_cast<std::uint8_t>(frame.sequence())) std::abort();
      }
    });
  }
  const Client client = daemon.connect();
  const Sender tx = client.sender("camera", {.min_receivers = receivers});
  int count = 0;
  const auto send_frame = [&] {
    const Tensor frame = client.empty({1080, 1920, 3}, DType::uint8);
    std::memset(frame.mutable_raw_data(), count++, kFrameBytes);
    tx.send(frame);
  };
  for (int warming = 0; warming < 100; ++warming) send_frame();
  for ([[maybe_unused]] auto pass : state) send_frame();
}

}  // namespace

void add_channels() {
  constexpr Arrangement kPolling{1, true};
  const std::string spinning = "channel, polling/spinning ping-pong";
  measure(spinning, [=](State& state) { bare_round_trips(kPolling, in_passes_of(state)); });
  for (const std::int64_t bytes : {64, 256 << 20}) {
    const std::string size = format_bytes(bytes);
    const std::string ours = cat("channel, polling, ", size, "/round trip");
    const std::string theirs = cat("channel, polling, ", size, "/iceoryx");
    measure(ours, [=](State& state) { round_trips(state, kPolling, bytes); });
    target(cat("channel round trip of ", size, ", polling"), ours, Goal::times_at_most, 2.5, spinning);
    if (!std::filesystem::exists(ICEORYX_ROUDI)) continue;
    count(theirs, [=] { return iceoryx_round_trip(bytes); });
    target(cat("channel round trip of ", size, ", polling"), ours, Goal::speed_at_least, 6, theirs);
  }

  const std::string half_spinning = "channel, polling, one way/half a spinning ping-pong";
  const std::string allocated_ahead = "channel, polling, one way/allocating while waiting";
  count(half_spinning, bare_one_way);
  count(allocated_ahead, one_way);
  target("channel, one way, allocating while waiting", allocated_ahead, Goal::times_at_most, 1.5, half_spinning);

  for (const int core : {0, 1}) {
    const std::string name = core == 0 ? "sleeping, one core" : "sleeping, two cores";
    const std::string floor = cat("channel, ", name, "/futex ping-pong");
    const std::string ours = cat("channel, ", name, "/round trip");
    measure(floor, [=](State& state) { bare_round_trips({core, false}, in_passes_of(state)); });
    measure(ours, [=](State& state) { round_trips(state, {core, false}, 64); });
    target(cat("channel round trip, ", name), ours, Goal::times_at_most, 1.2, floor);
  }

  for (const bool polling : {true, false}) {
    const std::string name = polling ? "polling" : "sleeping";
    const std::string plain = cat("channel, request, ", name, "/a plain channel");
    const std::string ours = cat("channel, request, ", name, "/group");
    measure(plain, [=](State& state) { requests(state, {1, polling}, Group()); });
    measure(ours, [=](State& state) { requests(state, {1, polling}, Group{"replicas"}); });
    target(cat("a request through a group of one, ", name), ours, Goal::times_at_most, 1.2, plain);
  }

  const std::string filling = "channel, frames/filling alone";
  measure(filling, fill_alone);
  for (const std::uint32_t receivers : {1, 4}) {
    const std::string ours = cat("channel, frames/to ", receivers);
    measure(ours, [=](State& state) { send_frames(state, receivers); });
    target(cat("filled 1080p RGB frames to ", receivers, receivers == 1 ? " receiver" : " receivers"), ours,
           Goal::speed_at_least, receivers == 1 ? 0.9 : 0.8, filling);
  }
}

}  // namespace tensord::bench
