// The mailbox, through the daemon's own connections and real sockets. An input is a run of steps of the daemon and of
// its clients, some in the middle of a request. A client may write anything into its mailbox. Each of the others must
// have every request handled once and answered once, by either way, and not overtaken by what it sends afterwards.

#include <map>

#include "daemon/connections/connection.hpp"
#include "fuzz/hand_loop.hpp"
#include "fuzz/harness.hpp"
#include "wire/limits.hpp"

namespace tensord::fuzz {
namespace {

// More than can have their mailboxes open at once.
constexpr std::size_t kCallers = 18;
// So that a socket never fills up.
constexpr std::size_t kMostUnhandled = 16;

enum Step : std::uint8_t {
  kSend,
  kPost,
  kCollect,
  kRead,
  kScribble,
  kReconnect,
  kTurn,
  kPoll,
  kSleep,
  kAnswer,
  kSteps
};
enum Handling : std::uint8_t {
  kAtOnce,
  kLater,
  kWithDescriptor,
  kRefused,
  kAfterClientStep,
  kThenClientStep,
  kHandlings
};

// A client, with the daemon's end of its connection.
struct Caller {
  // The daemon's promises hold until it writes garbage or its connection ends.
  [[nodiscard]] bool is_owed() const { return honest && !ended; }

  // On the heap by itself, where a sanitizer sees any access beyond it.
  std::unique_ptr<shared::Mailbox> mailbox = std::make_unique<shared::Mailbox>();
  Fd socket;
  wire::Inbox inbox{wire::kMaxReplyBytes};
  std::unique_ptr<daemon::Connection> connection;
  bool honest = true;
  bool ended = false;
  bool refused = false;

  std::uint64_t last_id = 0;
  std::uint64_t last_posted = 0;
  bool awaits_mailbox = false;
  std::map<std::uint64_t, wire::Request> unhandled;
  std::vector<std::uint64_t> unanswered;
  std::map<std::uint64_t, wire::Reply> under_way;
};

class Office final : daemon::Connection::Owner {
 public:
  explicit Office(std::string_view bytes) : input_(bytes) { account_.limits.unread_descriptors = UINT32_MAX; }

  void run() {
    while (!input_.empty()) {
      const auto step = static_cast<Step>(input_.below(kSteps));
      if (step == kTurn) turn_loop();
      if (step == kPoll) mailboxes_.poll();
      if (step == kSleep) sleep();
      if (step == kTurn || step == kPoll || step == kSleep) continue;
      Caller& caller = callers_[input_.below(kCallers)];
      if (!caller.connection || step == kReconnect) connect(caller);
      if (step == kAnswer && !caller.unanswered.empty()) answer_later(caller);
      act(caller, step);
    }
    finish();
  }

 private:
  // The clients' side.

  void connect(Caller& caller) {
    if (caller.connection) caller.connection->drain();
    auto [own, theirs] = wire::socket_pair();
    caller = {.mailbox = std::move(caller.mailbox), .socket = std::move(own)};
    caller.connection = std::make_unique<daemon::Connection>(loop_, readers_, account_, std::move(theirs),
                                                             broker::Peer{}, static_cast<Owner&>(*this));
    caller.connection->use_mailbox(*caller.mailbox, mailboxes_);
  }

  void act(Caller& caller, Step step) {
    if (step == kSend) send(caller);
    if (step == kPost) post(caller);
    if (step == kCollect) collect(caller);
    if (step == kRead) read(caller);
    if (step == kScribble) scribble(caller);
  }

  // Short, or about as long as the mailbox. It differs from the one before throughout.
  std::string some_text() {
    const std::size_t length = input_.number();
    return std::string(length < 192 ? length : shared::Mailbox::kBytes + 200 - length, "abcdefg"[++texts_ % 7]);
  }
  const wire::Request& new_request(Caller& caller) {
    const std::uint64_t id = ++caller.last_id;
    return caller.unhandled[id] = {.id = id, .call = wire::Get{some_text()}};
  }

  void send(Caller& caller) {
    if (caller.ended || caller.unhandled.size() >= kMostUnhandled) return;
    std::string frame;
    wire::append_frame(new_request(caller), frame);
    // It fails only while the connection is being replaced.
    wire::send_all(caller.socket.get(), frame);
  }

  void post(Caller& caller) {
    if (caller.awaits_mailbox) return;
    caller.awaits_mailbox = caller.mailbox->post(wire::encode(new_request(caller)));
    if (caller.awaits_mailbox) {
      INSIST(!caller.honest || !caller.ended);
      caller.last_posted = caller.last_id;
    } else {
      caller.unhandled.erase(caller.last_id);
    }
  }

  static void collect(Caller& caller) {
    if (!std::exchange(caller.awaits_mailbox, false)) return;
    shared::Mailbox::Copy copy;
    const std::optional<std::string_view> bytes = caller.mailbox->collect(copy);
    if (!bytes || !caller.honest) return;
    const wire::Reply reply = accept(caller, *bytes);
    INSIST(reply.id == caller.last_posted && reply.attachments.empty());
  }

  static bool read(Caller& caller) {
    if (caller.inbox.receive(caller.socket.get(), false) != wire::Inbox::Arrival::data) return false;
    while (const std::optional<std::string_view> frame = caller.inbox.next_frame()) {
      if (!accept(caller, *frame).attachments.empty()) INSIST(caller.inbox.take_descriptors().size() == 1);
    }
    return true;
  }

  static wire::Reply accept(Caller& caller, std::string_view bytes) {
    wire::Reply reply;
    INSIST(wire::decode(bytes, reply));
    if (!caller.honest || (reply.id == 0 && caller.refused)) return reply;
    const auto sent = caller.under_way.extract(reply.id);
    INSIST(sent && sent.mapped() == reply);
    return reply;
  }

  // Mostly its word, its length and its first bytes.
  void scribble(Caller& caller) {
    caller.honest = false;
    const std::size_t offset = input_.word() % sizeof(shared::Mailbox);
    input_.bytes(input_.number())
        .copy(reinterpret_cast<char*>(caller.mailbox.get()) + offset, sizeof(shared::Mailbox) - offset);
  }

  // The daemon's side.

  Caller& caller_of(const daemon::Connection& connection) {
    return std::ranges::find(callers_, &connection, [](const auto& entry) { return entry.second.connection.get(); })
        ->second;
  }

  void on_request(daemon::Connection& connection, wire::Request request, std::vector<Fd>& descriptors) override {
    Caller& caller = caller_of(connection);
    INSIST(!caller.ended && descriptors.empty());
    const auto made = caller.unhandled.extract(request.id);
    if (caller.honest) {
      INSIST(made && made.mapped() == request);
      INSIST(request.id < caller.last_posted || !caller.unhandled.contains(caller.last_posted));
    }

    const std::uint32_t handling = input_.below(kHandlings);
    caller.refused = caller.refused || handling == kRefused;
    if (handling == kRefused) fail(Code::invalid_argument, "refused");
    if (handling == kLater) return caller.unanswered.push_back(request.id);
    if (handling == kAfterClientStep) act(caller, static_cast<Step>(input_.below(kReconnect)));
    answer(caller, request.id, handling == kWithDescriptor);
    // A quick client collects the reply and posts again before the daemon is done.
    for (int step = 0; handling == kThenClientStep && step < 2; ++step)
      act(caller, static_cast<Step>(input_.below(kReconnect)));
  }

  void answer(Caller& caller, std::uint64_t id, bool with_descriptor) {
    wire::Reply& reply = caller.under_way[id] = {.id = id, .result = wire::Failure{1, some_text()}};
    std::vector<Fd> descriptors;
    if (with_descriptor) {
      reply.attachments.push_back({.segment = 1});
      descriptors.push_back(file_with(""));
    }
    caller.connection->send(reply, std::move(descriptors));
  }

  void answer_later(Caller& caller) {
    const std::uint64_t id = caller.unanswered.back();
    caller.unanswered.pop_back();
    answer(caller, id, false);
  }

  void on_ended(daemon::Connection& connection) override { caller_of(connection).ended = true; }
  void on_finished(daemon::Connection& /*connection*/) override {}

  // Nothing would wake the daemon for a request that was posted from here on.
  void sleep() {
    mailboxes_.stop_polling();
    for (const auto& [number, caller] : callers_) {
      INSIST(!caller.honest || !(caller.mailbox->is_open() || caller.mailbox->is_posted()));
    }
  }

  void finish() {
    for (bool busy = true; busy;) {
      busy = turn_loop();
      sleep();
      for (auto& [number, caller] : callers_) {
        while (!caller.unanswered.empty()) answer_later(caller);
        collect(caller);
        busy = read(caller) || busy;
      }
    }
    for (auto& [number, caller] : callers_) {
      INSIST(!caller.honest || caller.ended == caller.refused);
      INSIST(!caller.is_owed() || (caller.unhandled.empty() && caller.under_way.empty()));
      caller.connection->drain();
    }
    callers_.clear();
    INSIST(account_.bytes == 0 && account_.descriptors == 0);
  }

  Input input_;
  std::size_t texts_ = 0;
  daemon::EventLoop loop_{0};
  daemon::ReaderWatch readers_{loop_};
  daemon::MailboxWatch mailboxes_{true};
  daemon::Account account_;
  std::map<std::uint32_t, Caller> callers_;
};

}  // namespace

void try_input(std::string_view bytes) { Office(bytes).run(); }

std::vector<std::string> seeds() {
  // A first request on the socket opens the mailbox, and a second is posted.
  const auto posted_by = [](char caller) { return std::string{kSend, caller, 1, kTurn, kAtOnce, 1, kPost, caller, 2}; };
  std::vector<std::string> seeds;
  for (char handling = 0; handling < kHandlings; ++handling) {
    for (const char look : {kPoll, kSleep}) seeds.push_back(posted_by(0) + std::string{look, handling, 3, kCollect, 0});
  }
  seeds.push_back(posted_by(0) + std::string{kSend, 0, 4, kTurn});
  seeds.push_back(posted_by(0) + std::string{kScribble, 0, 4, 4, 127, 127, 127, 127, kPoll});
  std::string& crowd = seeds.emplace_back();
  for (std::size_t caller = 0; caller < kCallers; ++caller) crowd += posted_by(static_cast<char>(caller));
  crowd.push_back(static_cast<char>(kPoll));
  return seeds;
}

}  // namespace tensord::fuzz
