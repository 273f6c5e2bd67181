#include "daemon/memory/link_store.hpp"

#include <fcntl.h>

#include "base/at_exit.hpp"
#include "base/fail.hpp"
#include "shared/futex.hpp"
#include "shared/member_load.hpp"
#include "wire/socket.hpp"

namespace tensord::daemon {
namespace {

Fd duplicate(const Fd& socket) {
  Fd copy(::fcntl(socket.get(), F_DUPFD_CLOEXEC, 0));
  if (!copy) fail_errno("cannot copy a link's descriptor");
  return copy;
}

constexpr std::array kOfEnd{Kept::news_out, Kept::news_in};
constexpr std::array kOfLink{Kept::link, Kept::link_sender, Kept::link_receiver};
constexpr std::span kOfClosedLink = std::span(kOfLink).first<1>();
constexpr std::span kSocketsOfLink = std::span(kOfLink).subspan<1>();

void forget(const Supervisor& supervisor, std::span<const Kept> kinds, std::uint64_t id) {
  for (const Kept kind : kinds) supervisor.forget(kind, id);
}

// All or none.
void keep(const Supervisor& supervisor, std::span<const Kept> kinds, std::uint64_t id, std::vector<int> descriptors) {
  AtExit undo([&] { forget(supervisor, kinds, id); });
  for (std::size_t index = 0; index < kinds.size(); ++index) supervisor.keep(kinds[index], id, descriptors[index]);
  undo.dismiss();
}

// All or none. If a daemon was killed while it stored them, it had given none to a client.
std::vector<Fd> take(Supervisor& supervisor, std::span<const Kept> kinds, std::uint64_t id) {
  std::vector<Fd> descriptors;
  for (const Kept kind : kinds) {
    if (Fd descriptor = supervisor.take(kind, id)) descriptors.push_back(std::move(descriptor));
  }
  if (descriptors.empty() || descriptors.size() == kinds.size()) return descriptors;
  forget(supervisor, kinds, id);
  return {};
}

}  // namespace

std::map<broker::LinkId, std::byte*> LinkStore::recover(const broker::ChannelState& channels) {
  for (const auto& [id, end] : channels.ends) {
    std::vector<Fd> sockets = take(supervisor_, kOfEnd, id);
    if (!sockets.empty()) ends_[id] = {std::move(sockets[0]), std::move(sockets[1])};
    if (Fd load = supervisor_.take(Kept::member_load, id)) loads_[id] = std::move(load);
  }
  std::map<broker::LinkId, std::byte*> memory;
  for (const auto& [id, link] : channels.links) {
    std::vector<Fd> kept = link.closed() ? take(supervisor_, kOfClosedLink, id) : take(supervisor_, kOfLink, id);
    if (kept.empty()) continue;
    kept.resize(kOfLink.size());
    MappedFile mapping(kept[0].get(), 0, shared::Link::bytes(link.terms), MappedFile::Access::write);
    memory[id] = mapping.data();
    for (const shared::Side side : {shared::Side::sender, shared::Side::receiver}) {
      const auto end = ends_.find(link.party(side).end);
      if (end != ends_.end()) end->second.wake_words[id] = &shared::Link(mapping.data(), link.terms).wake_word(side);
    }
    links_[id] = {std::move(kept[0]),
                  std::move(mapping),
                  std::move(kept[1]),
                  std::move(kept[2]),
                  {link.sender.end, link.receiver.end}};
  }
  return memory;
}

LinkStore::EndEntry& LinkStore::entry_of(broker::EndId end) {
  if (const auto found = ends_.find(end); found != ends_.end()) return found->second;
  auto [own, clients] = wire::socket_pair();
  keep(supervisor_, kOfEnd, end, {own.get(), clients.get()});
  return ends_[end] = {std::move(own), std::move(clients)};
}

Fd LinkStore::open_end(broker::EndId end) { return duplicate(entry_of(end).clients); }

std::vector<Fd> LinkStore::open_link(broker::LinkId id, const broker::Link& link, broker::EndId end) {
  if (!links_.contains(id)) {
    const std::uint64_t size = shared::Link::bytes(link.terms);
    LinkEntry made{.file = sealed_memfd("tensord-link", size), .ends = {link.sender.end, link.receiver.end}};
    made.mapping = MappedFile(made.file.get(), 0, size, MappedFile::Access::write);
    std::tie(made.senders, made.receivers) = wire::socket_pair();
    keep(supervisor_, kOfLink, id, {made.file.get(), made.senders.get(), made.receivers.get()});
    links_[id] = std::move(made);
  }
  const LinkEntry& entry = links_.at(id);
  const shared::Side side = link.side_of(end);
  entry_of(end).wake_words[id] = &shared::Link(entry.mapping.data(), link.terms).wake_word(side);
  std::vector<Fd> descriptors;
  descriptors.push_back(duplicate(entry.file));
  // The protocol has a socket for a closed link too.
  descriptors.push_back(link.closed() ? wire::socket_pair().first
                                      : duplicate(side == shared::Side::sender ? entry.senders : entry.receivers));
  if (side == shared::Side::receiver) shared::Link(entry.mapping.data(), link.terms).receiver_has_it() = 1;
  return descriptors;
}

Fd LinkStore::open_load(broker::EndId member) {
  if (!loads_.contains(member)) {
    Fd load = sealed_memfd("tensord-load", sizeof(shared::MemberLoad));
    supervisor_.keep(Kept::member_load, member, load.get());
    loads_[member] = std::move(load);
  }
  return duplicate(loads_.at(member));
}

void LinkStore::wake(broker::EndId end) {
  const auto found = ends_.find(end);
  if (found == ends_.end()) return;
  // If the socket is full, the end has news to read already.
  wire::send_some(found->second.own.get(), "!", {}, false);
  for (const auto& [link, wake_word] : found->second.wake_words) {
    if ((shared::mark_woken(*wake_word, shared::kByFutex) & shared::kByFutex) != 0)
      shared::futex_wake_all(wake_word->word);
  }
}

void LinkStore::remove_end(broker::EndId end) {
  if (loads_.erase(end) != 0) supervisor_.forget(Kept::member_load, end);
  const auto node = ends_.extract(end);
  if (node.empty()) return;
  closer_.discard_input(node.mapped().own);
  forget(supervisor_, kOfEnd, end);
}

void LinkStore::close_link(broker::LinkId link) {
  const auto found = links_.find(link);
  if (found == links_.end() || !found->second.senders) return;
  closer_.discard_input(std::exchange(found->second.senders, {}));
  closer_.discard_input(std::exchange(found->second.receivers, {}));
  forget(supervisor_, kSocketsOfLink, link);
}

void LinkStore::remove_link(broker::LinkId link) {
  const auto node = links_.extract(link);
  if (node.empty()) return;
  forget(supervisor_, kOfClosedLink, link);
  for (const broker::EndId end : node.mapped().ends) {
    if (const auto found = ends_.find(end); found != ends_.end()) found->second.wake_words.erase(link);
  }
}

}  // namespace tensord::daemon
