#include "channel/end_links.hpp"

#include <algorithm>

#include "session/session.hpp"

namespace tensord::detail {

EndLinks::EndLinks(Session& session, const wire::Join& join)
    : session_(session),
      receiver_(join.receiver),
      latest_(join.latest),
      news_(session.holds().ledger().header().channel_news) {}

EndLinks::Listing EndLinks::fetch(Lock& lock, std::uint64_t end, std::uint64_t news) {
  Listing listing{news, listings_};
  const std::uint64_t known = last_link_;
  const Unlocked unlocked(lock);
  listing.listed = session_.ask<wire::Links>(wire::ListLinks{end});
  for (const wire::LinkRecord& record : listing.listed.links) {
    if (record.link <= known) continue;
    if (auto link = open(end, record)) listing.added.push_back(std::move(link));
  }
  return listing;
}

// Null if it has ended meanwhile.
std::shared_ptr<ChannelLink> EndLinks::open(std::uint64_t end, const wire::LinkRecord& record) const {
  Response response = session_.call(wire::OpenLink{end, record.link});
  if (response.failed_with(Code::not_found)) return nullptr;
  response.as<wire::LinkOpened>();
  const std::size_t count = response.descriptors.size();
  if (count < 2 || count != response.reply.attachments.size()) fail_without_descriptors();
  // A member that has no load any more has left, and must not be taken for a receiver outside its group.
  if (!record.group.empty() && count == 2) return nullptr;
  MappedFile memory(response.descriptors[0].get(), 0, shared::Link::bytes(ChannelLink::terms_of(record)),
                    MappedFile::Access::write);
  return std::make_shared<ChannelLink>(session_, record, receiver_ ? shared::Side::receiver : shared::Side::sender,
                                       std::move(memory), std::move(response.descriptors[1]),
                                       count > 2 ? map_load(response.descriptors[2]) : MappedFile());
}

bool EndLinks::apply(Locked lock, Sleeper& sleeper, Listing listing) {
  if (listings_ != listing.listings_before) return false;
  ++listings_;
  for (auto& link : listing.added) {
    if (!link->closed(lock)) sleeper.add(lock, *link);
    last_link_ = link->id();
    session_.channels().add_link(lock, link);
    links_.push_back(std::move(link));
  }
  const std::vector<wire::LinkRecord>& records = listing.listed.links;
  for (const auto& link : std::vector(links_)) {
    const auto record = std::ranges::lower_bound(records, link->id(), {}, &wire::LinkRecord::link);
    const bool listed = record != records.end() && record->link == link->id();
    if (listed && !record->closed) {
      link->lender.set_rights(lock, *record);
      continue;
    }
    close(lock, sleeper, *link);
    link->lender.forget_all(lock);
    // The daemon lists a `latest` link until it has dropped what was queued there.
    const bool spent = !link->borrower.has_queued(lock) || (!listed && latest_);
    if (spent && link->unanswered(lock).empty()) drop(lock, sleeper, *link, false);
  }
  // A new daemon counts from 0 again.
  missed_ += listing.listed.lost - (listing.listed.lost >= lost_ ? lost_ : 0);
  lost_ = listing.listed.lost;
  ever_linked_ = listing.listed.ever_linked;
  news_seen_ = listing.news;
  return true;
}

void EndLinks::close(Locked lock, Sleeper& sleeper, ChannelLink& link) const {
  if (link.closed(lock)) return;
  sleeper.remove(lock, link);
  link.close(lock);
}

void EndLinks::drop(Locked lock, Sleeper& sleeper, ChannelLink& link, bool damaged) {
  close(lock, sleeper, link);
  if (receiver_) missed_ += link.borrower.dropped();
  sleeper.forget_links(lock);
  link.detach(lock, damaged);
  session_.channels().note_departed(lock, link);
  std::erase_if(links_, [&](const auto& any) { return any.get() == &link; });
}

// Each word is compared with what this end last saw in it, so nothing that came since its last attempt is missed.
bool EndLinks::watch(Locked lock, Sleeper& sleeper, std::uint32_t reasons) const {
  sleeper.begin(lock, reasons, links_);
  sleeper.watch(lock, news_, news_seen_);
  bool arrived = false;
  for (const auto& link : links_) {
    if ((reasons & shared::kForRoom) != 0 && !link->closed(lock)) link->lender.watch_for_room(lock, sleeper);
    if ((reasons & shared::kForMessage) != 0 && (receiver_ || !link->unanswered(lock).empty())) {
      const shared::Entry& entry = link->borrower.next_entry(lock);
      const std::uint64_t position = entry.position.load();
      arrived = arrived || position >= link->borrower.next_position(lock);
      sleeper.watch_for_message(lock, link->borrower, entry, position);
    }
  }
  return arrived;
}

void EndLinks::arm_descriptor(Locked /*lock*/, std::uint32_t reasons) const {
  for (const auto& link : links_) Sleeper::arm_descriptor(*link, reasons);
}

std::uint64_t EndLinks::missed(Locked /*lock*/) const {
  std::uint64_t missed = missed_;
  for (const auto& link : links_) missed += link->borrower.dropped();
  return missed;
}

}  // namespace tensord::detail
