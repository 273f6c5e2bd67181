#include "daemon/connections/mailbox_watch.hpp"

#include <algorithm>
#include <cassert>

#include "daemon/connections/connection.hpp"

namespace tensord::daemon {
namespace {

// Each is looked at in every turn of the loop.
constexpr std::size_t kMostOpenMailboxes = 16;

}  // namespace

void MailboxWatch::add(Connection& connection) {
  assert(is_polled_ && std::ranges::count(open_, &connection) == 0);
  open_.push_back(&connection);
}

void MailboxWatch::remove(const Connection& connection) { std::erase(open_, &connection); }

// One request from each, as on their sockets. One that is skipped because another left is served in the next turn.
bool MailboxWatch::poll() {
  close_down_to(kMostOpenMailboxes);
  if (std::ranges::none_of(open_, &Connection::has_posted)) return false;
  for (std::size_t index = 0; index < open_.size(); ++index) open_[index]->serve_mailbox();  // NOLINT(*-loop-convert)
  return true;
}

void MailboxWatch::close_down_to(std::size_t most) {
  while (open_.size() > most) open_.front()->close_mailbox();
}

}  // namespace tensord::daemon
