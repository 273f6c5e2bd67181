// From the broker's answers to frames with descriptors.

#include "base/version.hpp"
#include "daemon/common/log.hpp"
#include "daemon/server.hpp"
#include "wire/failure.hpp"
#include "wire/limits.hpp"
#include "wire/request_traits.hpp"

namespace tensord::daemon {
namespace {

// Keys of Connection::attached.
std::uint64_t segment_key(broker::SegmentId segment, bool writable) { return segment << 2 | (writable ? 1 : 0); }
std::uint64_t control_key(broker::PoolId pool) { return std::uint64_t{pool} << 2 | 2; }
// It may have the segment mapped from an earlier connection, or from its parent.
std::uint64_t mapped_key(broker::SegmentId segment) { return segment << 2 | 3; }

wire::Failure too_many_unread(broker::Uid uid, std::uint64_t limit) {
  return wire::failure_of(Code::out_of_memory, cat("processes of user ", uid, " have left ", limit,
                                                   " descriptors unread, which is its limit; end them, or raise "
                                                   "limits.unread_descriptors in the daemon's config"));
}

}  // namespace

void Server::deliver(broker::Answer answer) {
  if (auto* status = std::get_if<wire::Status>(&answer.result)) {
    status->pid = ::getpid();
    status->version = release_version();
    status->uptime = monotonic_now() - started_;
  }
  const auto send = [this](broker::Answer ready) {
    const auto client = clients_.find(ready.client);
    if (client == clients_.end() || client->second.connection == nullptr) return;
    Connection& connection = *client->second.connection;
    wire::Reply reply{
        .id = ready.request, .retired = std::exchange(connection.retired, {}), .result = std::move(ready.result)};
    std::vector<Fd> descriptors;
    const broker::Client& holder = broker_.state().clients.at(ready.client);
    // Other replies just come without their descriptors, and the client then asks with Open.
    if (is_for_descriptors(reply.result) && !connection.within_descriptor_limit()) {
      reply.result = too_many_unread(connection.peer.uid, *account_of(connection.peer).limits.unread_descriptors);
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
  };

  if (std::holds_alternative<wire::Trimmed>(answer.result)) {
    segments_.after_retirements([send, answer] { send(answer); });
  } else {
    send(std::move(answer));
  }
}

void Server::attach(Connection& connection, const wire::Grant& grant, bool again, wire::Reply& reply,
                    std::vector<Fd>& descriptors) {
  const auto wanted = [&](std::uint64_t key) {
    return descriptors.size() < wire::kMaxDescriptors &&
           (again || (!connection.attached.contains(key) && connection.takes_descriptors()));
  };
  const auto add = [&](std::uint64_t key, Fd descriptor, wire::Attachment attachment) {
    connection.attached.insert(key);
    descriptors.push_back(std::move(descriptor));
    reply.attachments.push_back(std::move(attachment));
  };

  try {
    if (const std::uint64_t key = segment_key(grant.segment, grant.writable); wanted(key)) {
      const memory::Segment& segment = segments_.segment(grant.segment);
      const bool write_descriptor = grant.writable || !pools_[grant.pool].config().traits.read_only_descriptor;
      add(key, segment.open(write_descriptor),
          {grant.segment, grant.pool, broker_.state().segments.at(grant.segment).size, grant.writable,
           segment.shm_name()});
    }
    if (const std::uint64_t key = control_key(grant.pool); wanted(key)) {
      const bool writable = broker_.may_write(connection.client, grant.pool);
      add(key, pools_[grant.pool].open_control_table(writable), {0, grant.pool, shared::kControlTableBytes, writable});
    }
  } catch (const Error& error) {
    // The client finds the attachment missing, asks again, and then reports it.
    log::warning(error.what());
  }
}

void Server::assume_mapped(Connection& connection) {
  const broker::State& state = broker_.state();
  for (const broker::Hold& hold : state.clients.at(connection.client).holds) {
    if (hold.live()) connection.attached.insert(mapped_key(state.buffers.at(hold.part.buffer).place.segment));
  }
}

void Server::attach_link(wire::Reply& reply, std::vector<Fd>& descriptors) {
  const auto [end, id] = std::get<wire::LinkOpened>(reply.result);
  try {
    if (id == 0) {
      descriptors.push_back(links_.open_end(end));
      reply.attachments = {{}};
      return;
    }
    const broker::Link& link = broker_.state().channels.links.at(id);
    descriptors = links_.open_link(id, link, end);
    broker_.attach_link(id, links_.memory(id));
    reply.attachments = {{.size = shared::Link::bytes(link.terms)}, {}};
  } catch (const Error& error) {
    reply.result = wire::failure_of(error);
  }
}

void Server::announce_retirement(broker::SegmentId segment) {
  for (const auto& [key, connection] : connections_) {
    if (connection->attached.erase(mapped_key(segment)) + connection->attached.erase(segment_key(segment, false)) +
            connection->attached.erase(segment_key(segment, true)) !=
        0) {
      connection->retired.push_back(segment);
    }
  }
}

}  // namespace tensord::daemon
