// Channels, beside iceoryx and the bare floors.

#include <sys/mman.h>

#include <algorithm>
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

// A count that two processes pass back and forth, and nothing else. Make it before they fork.
class PingPong {
 public:
  explicit PingPong(bool polling) : polling_(polling) {}
  PingPong(const PingPong&) = delete;
  PingPong& operator=(const PingPong&) = delete;
  ~PingPong() { ::munmap(words_, 2 * sizeof(Word)); }

  void ask() {
    send(words_[0], ++count_);
    receive(words_[1], count_);
  }
  void echo() {
    receive(words_[0], ++count_);
    send(words_[1], count_);
  }

 private:
  struct alignas(128) Word {
    std::atomic<std::uint32_t> count;
  };

  void send(Word& word, std::uint32_t count) const {
    word.count.store(count, std::memory_order_release);
    if (!polling_) shared::futex_wake_all(word.count);
  }
  void receive(Word& word, std::uint32_t count) const {
    while (word.count.load(std::memory_order_acquire) != count) {
      if (!polling_) ::syscall(SYS_futex, &word.count, FUTEX_WAIT, count - 1, nullptr);
    }
  }

  const bool polling_;
  Word* const words_ =
      static_cast<Word*>(::mmap(nullptr, 2 * sizeof(Word), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  std::uint32_t count_ = 0;
};

struct Trip {
  std::int64_t bytes;
  // As in iceoryx2's benchmark, each side allocates its next message before it waits. It still lets go of what it has
  // received before it sends.
  bool allocates_ahead = false;
};

// One side of round trips over two channels.
class Player {
 public:
  Player(const test::Daemon& daemon, bool asks, bool polling, Trip trip)
      : trip_(trip),
        client_(daemon.connect()),
        rx_(client_.receiver(asks ? "pong" : "ping", {.spin = polling ? kForever : Seconds(0)})),
        tx_(client_.sender(asks ? "ping" : "pong", {.min_receivers = 1})) {}

  void ask() {
    if (next_) {
      tx_.send(next_);
      next_.close();
    } else {
      tx_.send(allocate());
    }
    if (trip_.allocates_ahead) next_ = allocate();
    rx_.recv();
  }
  void echo() {
    const Tensor ahead = trip_.allocates_ahead ? allocate() : Tensor();
    rx_.recv();
    trip_.allocates_ahead ? tx_.send(ahead) : tx_.send(allocate());
  }

 private:
  [[nodiscard]] Tensor allocate() const { return client_.empty({trip_.bytes}, DType::uint8); }

  const Trip trip_;
  const Client client_;
  const Receiver rx_;
  const Sender tx_;
  Tensor next_;
};

void bare_round_trips(State& state, Arrangement arrangement) {
  PingPong bare(arrangement.polling);
  const test::Process echo([&](const test::Line&) {
    for (const Pin pin(arrangement.echo_core); true;) bare.echo();
  });
  const Pin pin(0);
  for (int warming = 0; warming < 1000; ++warming) bare.ask();
  for ([[maybe_unused]] auto pass : state) bare.ask();
}

void round_trips(State& state, Arrangement arrangement, std::int64_t bytes) {
  const test::Daemon daemon(kConfig);
  const test::Process echo([&](const test::Line&) {
    const Pin pin(arrangement.echo_core);
    for (Player player(daemon, false, arrangement.polling, {bytes}); true;) player.echo();
  });
  const Pin pin(0);
  Player player(daemon, true, arrangement.polling, {bytes});
  for (int warming = 0; warming < 1000; ++warming) player.ask();
  for ([[maybe_unused]] auto pass : state) player.ask();
}

// Seconds for one round trip.
struct BesideFloor {
  double ours;
  double floor;
};

// A virtual machine's host moves its cores closer together and further apart, which changes the floor several times
// over. So the same two processes time both in short turns, and the turn with the median ratio counts.
BesideFloor polled_beside_floor(Trip trip) {
  constexpr int kTrips = 200;
  const auto repeat = [](const auto& once) {
    once();  // The other side is then ready.
    return seconds_for([&] {
             for (int done = 0; done < kTrips; ++done) once();
           }) /
           kTrips;
  };
  const test::Daemon daemon(kConfig);
  PingPong bare(true);
  const test::Process echo([&](const test::Line&) {
    const Pin pin(1);
    for (Player player(daemon, false, true, trip); true;) {
      repeat([&] { player.echo(); });
      repeat([&] { bare.echo(); });
    }
  });
  const Pin pin(0);
  Player player(daemon, true, true, trip);
  std::vector<BesideFloor> turns;
  for (const Nanos end = monotonic_now() + 150 * kMillisecond; turns.size() < 3 || monotonic_now() < end;)
    turns.push_back({repeat([&] { player.ask(); }), repeat([&] { bare.ask(); })});
  std::ranges::sort(turns, {}, [](BesideFloor turn) { return turn.ours / turn.floor; });
  return turns[turns.size() / 2];
}

// The nth repetitions of its two quantities come from one run. `share` is the part of a round trip that counts.
void add_polled_row(const std::string& label, const std::string& floor_name, Trip trip, double share, double bound) {
  const auto runs = std::make_shared<std::vector<BesideFloor>>();
  const auto add = [&](const std::string& name, double BesideFloor::*quantity) {
    count(name, [=, next = std::make_shared<std::size_t>()] {
      if (*next == runs->size()) runs->push_back(polled_beside_floor(trip));
      return runs->at((*next)++).*quantity * share;
    });
    return name;
  };
  target(label, add(cat(label, "/in turns with the floor"), &BesideFloor::ours), Goal::times_at_most, bound,
         add(cat(label, "/", floor_name), &BesideFloor::floor));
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
  for (const std::int64_t bytes : {64, 256 << 20}) {
    const std::string size = format_bytes(bytes);
    const std::string label = cat("channel round trip of ", size, ", polling");
    add_polled_row(label, "spinning ping-pong", {bytes}, 1, 2.5);
    if (!std::filesystem::exists(ICEORYX_ROUDI)) continue;
    const std::string ours = cat("channel, polling, ", size, "/round trip");
    const std::string theirs = cat("channel, polling, ", size, "/iceoryx");
    measure(ours, [=](State& state) { round_trips(state, kPolling, bytes); });
    count(theirs, [=] { return iceoryx_round_trip(bytes); });
    target(label, ours, Goal::speed_at_least, 6, theirs);
  }
  add_polled_row("channel, one way, allocating while waiting", "half a spinning ping-pong", {8192, true}, 0.5, 1.5);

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
           Goal::speed_at_least, receivers == 1 ? 0.9 : 0.8, filling);
  }
}

}  // namespace tensord::bench
