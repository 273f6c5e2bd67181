#include "daemon/connections/connection.hpp"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cassert>

#include "base/at_exit.hpp"
#include "daemon/common/log.hpp"
#include "wire/failure.hpp"
#include "wire/limits.hpp"

namespace tensord::daemon {
namespace {

// Past these, a client's requests are not read until it reads its replies. Answers to calls that were waiting still
// come.
constexpr std::size_t kCongestedBytes = 4 * kMiB;
constexpr std::size_t kCongestedDescriptors = wire::kMaxDescriptors;
// No more are sent until it has read these.
constexpr std::size_t kMostUnreadDescriptors = 2 * wire::kMaxDescriptors;

constexpr std::size_t kLargestKeptFrame = 64 * kKiB;

wire::Request decode_request(std::string_view frame) {
  wire::Request request;
  if (!wire::decode(frame, request)) {
    fail(Code::invalid_argument, "malformed frame: its ", frame.size(), " bytes are not a tensord.v1.Request");
  }
  return request;
}

}  // namespace

Connection::Connection(EventLoop& loop, ReaderWatch& readers, Account& account, Fd socket, broker::Peer peer_of_socket,
                       Owner& owner)
    : peer(std::move(peer_of_socket)),
      owner_(owner),
      readers_(readers),
      account_(account),
      socket_(std::move(socket)),
      watch_(
          loop, socket_.get(), [this] { serve(true); }, [this] { flush(); }),
      inbox_(wire::kMaxRequestBytes) {
  watch_.await_readable();
  account_.connections.insert(this);
}

Connection::~Connection() {
  readers_.remove(socket_.get());
  account_.connections.erase(this);
}

// One read for each callback, so that a client that floods gets no more turns than any other.
void Connection::serve(bool may_receive) {
  try {
    while (!ended_ && !congested()) {
      if (handle_next_frame()) continue;
      if (!may_receive) {
        watch_.await_readable();
        break;
      }
      const wire::Inbox::Arrival arrival = inbox_.receive(socket_.get(), false);
      if (arrival == wire::Inbox::Arrival::closed) end();
      may_receive = shut_down_ && arrival == wire::Inbox::Arrival::data;
    }
    if (ended_) return;
    inbox_bytes_ = inbox_.shrink();
    update_charges();
    enforce_byte_limit();
    if (inbox_.descriptors() > 0 && !within_descriptor_limit()) {
      fail(Code::out_of_memory, "user ", peer.uid, " has too many descriptors under way; send each frame whole");
    }
  } catch (const Error& error) {
    refuse(error);
  }
}

void Connection::resume() {
  if (std::exchange(paused_, false)) serve(false);
}

void Connection::refuse(const Error& error) {
  posted_.reset();
  log::warning("closing the connection of pid ", peer.pid, ": ", error.what());
  send({.result = wire::failure_of(error)});
  end();
}

bool Connection::handle_next_frame() {
  // It was posted before the frame was sent, which may be its Cancel.
  if (mailbox_open_) handle_posted_request();
  const std::optional<std::string_view> frame = inbox_.next_frame();
  if (!frame) return false;
  wire::Request request = decode_request(*frame);
  // Before the reply leaves, since the next request may follow it at once.
  open_mailbox();
  std::vector<Fd> descriptors = request.descriptors != 0 ? inbox_.take_descriptors() : std::vector<Fd>();
  const AtExit close_the_rest([&] { account_.closer.close(descriptors); });
  if (!descriptors.empty() && account_.closer_is_stuck()) {
    fail(Code::out_of_memory, "descriptors that user ", peer.uid,
         " has sent do not close; send only what the protocol asks for");
  }
  if (descriptors.size() != request.descriptors) {
    fail(Code::invalid_argument, "malformed frame: it announces ", request.descriptors, " descriptors, and ",
         descriptors.size(), " arrived (or the daemon is at its ulimit -n)");
  }
  inbox_.refuse_stray_descriptors();
  owner_.on_request(*this, std::move(request), descriptors);
  return true;
}

void Connection::use_mailbox(shared::Mailbox& mailbox, MailboxWatch& watch) {
  mailbox.reset();
  mailbox_ = &mailbox;
  mailboxes_ = &watch;
}

void Connection::open_mailbox() {
  if (mailbox_ == nullptr || !mailboxes_->is_polled() || std::exchange(mailbox_open_, true)) return;
  mailbox_->open();
  mailboxes_->add(*this);
}

void Connection::close_mailbox() {
  mailbox_open_ = false;
  mailbox_->close();
  mailboxes_->remove(*this);
  serve_mailbox();
}

void Connection::serve_mailbox() {
  try {
    handle_posted_request();
    if (mailbox_open_ && congested()) close_mailbox();
  } catch (const Error& error) {
    refuse(error);
  }
}

void Connection::handle_posted_request() {
  shared::Mailbox::Copy copy;
  const std::optional<std::string_view> posted = mailbox_->take(copy);
  if (!posted) return;
  wire::Request request = decode_request(*posted);
  if (request.descriptors != 0) fail(Code::invalid_argument, "malformed frame: a mailbox carries no descriptors");
  posted_ = request.id;
  std::vector<Fd> none;
  owner_.on_request(*this, std::move(request), none);
  if (std::exchange(posted_, std::nullopt)) mailbox_->pass();
}

void Connection::send(const wire::Reply& reply, std::vector<Fd> descriptors) {
  if (shut_down_) return;
  current_.bytes.clear();
  wire::append_frame(reply, current_.bytes);
  if (posted_ == reply.id && descriptors.empty() && queue_.empty() &&
      mailbox_->answer(std::string_view(current_.bytes).substr(wire::kHeaderBytes))) {
    return posted_.reset();
  }
  current_.sent = 0;
  current_.descriptors = std::move(descriptors);
  if (queue_.empty() && send_part(current_)) {
    if (current_.bytes.capacity() > kLargestKeptFrame) std::string().swap(current_.bytes);
    return;
  }
  queued_bytes_ += current_.bytes.size() + sizeof(Unsent);
  queued_descriptors_ += current_.descriptors.size();
  queue_.push_back(std::exchange(current_, {}));
  update_charges();
  enforce_byte_limit();
  if (!awaits_reader_) watch_.await_writable();
}

// Returns whether the frame is done with.
bool Connection::send_part(Unsent& frame) {
  if (!frame.descriptors.empty() && !reader_keeps_up(frame.descriptors.size())) return false;
  std::array<int, wire::kMaxDescriptors> descriptors{};
  for (std::size_t index = 0; index < frame.descriptors.size(); ++index)
    descriptors.at(index) = frame.descriptors[index].get();
  const ssize_t sent = wire::send_some(socket_.get(), std::string_view(frame.bytes).substr(frame.sent),
                                       {descriptors.data(), frame.descriptors.size()}, false);
  if (sent < 0 && (errno == EAGAIN || errno == EINTR)) return false;
  if (sent < 0) {
    shut_down();
  } else {
    frame.sent += sent;
    unread_descriptors_ += frame.descriptors.size();
    if (!frame.descriptors.empty()) update_charges();
  }
  frame.descriptors.clear();
  return shut_down_ || frame.sent == frame.bytes.size();
}

void Connection::flush() {
  while (!queue_.empty()) {
    Unsent& frame = queue_.front();
    queued_descriptors_ -= frame.descriptors.size();
    if (!shut_down_ && !send_part(frame)) {
      queued_descriptors_ += frame.descriptors.size();
      if (!awaits_reader_) watch_.await_writable();
      break;
    }
    queued_bytes_ -= frame.bytes.size() + sizeof(Unsent);
    queue_.pop_front();
  }
  update_charges();
  serve(false);
}

// If it does not, on_reader() goes on when it has read more.
bool Connection::reader_keeps_up(std::size_t more) {
  if (unread_descriptors_ + more > kMostUnreadDescriptors) forget_read_descriptors();
  awaits_reader_ =
      unread_descriptors_ + more > kMostUnreadDescriptors && readers_.add(socket_.get(), [this] { on_reader(); });
  return !awaits_reader_;
}

void Connection::on_reader() {
  forget_read_descriptors();
  if (unread_descriptors_ > 0) return;
  readers_.remove(socket_.get());
  awaits_reader_ = false;
  ended_ ? owner_.on_finished(*this) : flush();
}

void Connection::forget_read_descriptors() {
  if (unread_descriptors_ == 0 || !all_read(socket_.get())) return;
  unread_descriptors_ = 0;
  update_charges();
}

bool Connection::within_descriptor_limit() {
  const auto within = [this] { return account_.descriptors < *account_.limits.unread_descriptors; };
  if (within()) return true;
  daemon::forget_read_descriptors(account_);
  return within();
}

bool Connection::takes_descriptors() {
  return queued_descriptors_ <= kCongestedDescriptors && within_descriptor_limit();
}

void Connection::update_charges() {
  assert(!queue_.empty() || (queued_bytes_ == 0 && queued_descriptors_ == 0));
  charged_bytes_.set(shut_down_ ? 0 : queued_bytes_ + (inbox_bytes_ > kLargestKeptFrame ? inbox_bytes_ : 0));
  charged_descriptors_.set(unread_descriptors_ + queued_descriptors_ + inbox_.descriptors());
}

// The connection that is furthest behind goes. Its client keeps its holds, and can connect again.
void Connection::enforce_byte_limit() {
  while (account_.bytes > account_.limits.queued_bytes) {
    Connection& worst = **std::ranges::max_element(
        account_.connections, {}, [](const Connection* each) { return each->charged_bytes_.amount(); });
    assert(worst.charged_bytes_.amount() > 0);
    const std::string reason = cat("user ", peer.uid, " has more than ", format_bytes(account_.limits.queued_bytes),
                                   " of unread replies and unfinished requests; read or finish them, or raise "
                                   "limits.queued_bytes in the daemon's config");
    log::warning("closing the connection of pid ", worst.peer.pid, ": ", reason);
    std::string frame;
    wire::append_frame(wire::Reply{.result = wire::failure_of(Code::out_of_memory, reason)}, frame);
    if (worst.queue_.empty()) wire::send_some(worst.socket_.get(), frame, {}, false);
    worst.shut_down();
  }
}

void Connection::drain() {
  shut_down();
  serve(true);
  end();
}

// What has arrived can still be read after this, and nothing more can arrive.
void Connection::shut_down() {
  shut_down_ = true;
  ::shutdown(socket_.get(), SHUT_RDWR);
  update_charges();
  // For flush(), which drops the queue.
  watch_.await_writable();
}

void Connection::end() {
  if (std::exchange(ended_, true)) return;
  shut_down();
  if (std::exchange(mailbox_open_, false)) mailboxes_->remove(*this);
  if (mailbox_ != nullptr) std::exchange(mailbox_, nullptr)->reset();
  posted_.reset();
  while (inbox_.descriptors() > 0) {
    std::vector<Fd> batch = inbox_.take_descriptors();
    account_.closer.close(batch);
  }
  inbox_ = wire::Inbox(0);
  account_.closer.discard_input(socket_);
  queue_.clear();
  queued_bytes_ = queued_descriptors_ = 0;
  forget_read_descriptors();
  update_charges();
  owner_.on_ended(*this);
  // Closing the socket would not take back what is unread, and only the socket can tell when that is gone.
  readers_.remove(socket_.get());
  if (unread_descriptors_ == 0 || !readers_.add(socket_.get(), [this] { on_reader(); })) owner_.on_finished(*this);
}

bool Connection::congested() const {
  return !shut_down_ && (paused_ || queued_bytes_ > kCongestedBytes || queued_descriptors_ > kCongestedDescriptors);
}

void forget_read_descriptors(Account& account) {
  for (Connection* connection : account.connections) connection->forget_read_descriptors();
}

}  // namespace tensord::daemon
