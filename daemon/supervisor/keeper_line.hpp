#pragma once

#include <map>
#include <set>

#include "daemon/supervisor/descriptor_queue.hpp"

namespace tensord::daemon {

// The daemon's end of the socket to its keeper. It never waits for the keeper.
//
// Descriptors that the socket has no room for go into a backlog whose own sockets are in the store. So they outlive the
// daemon like the others, and the next one finds them there. An item's label is a rising number, a space and its name.
// Other messages wait in memory: without a removal, the next daemon only finds too much.
class KeeperLine {
 public:
  // Adds what the daemon before has left in the backlog to `inherited`.
  KeeperLine(Fd socket, DescriptorQueue backlog, std::map<std::string, Fd>& inherited);

  // Throws if the backlog is full.
  void keep(const std::string& name, int descriptor);
  void forget(const std::string& name);
  void tell(const std::string& message);

  [[nodiscard]] int socket() const { return socket_.get(); }
  [[nodiscard]] bool is_behind() const { return items_ != 0 || !untold_.empty(); }
  // Sends what the socket has room for. Returns false if something else is in the way.
  bool catch_up();

 private:
  struct Waiting {
    std::uint64_t number = 0;
    bool replaces = false;  // The keeper may have an earlier one of that name.
  };

  bool send(const std::string& message, int descriptor = -1);
  [[nodiscard]] bool is_wanted(const DescriptorQueue::Item& item) const;
  void drop_unwanted();

  Fd socket_;
  DescriptorQueue backlog_;
  std::size_t items_ = 0;
  std::uint64_t last_number_ = 0;
  // The items that have not been forgotten or replaced since.
  std::map<std::string, Waiting> wanted_;
  std::set<std::string> untold_;
};

// The messages of sd_notify(3) that add a descriptor to the store and remove it.
std::string store_message(const std::string& name);
std::string removal_message(const std::string& name);

}  // namespace tensord::daemon
