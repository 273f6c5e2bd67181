#pragma once

#include <map>
#include <vector>

#include "base/mapped_file.hpp"
#include "broker/state/channel_state.hpp"
#include "daemon/common/closer.hpp"
#include "daemon/supervisor/supervisor.hpp"

namespace tensord::daemon {

// The descriptors and memory behind the broker's ends and links. Each is made when a client first asks for it, so that
// a failure to make it is that request's failure.
class LinkStore {
 public:
  explicit LinkStore(Supervisor& supervisor) : supervisor_(supervisor) {}

  // Takes over those that the daemon before had made, and returns the memory of the links.
  std::map<broker::LinkId, std::byte*> recover(const broker::ChannelState& channels);

  // The end's side of the socket on which it hears of news.
  Fd open_end(broker::EndId end);
  // The link's memory, and the end's side of its socket pair.
  std::vector<Fd> open_link(broker::LinkId id, const broker::Link& link, broker::EndId end);
  // The memory in which a member of a group and its senders count its work.
  Fd open_load(broker::EndId member);
  [[nodiscard]] std::byte* memory(broker::LinkId link) const { return links_.at(link).mapping.data(); }

  void wake(broker::EndId end);
  void remove_end(broker::EndId end);
  // One side has left, so nobody is woken through its sockets any more.
  void close_link(broker::LinkId link);
  void remove_link(broker::LinkId link);

 private:
  struct EndEntry {
    Fd own;
    Fd clients;
    std::map<broker::LinkId, shared::WakeWord*> wake_words;  // By link: where the end may sleep.
  };
  struct LinkEntry {
    Fd file;
    MappedFile mapping;
    Fd senders;  // Both are gone once it is closed.
    Fd receivers;
    std::vector<broker::EndId> ends;
  };

  EndEntry& entry_of(broker::EndId end);

  Supervisor& supervisor_;
  Closer closer_;  // For descriptors that clients have left in the sockets.
  std::map<broker::EndId, EndEntry> ends_;
  std::map<broker::LinkId, LinkEntry> links_;
  std::map<broker::EndId, Fd> loads_;
};

}  // namespace tensord::daemon
