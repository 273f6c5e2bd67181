// The daemon's side of systemd's protocols, against a test double that does what sd_notify(3) and sd_listen_fds(3) say.

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <csignal>
#include <mutex>
#include <thread>

#include "support/tensors.hpp"
#include "wire/socket.hpp"

namespace tensord::test {
namespace {

class Manager {
 public:
  struct Unit {
    bool socket_activated = true;
    std::size_t store_max = 1000;
    std::size_t announced = 1000;  // In FDSTORE.
    std::string pool_keys{};
  };

  explicit Manager(const Unit& unit) : unit_(unit) {
    sockaddr_un address{.sun_family = AF_UNIX};
    (folder_ / "notify").copy(address.sun_path, sizeof address.sun_path - 1);
    if (::bind(notify_.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) != 0) fail_errno("cannot bind");
    if (unit.socket_activated) listener_ = wire::listen_on(socket());
    folder_.write("tensord.toml", pool_config("64MiB", unit.pool_keys));
    reader_ = std::jthread([this](const std::stop_token& stop) {
      for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::milliseconds(1))) read();
    });
    start();
  }

  [[nodiscard]] std::string socket() const { return folder_ / "socket"; }
  [[nodiscard]] Client connect() const { return tensord::connect({.socket = socket()}); }
  [[nodiscard]] std::string log() const { return read_file(folder_ / "log"); }
  [[nodiscard]] pid_t main_pid() const { return process_->pid(); }
  [[nodiscard]] int heard(const std::string& message) {
    const std::lock_guard lock(mutex_);
    return heard_[message];
  }

  int stop(int signal) {
    process_->signal(signal);
    const int status = process_->wait();
    read();
    return status;
  }

  void start() {
    const int ready = heard("READY=1");
    std::unique_lock lock(mutex_);
    std::vector<int> descriptors;
    std::string names;
    const auto pass = [&](const std::string& name, const Fd& descriptor) {
      descriptors.push_back(descriptor.get());
      names += cat(names.empty() ? "" : ":", name);
    };
    for (const auto& [name, descriptor] : store_) pass(name, descriptor);
    if (listener_) pass("tensord.socket", listener_);
    const std::vector command{program("tensord"), "--config=" + folder_ / "tensord.toml", "--socket=" + socket()};
    process_.emplace(command, folder_ / "log", [&] {
      for (int& descriptor : descriptors) descriptor = ::fcntl(descriptor, F_DUPFD_CLOEXEC, 500);
      for (std::size_t index = 0; index < descriptors.size(); ++index)
        ::dup2(descriptors[index], static_cast<int>(3 + index));
      const auto set = [](const char* variable, const auto& value) { ::setenv(variable, cat(value).c_str(), 1); };
      set("NOTIFY_SOCKET", folder_ / "notify");
      set("WATCHDOG_USEC", 30000);
      set("WATCHDOG_PID", ::getpid());
      if (unit_.announced != 0) set("FDSTORE", unit_.announced);
      if (descriptors.empty()) return;
      set("LISTEN_PID", ::getpid());
      set("LISTEN_FDS", descriptors.size());
      set("LISTEN_FDNAMES", names);
    });
    lock.unlock();
    if (!eventually([&] { return heard("READY=1") > ready; })) fail(Code::unavailable, "not ready: ", log());
  }

 private:
  void read() {
    const std::lock_guard lock(mutex_);
    std::array<char, 512> bytes{};
    for (wire::Received received; (received = wire::receive_some(notify_.get(), bytes, false)).bytes != 0;) {
      const std::string message(bytes.data(), received.bytes);
      const std::string name = message.substr(message.rfind('=') + 1);
      ++heard_[message];
      if (message.starts_with("FDSTOREREMOVE=1\n")) store_.erase(name);
      if (!received.descriptors) continue;
      EXPECT_EQ(message, "FDSTORE=1\nFDPOLL=0\nFDNAME=" + name);
      EXPECT_FALSE(store_.contains(name) || contains(name, ":")) << name;
      if (store_.size() < unit_.store_max) store_[name] = std::move(received.descriptors->at(0));
    }
  }

  const Unit unit_;
  const TempDir folder_;
  const Fd notify_{::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0)};
  Fd listener_;
  std::mutex mutex_;
  std::map<std::string, Fd> store_;
  std::map<std::string, int> heard_;
  std::jthread reader_;
  std::optional<Process> process_;
};

TEST(Systemd, StoreCarriesEverythingAcrossAKillAndARestart) {
  for (const bool socket_activated : {true, false}) {
    Manager manager({.socket_activated = socket_activated});
    const Client client = manager.connect();
    client.put("name", filled(client, 2 * kMiB, 'n'));
    const Tensor held = filled(client, 4 * kMiB, 'h');
    for (const int signal : {SIGKILL, SIGTERM, SIGKILL}) {
      EXPECT_EQ(client.status().pid, manager.main_pid());
      EXPECT_EQ(manager.stop(signal), signal == SIGTERM ? 0 : 128 + signal);
      EXPECT_TRUE(wire::connect_to(manager.socket()));
      manager.start();
      EXPECT_EQ(client.pools().at(0).used_bytes, 6 * kMiB);
      EXPECT_TRUE(is_filled(manager.connect().get("name").tensor(), 'n'));
    }
  }
}

TEST(Systemd, DeletedSocketComesBackAndIsStored) {
  for (const bool socket_activated : {true, false}) {
    Manager manager({.socket_activated = socket_activated});
    const Client client = manager.connect();
    client.put("name", filled(client, 100, 'n'));
    for (int round = 0; round < 2; ++round) {
      std::filesystem::remove(manager.socket());
      connect({.socket = manager.socket(), .timeout = kPatient});
      manager.stop(SIGKILL);
      EXPECT_TRUE(wire::connect_to(manager.socket()));
      manager.start();
      EXPECT_TRUE(is_filled(client.get("name").tensor(), 'n'));
    }
  }
}

TEST(Systemd, WatchdogIsFed) {
  Manager manager({});
  EXPECT_TRUE(eventually([&] { return manager.heard("WATCHDOG=1") >= 3; }));
}

TEST(Systemd, UnitWithoutAStoreGetsAKeeperThatPassesOnWhatTheDaemonSays) {
  Manager manager({.store_max = 0, .announced = 0});
  const Client client = manager.connect();
  client.put("name", filled(client, 100, 'n'));
  ASSERT_NE(client.status().pid, manager.main_pid());
  EXPECT_TRUE(eventually([&] { return manager.heard("WATCHDOG=1") >= 3; }));
  ::kill(client.status().pid, SIGKILL);
  EXPECT_TRUE(eventually([&] { return manager.heard("READY=1") == 2; }));
  EXPECT_TRUE(is_filled(client.get("name").tensor(), 'n'));
}

TEST(Systemd, DaemonRefusesWhatItsStoreWouldDrop) {
  // There each large buffer takes a descriptor.
  Manager manager({.store_max = 72, .announced = 72, .pool_keys = "backing = 'posix'"});
  const Client client = manager.connect();
  auto [tensors, refusal] = exhaust(client, kMiB + 1, 'x');
  EXPECT_TRUE(contains(refusal, "descriptors"));
  manager.stop(SIGKILL);
  manager.start();
  EXPECT_EQ(client.pools().at(0).buffers, tensors.size());
  EXPECT_FALSE(contains(manager.log(), "dropped"));
  // Nothing else would remove them from /dev/shm.
  tensors.clear();
  client.trim();
}

TEST(Systemd, StoreThatIsSmallerThanAnnouncedLosesOnlyWhatItDropped) {
  // The journal, the config, three for healing, a control table, one client and one segment.
  Manager manager({.store_max = 10});
  const Client first = manager.connect();
  first.put("kept", filled(first, 2 * kMiB, 'k'));
  first.put("dropped", filled(first, 20 * kMiB, 'd'));
  const Tensor mapped = first.get("dropped").tensor();
  const Client second = manager.connect();
  const Tensor of_dropped_client = second.get("kept").tensor();
  manager.stop(SIGKILL);
  manager.start();

  EXPECT_TRUE(contains(manager.log(), "dropped 1 segments and 1 clients"));
  EXPECT_EQ(first.names(), std::vector<std::string>{"kept"});
  first.remove("kept");
  first.trim();
  exhaust(first, 2 * kMiB, 'x');
  EXPECT_TRUE(is_filled(mapped, 'd'));
  EXPECT_TRUE(is_filled(of_dropped_client, 'k'));
}

}  // namespace
}  // namespace tensord::test
