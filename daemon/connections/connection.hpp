#pragma once

#include <tensord/error.hpp>

#include <deque>

#include "broker/state/records.hpp"
#include "daemon/connections/account.hpp"
#include "daemon/connections/attachments.hpp"
#include "daemon/connections/charge.hpp"
#include "daemon/connections/mailbox_watch.hpp"
#include "daemon/connections/reader_watch.hpp"
#include "shared/mailbox.hpp"
#include "wire/socket.hpp"

namespace tensord::daemon {

// One connection of a client. It reads requests from the socket or the mailbox, hands them to its owner, and sends
// replies. It never blocks, and what it must queue is charged to its user's account. For the loop's thread.
class Connection {
 public:
  class Owner {
   public:
    // An Error from it ends the connection. It must not close a descriptor that it has not checked: those that it
    // leaves in the vector go to the user's Closer.
    virtual void on_request(Connection& connection, wire::Request request, std::vector<Fd>& descriptors) = 0;
    // No more requests will come.
    virtual void on_ended(Connection& connection) = 0;
    // Follows on_ended(), once no descriptor that was sent is left unread. Destroy it once the present callback has
    // returned.
    virtual void on_finished(Connection& connection) = 0;

   protected:
    ~Owner() = default;
  };

  Connection(EventLoop& loop, ReaderWatch& readers, Account& account, Fd socket, broker::Peer peer, Owner& owner);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection();

  void send(const wire::Reply& reply, std::vector<Fd> descriptors = {});
  // From now on its client can also post requests there, which must stay mapped until the connection has ended.
  void use_mailbox(shared::Mailbox& mailbox, MailboxWatch& watch);
  // For the MailboxWatch.
  [[nodiscard]] bool has_posted() const { return mailbox_->is_posted(); }
  void serve_mailbox();
  void close_mailbox();

  // Whether its user is within the limit for unread descriptors, and whether its next reply may bring any.
  [[nodiscard]] bool within_descriptor_limit();
  [[nodiscard]] bool takes_descriptors();
  void forget_read_descriptors();
  // In between it takes no request from its socket.
  void pause() { paused_ = true; }
  void resume();
  // Says why, if it still can, and ends.
  void refuse(const Error& error);
  // Handles the requests that have already arrived, without answering them, and ends.
  void drain();

  const broker::Peer peer;
  broker::ClientId client = 0;  // 0 until its Hello.
  // The Hello of a client that must know all pools from its first Welcome, while some are still awaited.
  std::optional<broker::RequestId> unanswered_hello;
  Attachments attachments;

 private:
  struct Unsent {
    std::string bytes;
    std::size_t sent = 0;
    std::vector<Fd> descriptors;
  };

  void serve(bool may_receive);
  bool handle_next_frame();
  void open_mailbox();
  void handle_posted_request();
  bool send_part(Unsent& frame);
  void flush();
  bool reader_keeps_up(std::size_t more);
  void update_charges();
  void enforce_byte_limit();
  void on_reader();
  void shut_down();
  void end();
  [[nodiscard]] bool congested() const;

  Owner& owner_;
  ReaderWatch& readers_;
  Account& account_;
  Fd socket_;
  Watch watch_;
  wire::Inbox inbox_;
  shared::Mailbox* mailbox_ = nullptr;
  MailboxWatch* mailboxes_ = nullptr;
  bool mailbox_open_ = false;
  // While it is being handled and has no answer, the request that came through the mailbox.
  std::optional<broker::RequestId> posted_;

  Unsent current_;
  std::deque<Unsent> queue_;
  std::size_t queued_bytes_ = 0;
  std::size_t queued_descriptors_ = 0;
  // Sent since it was last seen to have read everything. Until then they count against the daemon's ulimit -n.
  std::size_t unread_descriptors_ = 0;
  std::size_t inbox_bytes_ = 0;
  Charge charged_bytes_{account_.bytes};
  Charge charged_descriptors_{account_.descriptors};
  bool awaits_reader_ = false;
  bool paused_ = false;
  // Nobody reads its replies. Its requests are still handled, because a Fork may be among them.
  bool shut_down_ = false;
  bool ended_ = false;
};

// Makes the account's count of unread descriptors exact.
void forget_read_descriptors(Account& account);

}  // namespace tensord::daemon
