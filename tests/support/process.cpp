#include "support/process.hpp"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <thread>

#include "base/time.hpp"
#include "support/temp_dir.hpp"
#include "wire/socket.hpp"

namespace tensord::test {
namespace {

pid_t fork_child() {
  std::fflush(nullptr);
  const pid_t parent = ::getpid();
  const pid_t pid = ::fork();
  if (pid < 0) fail_errno("cannot fork");
  if (pid == 0 && (::prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || ::getppid() != parent)) ::_exit(1);
  return pid;
}

void redirect(int fd, const std::string& path) {
  const Fd file(::open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600));
  ::dup2(file.get(), fd);
}

}  // namespace

bool eventually(const std::function<bool()>& condition) {
  for (const Nanos deadline = monotonic_now() + 60 * kSecond; monotonic_now() < deadline;) {
    if (condition()) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return false;
}

void Line::send(const std::string& text) const { wire::send_all(socket_.get(), text + "\n"); }

std::string Line::receive() const {
  std::string text;
  for (char byte = 0; ::read(socket_.get(), &byte, 1) == 1; text += byte) {
    if (byte == '\n') return text;
  }
  return "<closed>";
}

Process::Process(const std::function<void(const Line&)>& body) {
  auto [ours, theirs] = wire::socket_pair();
  pid_ = fork_child();
  if (pid_ > 0) {
    line_ = Line(std::move(ours));
    return;
  }
  ours.reset();
  try {
    body(Line(std::move(theirs)));
  } catch (const std::exception& error) {
    ADD_FAILURE() << "in a child: " << error.what();
  }
  std::fflush(nullptr);
  ::_exit(testing::Test::HasFailure() ? 1 : 0);
}

Process::Process(const std::vector<std::string>& command, const std::string& output,
                 const std::function<void()>& prepare)
    : pid_(fork_child()) {
  if (pid_ > 0) return;
  redirect(STDOUT_FILENO, output);
  ::dup2(STDOUT_FILENO, STDERR_FILENO);
  if (prepare) prepare();
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (const std::string& argument : command) arguments.push_back(const_cast<char*>(argument.c_str()));
  arguments.push_back(nullptr);
  ::execvp(arguments[0], arguments.data());
  std::perror(arguments[0]);
  ::_exit(127);
}

Process::Process(Process&& other) noexcept
    : pid_(std::exchange(other.pid_, 0)), status_(other.status_), line_(std::move(other.line_)) {}

Process::~Process() { kill(); }

int Process::wait() {
  int status = 0;
  if (pid_ > 0 && status_ < 0 && ::waitpid(pid_, &status, 0) == pid_) {
    status_ = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  }
  return status_;
}

void Process::signal(int number) const {
  if (pid_ > 0 && status_ < 0) ::kill(pid_, number);
}

void Process::kill() {
  signal(SIGKILL);
  wait();
}

void Process::stop() const {
  signal(SIGSTOP);
  ::waitpid(pid_, nullptr, WUNTRACED);
}

Outcome run(const std::vector<std::string>& command, const std::vector<std::string>& environment) {
  const TempDir folder;
  Process process(command, folder / "out", [&] {
    redirect(STDERR_FILENO, folder / "err");
    for (const std::string& setting : environment) {
      if (setting.find('=') == std::string::npos) {
        ::unsetenv(setting.c_str());
      } else {
        ::putenv(const_cast<char*>(setting.c_str()));
      }
    }
  });
  const int status = process.wait();
  return {status, read_file(folder / "out"), read_file(folder / "err")};
}

std::size_t open_descriptors(pid_t pid) {
  // A daemon's worker has the revision marks open for a moment after the first put, to flush them.
  const auto counts = [](const std::filesystem::directory_entry& entry) {
    std::error_code closed;
    return !std::filesystem::read_symlink(entry, closed).native().ends_with("revisions") && !closed;
  };
  return std::count_if(std::filesystem::directory_iterator(cat("/proc/", pid, "/fd")), {}, counts);
}

std::uint64_t proc_bytes(pid_t pid, const std::string& file, const std::string& field) {
  const std::string text = read_file(cat("/proc/", pid, "/", file));
  const std::size_t at = text.find(cat("\n", field, ":"));
  if (at == std::string::npos) fail(Code::not_found, "no ", field, " in ", file);
  return 1024 * std::stoull(text.substr(at + field.size() + 2));
}

}  // namespace tensord::test
