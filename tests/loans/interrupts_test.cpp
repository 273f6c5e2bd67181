// Loans and ends when a wait for the daemon is interrupted, as by Ctrl-C in Python.

#include <sys/socket.h>

#include <future>
#include <thread>

#include "base/at_exit.hpp"
#include "base/interrupt.hpp"
#include "channel/fixture.hpp"

namespace tensord::test {
namespace {

struct Interrupted {};

std::atomic<bool> interrupt_is_due = false;
// While it is set, it comes before each request that the thread writes to a socket.
thread_local std::function<void()> before_request;

// Before any client connects, as a language binding does.
[[maybe_unused]] const auto kInterruptCheck = interrupt_check = [] {
  if (interrupt_is_due.exchange(false)) throw Interrupted();
};

class Interrupts : public Channel {
 protected:
  // With no polling there is no mailbox, and each request passes the socket.
  Interrupts() : Channel("spin = 0\n" + pool_config("64MiB")) {}
  ~Interrupts() override { interrupt_is_due = false; }

  // Stops the daemon before that request of the action, counting from 0, and interrupts the wait for its answer.
  // Returns false if the action made no such request.
  bool interrupt_request(int number, const std::function<void()>& action) {
    const ServingProcess serving = daemon.process();
    std::promise<void> over;
    std::future<void> resumed;
    before_request = [&] {
      if (number-- != 0) return;
      serving.stop();
      interrupt_is_due = true;
      // A wait that cannot be interrupted gives no sign, and needs the daemon to end.
      resumed = std::async(std::launch::async, [serving, ended = over.get_future()] {
        ended.wait_for(std::chrono::nanoseconds(6 * kSleepSlice));
        serving.signal(SIGCONT);
      });
    };
    const AtExit finish([&] {
      before_request = nullptr;
      interrupt_is_due = false;
      over.set_value();
    });
    try {
      action();
    } catch (const Interrupted&) {
      EXPECT_LT(number, 0);
    }
    return number < 0;
  }
};

TEST_F(Interrupts, LoseNoMessageThatGoesThroughTheDaemon) {
  const Receiver rx = other.receiver("c");
  const Sender tx = client.sender("c");
  EXPECT_FALSE(rx.try_recv());
  int request = 0;
  for (bool interrupted = true; interrupted; ++request) {
    tx.send(parcel(client, request));
    Message message;
    interrupted = interrupt_request(request, [&] { message = rx.recv(kPatient); });
    if (!message) message = rx.try_recv();
    ASSERT_TRUE(message) << "it was lost at request " << request;
    for (const auto& [key, tensor] : message.value().bundle()) EXPECT_EQ(number_of(tensor), request);
  }
  EXPECT_GT(request, 2);
  EXPECT_EQ(rx.dropped(), 0);
  EXPECT_TRUE(comes_to_use(client, 0));
}

TEST_F(Interrupts, LeaveATensorFitToBeSentThoughItsReclaimTookEffect) {
  const Sender tx = client.sender("c");
  const Tensor frame = numbered(client, 7);
  tx.send(frame);
  // Only the daemon can now tell that nobody else has it.
  std::ignore = other.claim(frame.share());
  ASSERT_TRUE(interrupt_request(0, [&] { frame.reclaim(kPatient); }));
  ASSERT_EQ(frame.ref_count(), 1);

  const Receiver rx = other.receiver("c");
  tx.send(frame);
  const Message message = rx.try_recv();
  ASSERT_TRUE(message);
  EXPECT_EQ(number_of(message), 7);
}

TEST_F(Interrupts, DoNotKeepAReceivedTensorFromAChild) {
  const Receiver rx = other.receiver("c");
  const Sender tx = client.sender("c");
  tx.send(numbered(client, 7));
  Tensor inherited = rx.recv(kPatient).tensor();
  const ServingProcess serving = daemon.process();
  serving.stop();
  // The fork may wait for the daemon, and then gives no sign.
  auto resumed = std::async(std::launch::async, [serving] {
    std::this_thread::sleep_for(std::chrono::nanoseconds(3 * kSleepSlice));
    serving.signal(SIGCONT);
  });
  interrupt_is_due = true;
  Process child([&](const Line& parent) {
    parent.receive();
    EXPECT_EQ(number_of(inherited), 7);
  });
  interrupt_is_due = false;
  resumed.get();
  inherited.close();
  other.trim();
  churn();
  child.send();
  EXPECT_EQ(child.wait(), 0);
}

TEST_F(Interrupts, DoNotKeepAnEndInItsChannelThoughTheDaemonDiesBeforeItHears) {
  Receiver rx = other.receiver("c", {.depth = 1});
  const Sender tx = client.sender("c");
  tx.send(numbered(client, 0));
  daemon.process().stop();
  interrupt_is_due = true;
  rx.close();
  interrupt_is_due = false;
  daemon.restart();
  ASSERT_TRUE(has_ends(1, 0));
  EXPECT_EQ(tx.send(numbered(client, 1), {.timeout = kPatient}), 0);
  EXPECT_TRUE(comes_to_use(client, 0));
}

}  // namespace

// The linker turns each call of send to the second of these, and the first to send.
// NOLINTBEGIN(*-reserved-identifier,*-identifier-naming)
extern "C" ssize_t __real_send(int socket, const void* bytes, std::size_t count, int flags);
extern "C" ssize_t __wrap_send(int socket, const void* bytes, std::size_t count, int flags) {
  const bool is_nudge = count == 1;
  if (before_request && !is_nudge) before_request();
  return __real_send(socket, bytes, count, flags);
}
// NOLINTEND(*-reserved-identifier,*-identifier-naming)

}  // namespace tensord::test
