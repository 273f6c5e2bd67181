#include "daemon/supervisor/keeper_line.hpp"

#include <fcntl.h>

#include "base/fail.hpp"
#include "daemon/common/log.hpp"
#include "wire/socket.hpp"

namespace tensord::daemon {
namespace {

std::uint64_t number_of_item(const DescriptorQueue::Item& item) { return std::stoull(item.label); }
std::string name_of_item(const DescriptorQueue::Item& item) { return item.label.substr(item.label.find(' ') + 1); }

}  // namespace

// systemd would close a lifeline whose client has ended, with whatever the client had written to it last.
std::string store_message(const std::string& name) { return cat("FDSTORE=1\nFDPOLL=0\nFDNAME=", name); }
std::string removal_message(const std::string& name) { return cat("FDSTOREREMOVE=1\nFDNAME=", name); }

KeeperLine::KeeperLine(Fd socket, DescriptorQueue backlog, std::map<std::string, Fd>& inherited)
    : socket_(std::move(socket)), backlog_(std::move(backlog)) {
  backlog_.sift([&](const DescriptorQueue::Item& item) {
    const std::string name = name_of_item(item);
    Waiting& waiting = wanted_[name];
    if (number_of_item(item) <= waiting.number) return false;
    waiting = {number_of_item(item), true};
    last_number_ = std::max(last_number_, waiting.number);
    if (!(inherited[name] = Fd(::fcntl(item.descriptor.get(), F_DUPFD_CLOEXEC, 0))))
      fail_errno("cannot take over what waits for the keeper");
    ++items_;
    return true;
  });
}

void KeeperLine::keep(const std::string& name, int descriptor) {
  const bool replaces = untold_.erase(removal_message(name)) != 0;
  // Nothing overtakes the backlog, so the next daemon knows which of two is the later.
  if (items_ == 0 && send(store_message(name), descriptor)) return;
  backlog_.push(cat(++last_number_, " ", name), descriptor);
  ++items_;
  wanted_[name] = {last_number_, replaces};
}

void KeeperLine::forget(const std::string& name) {
  const auto waiting = wanted_.extract(name);
  if (waiting.empty() || waiting.mapped().replaces) tell(removal_message(name));
  // They count against the user's limit on descriptors in flight, and the next daemon must have room for them.
  if (items_ - wanted_.size() > 32 + wanted_.size() / 32) drop_unwanted();
}

void KeeperLine::tell(const std::string& message) {
  if (!send(message)) untold_.insert(message);
}

bool KeeperLine::catch_up() {
  // Removals first, which make room in the keeper.
  for (; !untold_.empty(); untold_.erase(untold_.begin())) {
    if (!send(*untold_.begin())) return errno == EAGAIN;
  }
  try {
    for (; const std::optional<DescriptorQueue::Item> item = backlog_.front(); backlog_.pop(), --items_) {
      if (!is_wanted(*item)) continue;
      if (!send(store_message(name_of_item(*item)), item->descriptor.get())) return errno == EAGAIN;
      wanted_.erase(name_of_item(*item));
    }
    return true;
  } catch (const Error& error) {
    log::warning(error.what());
    return false;
  }
}

bool KeeperLine::send(const std::string& message, int descriptor) {
  return wire::send_some(socket_.get(), message, {&descriptor, descriptor < 0 ? 0U : 1U}, false) > 0;
}

bool KeeperLine::is_wanted(const DescriptorQueue::Item& item) const {
  const auto waiting = wanted_.find(name_of_item(item));
  return waiting != wanted_.end() && waiting->second.number == number_of_item(item);
}

void KeeperLine::drop_unwanted() {
  try {
    backlog_.sift([this](const DescriptorQueue::Item& item) {
      if (is_wanted(item)) return true;
      --items_;
      return false;
    });
  } catch (const Error& error) {
    log::warning(error.what());
  }
}

}  // namespace tensord::daemon
