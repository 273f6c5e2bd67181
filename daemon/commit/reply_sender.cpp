#include "daemon/commit/reply_sender.hpp"

#include <algorithm>

#include "base/version.hpp"
#include "daemon/common/log.hpp"
#include "shared/member_load.hpp"
#include "wire/failure.hpp"
#include "wire/limits.hpp"
#include "wire/request_traits.hpp"

namespace tensord::daemon {
namespace {

wire::Failure too_many_unread(broker::Uid uid, std::uint64_t limit) {
  return wire::failure_of(Code::out_of_memory, cat("processes of user ", uid, " have left ", limit,
                                                   " descriptors unread, which is its limit; end them, or raise "
                                                   "limits.unread_descriptors in the daemon's config"));
}

}  // namespace

ReplySender::ReplySender(broker::Broker& broker, const std::vector<Pool>& pools, SegmentStore& segments,
                         LinkStore& links, ConnectionTable& connections, Nanos started)
    : broker_(broker),
      pools_(pools),
      segments_(segments),
      links_(links),
      connections_(connections),
      started_(started) {}

void ReplySender::deliver(broker::Answer&& answer) {
  if (auto* status = std::get_if<wire::Status>(&answer.result)) {
    status->pid = ::getpid();
    status->version = release_version();
    status->uptime = monotonic_now() - started_;
  }
  if (std::holds_alternative<wire::Trimmed>(answer.result)) {
    // It says that the memory is back with the system.
    const Task reply = [this, answer] {
      segments_.after_retirements([this, copy = answer]() mutable { send(std::move(copy)); });
    };
    const auto is_on_device = [this](const broker::Record& record) {
      const auto* retired = std::get_if<broker::SegmentRetired>(&record);
      return retired != nullptr && pools_[retired->pool].config().traits.through_driver;
    };
    std::ranges::any_of(broker_.output().records, is_on_device) ? segments_.after_retirements_on_devices(reply)
                                                                : reply();
  } else if (must_follow_punching(answer)) {
    segments_.after_retirements([this, copy = std::move(answer)]() mutable { send(std::move(copy)); });
  } else {
    send(std::move(answer));
  }
}

// A client that may page-lock a sparse segment whole must not get it while a hole is still being punched there.
bool ReplySender::must_follow_punching(const broker::Answer& answer) const {
  if (!segments_.is_retiring()) return false;
  const auto client = broker_.state().clients.find(answer.client);
  return client != broker_.state().clients.end() && !client->second.knows_sparse &&
         !client->second.locked_segments.empty();
}

void ReplySender::send(broker::Answer&& answer) {
  Connection* const current = connections_.of(answer.client);
  if (current == nullptr) return;
  Connection& connection = *current;
  wire::Reply reply{
      .id = answer.request, .retired = connection.attachments.take_retired(), .result = std::move(answer.result)};
  std::vector<Fd> descriptors;
  const broker::Client& holder = broker_.state().clients.at(answer.client);
  // Other replies just come without their descriptors, and the client then asks with Open.
  if (is_for_descriptors(reply.result) && !connection.within_descriptor_limit()) {
    reply.result =
        too_many_unread(connection.peer.uid, *connections_.account_of(connection.peer).limits.unread_descriptors);
  }
  const auto* opened = std::get_if<wire::Opened>(&reply.result);
  for (const wire::Grant& grant : opened != nullptr ? std::span(&opened->grant, 1) : grants_in(reply.result)) {
    // A reply that is given again may name a hold that has ended since.
    if (holder.find_hold(grant.hold) == nullptr) continue;
    attach(connection, grant, opened != nullptr, reply, descriptors);
  }
  if (const auto* inspected = std::get_if<wire::Inspected>(&reply.result)) {
    attach(connection, inspected->grant, inspected->again, reply, descriptors);
  }
  if (std::holds_alternative<wire::LinkOpened>(reply.result)) attach_link(reply, descriptors);
  connection.send(reply, std::move(descriptors));
}

void ReplySender::attach(Connection& connection, const wire::Grant& grant, bool again, wire::Reply& reply,
                         std::vector<Fd>& descriptors) {
  const auto wanted = [&](Attachments::Key key) {
    return descriptors.size() < wire::kMaxDescriptors &&
           (again || (!connection.attachments.has(key) && connection.takes_descriptors()));
  };
  const auto add = [&](Attachments::Key key, Fd descriptor, wire::Attachment attachment) {
    connection.attachments.add(key);
    descriptors.push_back(std::move(descriptor));
    reply.attachments.push_back(std::move(attachment));
  };

  try {
    if (const auto key = Attachments::segment(grant.segment, grant.writable); wanted(key)) {
      const memory::Segment& segment = segments_.segment(grant.segment);
      const memory::Traits& traits = pools_[grant.pool].config().traits;
      const broker::Segment& known = broker_.state().segments.at(grant.segment);
      add(key, segment.open(grant.writable || !traits.read_only_descriptor),
          {grant.segment, grant.pool, known.size, grant.writable, segment.shm_name(), !traits.discardable,
           known.sparse});
    }
    if (const auto key = Attachments::control_table(grant.pool); wanted(key)) {
      const bool writable = broker_.may_write(connection.client, grant.pool);
      add(key, pools_[grant.pool].open_control_table(writable), {0, grant.pool, shared::kControlTableBytes, writable});
    }
  } catch (const Error& error) {
    // The client finds the attachment missing, asks again, and then reports it.
    log::warning(error.what());
  }
}

void ReplySender::attach_link(wire::Reply& reply, std::vector<Fd>& descriptors) {
  const auto [end, id] = std::get<wire::LinkOpened>(reply.result);
  const broker::ChannelState& channels = broker_.state().channels;
  const auto attach_load_of = [&](broker::EndId receiver) {
    if (channels.ends.at(receiver).group.empty()) return;
    descriptors.push_back(links_.open_load(receiver));
    reply.attachments.push_back({.size = sizeof(shared::MemberLoad)});
  };
  try {
    if (id == 0) {
      descriptors.push_back(links_.open_end(end));
      reply.attachments = {{}};
      return attach_load_of(end);
    }
    const broker::Link& link = channels.links.at(id);
    descriptors = links_.open_link(id, link, end);
    broker_.attach_link(id, links_.memory(id));
    reply.attachments = {{.size = shared::Link::bytes(link.terms)}, {}};
    if (end == link.sender.end && link.terms.streams && !link.closed()) attach_load_of(link.receiver.end);
  } catch (const Error& error) {
    descriptors.clear();
    reply.attachments.clear();
    reply.result = wire::failure_of(error);
  }
}

}  // namespace tensord::daemon
