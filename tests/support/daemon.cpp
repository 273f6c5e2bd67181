#include "support/daemon.hpp"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <poll.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <csignal>
#include <cstring>

namespace tensord::test {

// A tensor that came from no client looks for the machine's daemon when it needs a pool. In a test it must find none.
[[maybe_unused]] const int kNoDefaultDaemon = ::setenv("TENSORD_SOCKET", "/dev/null/tensord.sock", 1);
// Nor do the tests' daemons leave anything in the home folder.
[[maybe_unused]] const int kNoStateFolder = ::setenv("XDG_STATE_HOME", "/dev/null/state", 1);

namespace {

// As /proc/PID/stat has it, or 'X' if there is no such process.
char state_of(pid_t pid) {
  std::array<char, 256> stat{};
  const Fd file(::open(cat("/proc/", pid, "/stat").c_str(), O_RDONLY | O_CLOEXEC));
  const char* name_end =
      ::read(file.get(), stat.data(), stat.size() - 1) > 0 ? std::strrchr(stat.data(), ')') : nullptr;
  return name_end != nullptr ? name_end[2] : 'X';
}

// It is not this process's child. The descriptor tells when its last thread has gone.
void kill_and_wait(pid_t pid, const std::function<void()>& kill) {
  const Fd process(static_cast<int>(::syscall(SYS_pidfd_open, pid, 0)));
  kill();
  pollfd ended{.fd = process.get(), .events = POLLIN};
  EXPECT_TRUE(!process || eventually([&] { return ::poll(&ended, 1, 100) == 1; }));
}

}  // namespace

// Found from this program's own place, so that a build folder can move to another machine.
std::string program(std::string_view name) {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path() / "bin" / name;
}

void write_no_core_files() {
  const rlimit none{0, 0};
  ::setrlimit(RLIMIT_CORE, &none);
}

void ServingProcess::signal(int number) const { ::kill(pid_, number); }

void ServingProcess::stop() const {
  signal(SIGSTOP);
  EXPECT_TRUE(eventually([this] { return state_of(pid_) == 'T'; }));
}

Daemon::Daemon(const std::string& config, std::function<void()> prepare, std::vector<std::string> options,
               std::string path)
    : prepare_(std::move(prepare)), options_(std::move(options)), program_(std::move(path)) {
  // So that tests can connect as other users.
  ::chmod(folder_.path().c_str(), 0755);
  folder_.write("tensord.toml", config);
  start();
}

void Daemon::start() {
  std::filesystem::remove(folder_ / "log");
  crashes_ = 0;
  std::vector command{program_, cat("--config=", folder_ / "tensord.toml"), cat("--socket=", socket())};
  command.insert(command.end(), options_.begin(), options_.end());
  process_.emplace(command, folder_ / "log", prepare_);
  const auto says = [this](const char* words) { return log().find(words) != std::string::npos; };
  if (!eventually([&] { return says("serving on") || says("tensord: "); }) || !says("serving on")) {
    fail(Code::unavailable, "the daemon did not start: ", log());
  }
}

pid_t Daemon::pid() const {
  constexpr std::string_view kWords = " as pid ";
  const std::string text = log();
  return std::stoi(text.substr(text.rfind(kWords) + kWords.size()));
}

void Daemon::crash(pid_t serving) {
  ++crashes_;
  kill_and_wait(serving, [&] { ::kill(serving, SIGKILL); });
}

void Daemon::await_successor_of(pid_t before) const {
  if (!eventually([&] { return pid() != before; })) fail(Code::unavailable, "no daemon took over: ", log());
}

void Daemon::restart() {
  const pid_t before = pid();
  crash();
  await_successor_of(before);
}

std::size_t Daemon::deaths() const {
  const std::string text = log();
  std::size_t count = 0;
  for (std::size_t at = 0; (at = text.find("the daemon has died", at + 1)) != std::string::npos;) ++count;
  return count;
}

void Daemon::kill() {
  kill_and_wait(pid(), [this] { process_.reset(); });
}

Daemon::~Daemon() {
  if (!process_) return;
  process_->signal(SIGTERM);
  process_->signal(SIGCONT);
  EXPECT_EQ(process_->wait(), 0) << log();
  // The keeper would hide a crash.
  EXPECT_LE(deaths(), crashes_) << log();
}

}  // namespace tensord::test
