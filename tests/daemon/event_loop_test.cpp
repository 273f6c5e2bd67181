// The event loop alone, on real sockets.

#include "daemon/io/event_loop.hpp"

#include <gtest/gtest.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include <filesystem>
#include <optional>
#include <sstream>

#include "base/fail.hpp"
#include "support/temp_dir.hpp"
#include "wire/socket.hpp"

namespace tensord::test {
namespace {

class Loop : public testing::Test, daemon::Polled {
 protected:
  // It polls whenever something is ready.
  void run() { loop.run(kMicrosecond, *this); }
  void write_to_socket(std::string_view bytes) const { wire::send_all(sockets.second.get(), bytes); }
  bool read_one_byte() const {
    char byte = 0;
    return ::recv(sockets.first.get(), &byte, 1, MSG_DONTWAIT) == 1;
  }

  // What the kernel would wake the loop for, or nothing if the socket is not in its epoll set.
  [[nodiscard]] std::optional<std::uint32_t> registered_events() const {
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fdinfo")) {
      std::istringstream words(read_file(entry.path()));
      for (std::string word, fd; words >> word;) {
        std::uint32_t events = 0;
        if (word == "tfd:" && words >> fd >> word >> std::hex >> events && fd == cat(sockets.first.get()))
          return events;
      }
    }
    return std::nullopt;
  }

  daemon::EventLoop loop{1};
  std::pair<Fd, Fd> sockets = wire::socket_pair();
  std::optional<daemon::Watch> watch;
  int polls = 0;

 private:
  bool poll() override {
    ++polls;
    return false;
  }
  void stop_polling() override {}
};

TEST_F(Loop, CallsBackForWhatWasLeftUnreadAndPollsBetweenTheCallbacks) {
  constexpr std::size_t kBytes = 100;
  std::vector<int> polls_before;
  watch.emplace(loop, sockets.first.get(), [&] {
    if (read_one_byte()) polls_before.push_back(polls);
    polls_before.size() == kBytes ? loop.stop() : watch->await_readable();
  });
  write_to_socket(std::string(kBytes, 'x'));
  watch->await_readable();
  run();
  EXPECT_EQ(std::ranges::adjacent_find(polls_before), polls_before.end());
}

TEST_F(Loop, AWatchThatHasWaitedToWriteIsWokenOnlyForReadingAgain) {
  std::uint32_t events = 0;
  const auto on_readable = [&] {
    events = registered_events().value();
    loop.stop();
  };
  watch.emplace(loop, sockets.first.get(), on_readable, [&] { write_to_socket("x"); });
  watch->await_readable();
  watch->await_writable();
  run();
  EXPECT_EQ(events & (EPOLLIN | EPOLLOUT), EPOLLIN);
}

TEST_F(Loop, AWatchThatEndsInItsCallbackIsNotCalledAgainAndLeavesItsSocketOpen) {
  int calls = 0;
  daemon::Alarm end(loop, [&] { loop.stop(); });
  const auto on_ready = [&] {
    ++calls;
    watch.reset();
    end.set(0);
  };
  write_to_socket("x");
  watch.emplace(loop, sockets.first.get(), on_ready, on_ready);
  watch->await_readable();
  watch->await_writable();
  run();
  EXPECT_EQ(calls, 1);
  EXPECT_FALSE(registered_events());
  EXPECT_TRUE(read_one_byte());
}

}  // namespace
}  // namespace tensord::test
