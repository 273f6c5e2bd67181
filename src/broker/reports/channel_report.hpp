#pragma once

#include "broker/links/message_counts.hpp"
#include "broker/policy/access.hpp"

namespace tensord::broker {

// What each end of a channel has sent, received and missed. An asker sees its own user's ends and those that it could
// be linked to, but not which process has another user's. It changes nothing.
class ChannelReport {
 public:
  ChannelReport(const Context& context, const Access& access, const LinkMemory& memory, const MessageCounts& counts)
      : context_(context), access_(access), memory_(memory), counts_(counts) {}

  [[nodiscard]] Outcome serve(Call& call, const wire::ListChannels& /*list*/) const {
    return seen_by(context_.peer_of(call.client));
  }

  [[nodiscard]] wire::Channels seen_by(const Peer& asker) const;

 private:
  [[nodiscard]] bool could_link(const Peer& asker, const End& end) const;
  void count_loans_to(EndId receiver, wire::EndRecord& record) const;

  const Context& context_;
  const Access& access_;
  const LinkMemory& memory_;
  const MessageCounts& counts_;
};

}  // namespace tensord::broker
