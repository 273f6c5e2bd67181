#include "daemon/supervisor/supervisor.hpp"

#include <sys/resource.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "base/fail.hpp"
#include "daemon/supervisor/keeper.hpp"
#include "daemon/supervisor/systemd_protocol.hpp"
#include "wire/socket.hpp"

// NOLINTBEGIN(concurrency-mt-unsafe): the environment is used before there are threads.
namespace tensord::daemon {
namespace {

constexpr std::string_view kDigits = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz+-";
// systemd joins the names into one environment string, which the kernel limits to 128 KiB, and each takes up to 13
// bytes. With more, it could never start the daemon again.
constexpr std::uint64_t kMostInSystemd = 10000;

std::string name_of(Kept kind, std::uint64_t id) {
  std::string digits;
  for (; id != 0; id /= kDigits.size()) digits.insert(digits.begin(), kDigits[id % kDigits.size()]);
  return static_cast<char>(kind) + digits;
}

std::uint64_t id_in(std::string_view name) {
  std::uint64_t id = 0;
  for (const char digit : name.substr(1)) id = id * kDigits.size() + kDigits.find(digit);
  return id;
}

// The keeper's names are in a file, so that no limit on the environment limits their number.
bool fetch_names_from_keeper() {
  const auto file = static_cast<int>(systemd::number_of(kKeeperVariable));
  ::unsetenv(kKeeperVariable);
  if (file == 0 || !systemd::names_this_process("LISTEN_PID")) return false;
  std::string names(std::max<off_t>(::lseek(file, 0, SEEK_END), 0), '\0');
  if (std::cmp_not_equal(::pread(file, names.data(), names.size(), 0), names.size())) {
    fail_errno("cannot read the keeper's list of descriptors");
  }
  ::setenv("LISTEN_FDNAMES", names.c_str(), 1);
  return true;
}

bool is_listening_unix_socket(const Fd& descriptor) {
  const auto option = [&](int name) {
    int value = 0;
    socklen_t size = sizeof value;
    return ::getsockopt(descriptor.get(), SOL_SOCKET, name, &value, &size) == 0 ? value : 0;
  };
  return option(SO_DOMAIN) == AF_UNIX && option(SO_TYPE) == SOCK_STREAM && option(SO_ACCEPTCONN) != 0;
}

}  // namespace

Supervisor::Supervisor(bool trust_systemd) {
  const bool kept = fetch_names_from_keeper();
  if (!kept && !trust_systemd) {
    for (const char* variable : {"NOTIFY_SOCKET", "FDSTORE", "WATCHDOG_USEC", "LISTEN_PID"}) ::unsetenv(variable);
  }

  Fd to_keeper;
  for (auto& [name, descriptor] : systemd::take_descriptors()) {
    if (kept && name == kKeeperChannel) {
      to_keeper = std::move(descriptor);
    } else if (!listener_ && name != name_of(Kept::replacement, 0) && is_listening_unix_socket(descriptor)) {
      // Socket activation names it after its unit.
      listener_ = std::move(descriptor);
    } else if (!kept || name != kKeeperOwn) {
      inherited_[name] = std::move(descriptor);
    }
  }

  if (std::getenv("NOTIFY_SOCKET") != nullptr) capacity_ = std::min(systemd::number_of("FDSTORE"), kMostInSystemd);
  if (to_keeper) connect_to_keeper(std::move(to_keeper));
  if (const Nanos timeout = systemd::watchdog_timeout()) heartbeat_ = timeout / 3;
}
// NOLINTEND(concurrency-mt-unsafe)

Fd Supervisor::take(Kept kind, std::uint64_t id) {
  auto node = inherited_.extract(name_of(kind, id));
  return node.empty() ? Fd() : std::move(node.mapped());
}

std::map<std::uint64_t, Fd> Supervisor::take_all(Kept kind) {
  std::map<std::uint64_t, Fd> all;
  const std::string letter = name_of(kind, 0);
  for (auto next = inherited_.lower_bound(letter); next != inherited_.end() && next->first.starts_with(letter);) {
    auto node = inherited_.extract(next++);
    all[id_in(node.key())] = std::move(node.mapped());
  }
  return all;
}

void Supervisor::keep(Kept kind, std::uint64_t id, int descriptor) const {
  if (keeper_) return keeper_->keep(name_of(kind, id), descriptor);
  if (!has_store()) return;
  if (const int error = systemd::notify(store_message(name_of(kind, id)), descriptor))
    fail_system("cannot hand a descriptor to systemd", error);
}

void Supervisor::forget(Kept kind, std::uint64_t id) const { remove(name_of(kind, id)); }

void Supervisor::forget_the_rest() {
  for (const auto& [name, descriptor] : std::exchange(inherited_, {})) remove(name);
}

void Supervisor::remove(const std::string& name) const {
  if (keeper_) return keeper_->forget(name);
  if (has_store()) systemd::notify(removal_message(name));
}

void Supervisor::tell(const std::string& message) const {
  if (keeper_) return keeper_->tell(message);
  systemd::notify(message);
}

void Supervisor::connect_to_keeper(Fd socket) {
  std::pair backlog(take(Kept::backlog, 0), take(Kept::backlog, 1));
  if (!backlog.first || !backlog.second) {
    backlog = wire::socket_pair();
    // These are the first messages, so there is room for them.
    const auto store = [&](std::uint64_t id, int end) {
      if (!wire::send_all(socket.get(), store_message(name_of(Kept::backlog, id)), {&end, 1}))
        fail_errno("cannot hand a descriptor to the keeper");
    };
    store(0, backlog.first.get());
    store(1, backlog.second.get());
  }
  keeper_ = std::make_unique<KeeperLine>(
      std::move(socket), DescriptorQueue(std::move(backlog.first), std::move(backlog.second)), inherited_);
  capacity_ = UINT64_MAX;
}

std::uint64_t raise_descriptor_limit() {
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  const rlimit raised{limit.rlim_max, limit.rlim_max};
  return ::setrlimit(RLIMIT_NOFILE, &raised) == 0 ? limit.rlim_max : limit.rlim_cur;
}

}  // namespace tensord::daemon
