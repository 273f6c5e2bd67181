#pragma once

#include "broker/channels/allowances.hpp"
#include "broker/channels/leftovers.hpp"
#include "broker/channels/partners.hpp"
#include "broker/objects/limit_evictor.hpp"
#include "broker/policy/limits.hpp"
#include "broker/reclaim/descriptor_room.hpp"

namespace tensord::broker {

// The ends of channels, and the links between them. Each sender is linked to its partners, and the
// daemon is then not on the path of any message. When an end leaves a link, no message that may still be read loses its
// buffers.
class Channels {
 public:
  Channels(Context& context, const Access& access, const Limits& limits, LinkMemory& memory, MessageCounts& counts,
           Loans& loans, Leftovers& leftovers, Allowances& allowances, LimitEvictor& limit_evictor,
           DescriptorRoom& descriptor_room)
      : context_(context),
        access_(access),
        limits_(limits),
        memory_(memory),
        counts_(counts),
        loans_(loans),
        leftovers_(leftovers),
        allowances_(allowances),
        limit_evictor_(limit_evictor),
        descriptor_room_(descriptor_room),
        partners_(context, access) {}

  Outcome serve(Call& call, const wire::Join& join);
  Outcome serve(Call& call, const wire::Leave& leave);
  Outcome serve(Call& call, const wire::ListLinks& list);
  [[nodiscard]] Outcome serve(Call& call, const wire::OpenLink& open) const;

  // The memory must stay mapped until the link is removed.
  void attach_link(LinkId link, std::byte* memory);
  // Has every end ask for its links again.
  void tell_all_ends();
  // Does nothing unless the client has this end.
  void remove_end(ClientId client, EndId end);
  // It comes before the client's holds end, because its loans are traced back to those.
  void remove_client(ClientId client);

 private:
  void link(EndId from, EndId to);
  void require_descriptors(const Call& call, const End& end, const std::vector<EndId>& partners);
  [[nodiscard]] const End* find_end(ClientId client, EndId end) const;
  const End& end_of(const Call& call, EndId end) const;
  void leave_link(LinkId id, Side side);
  void remove_member(EndId id);
  void leave_channel(EndId id);

  Context& context_;
  const Access& access_;
  const Limits& limits_;
  LinkMemory& memory_;
  MessageCounts& counts_;
  Loans& loans_;
  Leftovers& leftovers_;
  Allowances& allowances_;
  LimitEvictor& limit_evictor_;
  DescriptorRoom& descriptor_room_;
  const Partners partners_;
};

}  // namespace tensord::broker
