#pragma once

#include <functional>
#include <list>
#include <map>
#include <optional>

#include "channel/channel_link.hpp"

namespace tensord::detail {

// What has come of one request.
struct Answer {
  bool wants_parts = false;
  std::optional<std::uint64_t> sequence;  // While the request is open.
  std::uint32_t reached = 0;
  std::uint32_t may_answer = 0;  // The receivers and groups that have it, and have not replied for the last time.

  // The first receiver that replies gives the whole answer.
  std::shared_ptr<ChannelLink> source;  // Null until a part has come.
  std::list<Taken> parts;
  std::uint64_t parts_read = 0;
  bool is_broken_off = false;
  // Its link is null until it has come, and may be gone if it has no loan.
  Taken last;

  [[nodiscard]] bool has_more_to_come() const { return last.link == nullptr && may_answer > 0 && !is_broken_off; }
};

// A sender's requests whose callers still want an answer. It sorts the replies that come in its links to them.
class OpenRequests {
 public:
  [[nodiscard]] bool full(Locked /*lock*/) const { return open_.size() >= shared::kMaxRequests; }
  [[nodiscard]] bool is_open(Locked /*lock*/, std::uint64_t sequence) const { return open_.contains(sequence); }
  void open(Locked lock, std::uint64_t sequence, Answer& answer);
  // Discards what is left of the answer, and tells the receivers that still have the request.
  void close(Locked lock, Answer& answer, const std::vector<std::shared_ptr<ChannelLink>>& links) noexcept;

  // Lends a request in a link that has room for it.
  static void ask(Locked lock, ChannelLink& link, const Lendable& request, bool wants_parts);
  // Takes the link's replies. Returns false if it has found garbage. `retry` is offered each request that was dropped
  // before any part, and returns whether it goes to another receiver.
  [[nodiscard]] bool collect(Locked lock, ChannelLink& link, const std::function<bool(std::uint64_t)>& retry);
  // Whether parts may still come in the link for a request that has been closed.
  [[nodiscard]] bool has_abandoned(Locked lock, ChannelLink& link) const;
  // Gives the next part to the caller, which makes room for another.
  static Taken read_part(Locked lock, Answer& answer);
  // For one that could not be opened yet.
  static void put_part_back(Locked lock, Answer& answer, const Taken& part);

  // The link's receiver will say no more about the request. Returns its answer, if it is open.
  Answer* settle(Locked lock, ChannelLink& link, std::uint64_t sequence);
  void settle_all(Locked lock, ChannelLink& link);
  // The same for a group, while none of its links has the request.
  void give_up(Locked lock, std::uint64_t sequence);

 private:
  [[nodiscard]] Answer* find(std::uint64_t sequence) const;
  void add_part(Locked lock, const Taken& part);
  // Does nothing unless the link's receiver still has the request.
  static void tell(Locked lock, ChannelLink& link, std::uint64_t sequence, std::uint64_t word) noexcept;

  std::map<std::uint64_t, Answer*> open_;
};

}  // namespace tensord::detail
