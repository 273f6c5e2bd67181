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

void bare_round_trips(State& state, Arrangement arrangement) {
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
    for ([[maybe_unused]] auto pass : state) round_trip();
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
  measure(spinning, [=](State& state) { bare_round_trips(state, kPolling); });
  for (const std::int64_t bytes : {64, 256 << 20}) {
    const std::string size = format_bytes(bytes);
    const std::string ours = cat("channel, polling, ", size, "/round trip");
    const std::string theirs = cat("channel, polling, ", size, "/iceoryx");
    measure(ours, [=](State& state) { round_trips(state, kPolling, bytes); });
    target(cat("channel round trip of ", size, ", polling"), ours, Goal::times_at_most, 4, spinning);
    if (!std::filesystem::exists(ICEORYX_ROUDI)) continue;
    count(theirs, [=] { return iceoryx_round_trip(bytes); });
    target(cat("channel round trip of ", size, ", polling"), ours, Goal::speed_at_least, 4, theirs);
  }

  for (const int core : {0, 1}) {
    const std::string name = core == 0 ? "sleeping, one core" : "sleeping, two cores";
    const std::string floor = cat("channel, ", name, "/futex ping-pong");
    const std::string ours = cat("channel, ", name, "/round trip");
    measure(floor, [=](State& state) { bare_round_trips(state, {core, false}); });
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
           Goal::speed_at_least, receivers == 1 ? 0.9 : 0.7, filling);
  }
}

}  // namespace tensord::bench
