#include "channel/end.hpp"

#include <algorithm>

#include "base/interrupt.hpp"
#include "base/text.hpp"
#include "session/client_state.hpp"
#include "wire/limits.hpp"

namespace tensord::detail {
namespace {

// Whether trying again later may work.
bool is_passing(Code code) { return code == Code::unavailable || code == Code::out_of_memory; }

}  // namespace

End::End(ClientState& client, wire::Join join, Seconds spin)
    : client_(client.shared_from_this()),
      session_(client.session().shared_from_this()),
      join_(std::move(join)),
      news_(session_->channel_news()) {
  wire::check_name(join_.channel);
  const Nanos spin_limit = from_seconds(spin.count());
  id_ = session_->ask<wire::Joined>(join_).end;
  AtExit undo([this] { close(); });
  Response response = session_->call(wire::OpenLink{id_});
  response.as<wire::LinkOpened>();
  if (response.descriptors.size() != 1) fail_without_descriptors();
  sleeper_ = std::make_unique<Sleeper>(spin_limit, std::move(response.descriptors.front()));
  enter();
  undo.dismiss();
}

void End::close() noexcept {
  if (left_behind()) return;
  Lock lock(session_->channel_mutex());
  if (closed_.exchange(true)) return;
  for (const Taken& taken : std::exchange(unopened_, {})) taken.link->borrower.discard(taken.envelope);
  for (const auto& link : links_) close_link(*link);
  if (sleeper_) wake_others();
  lock.unlock();
  const bool heard = session_->leave({id_});
  lock.lock();
  while (!links_.empty()) {
    // Otherwise the loans stay on record, and their buffers out of use, until they come back.
    if (heard) links_.back()->lender.forget_all();
    drop(*links_.back());
  }
  session_->sweep_loans();
}

void End::require_open() const {
  if (closed_) fail(Code::closed, "this end of channel ", quote(join_.channel), " is closed");
  if (session_->lost()) require_descriptors();
}

void End::require_descriptors() const {
  if (!sleeper_->was_taken_away()) return;
  fail(Code::closed, "the program has closed the descriptors of this end of channel ", quote(join_.channel),
       "; make a new sender or receiver");
}

void End::refresh(Lock& lock) {
  require_open();
  const std::uint64_t news = news_.load(std::memory_order_acquire);
  // Another call is usually about to finish the job. But it may be waiting for longer than this one may, or be a task
  // whose turn does not come while this one runs.
  if (constexpr Nanos kUsualRefresh = 10 * kMillisecond; refreshing_ > 0 && news != news_seen_)
    follow(lock, monotonic_now() + kUsualRefresh);
  while (news_seen_ == UINT64_MAX || news > news_seen_) {
    if (try_refresh(lock, news)) break;
  }
  require_open();
}

// Returns false if another call's list has come first, in which case nobody knows which is the later.
bool End::try_refresh(Lock& lock, std::uint64_t news) {
  ++refreshing_;
  const AtExit done([this] {
    --refreshing_;
    wake_followers();
  });
  const std::uint64_t done_before = refreshes_done_;
  wire::Links listed;
  std::vector<std::shared_ptr<ChannelLink>> added;
  {
    const std::uint64_t known = last_link_;
    const Unlocked unlocked(lock);
    listed = session_->ask<wire::Links>(wire::ListLinks{id_});
    for (const wire::LinkRecord& record : listed.links) {
      if (record.link <= known) continue;
      if (auto link = open_link(record)) added.push_back(std::move(link));
    }
  }
  require_open();
  if (refreshes_done_ != done_before) return false;

  ++refreshes_done_;
  for (auto& link : added) {
    if (!link->closed()) sleeper_->add(*link);
    last_link_ = link->id();
    session_->add_link(link);
    links_.push_back(std::move(link));
  }
  follow_list(listed.links);
  ever_linked_ = listed.ever_linked;
  news_seen_ = news;
  return true;
}

void End::follow_list(const std::vector<wire::LinkRecord>& records) {
  for (const auto& link : std::vector(links_)) {
    const auto record = std::ranges::lower_bound(records, link->id(), {}, &wire::LinkRecord::link);
    const bool listed = record != records.end() && record->link == link->id();
    if (listed && !record->closed) {
      link->lender.set_rights(*record);
      continue;
    }
    close_link(*link);
    link->lender.forget_all();
    // The daemon lists a `latest` link until it has dropped what was queued there.
    const bool spent = !link->borrower.has_queued() || (!listed && join_.latest);
    if (spent && link->unanswered.empty()) drop(*link);
  }
}

// Null if it has ended meanwhile.
std::shared_ptr<ChannelLink> End::open_link(const wire::LinkRecord& record) {
  Response response = session_->call(wire::OpenLink{id_, record.link});
  if (response.failed_with(Code::not_found)) return nullptr;
  response.as<wire::LinkOpened>();
  if (response.descriptors.size() != 2) fail_without_descriptors();
  MappedFile memory(response.descriptors[0].get(), 0, shared::Link::bytes(ChannelLink::terms_of(record)),
                    MappedFile::Access::write);
  auto link =
      std::make_shared<ChannelLink>(*session_, record, join_.receiver ? shared::Side::receiver : shared::Side::sender,
                                    std::move(memory), std::move(response.descriptors[1]));
  // At once, since there may be more of these than the process has descriptors.
  if (record.closed) link->close();
  return link;
}

void End::close_link(ChannelLink& link) {
  if (link.closed()) return;
  sleeper_->remove(link);
  link.close();
}

void End::drop(ChannelLink& link, bool damaged) {
  close_link(link);
  if (join_.receiver) missed_ += link.borrower.dropped();
  link.detach(damaged);
  session_->departed_links.add(link);
  std::erase_if(links_, [&](const auto& any) { return any.get() == &link; });
}

void End::cut(Lock& lock, ChannelLink& link) {
  ++missed_;
  if (link.detached()) return;
  const auto kept = link.shared_from_this();
  drop(link, true);
  bool heard = false;
  {
    const Unlocked unlocked(lock);
    heard = session_->leave({id_, link.id()});
  }
  if (heard) link.lender.forget_all();
}

bool End::open(Lock& lock, Taken& taken, Message& message) {
  ChannelLink& link = *taken.link;
  const Envelope& envelope = taken.envelope;
  Value& value = ChannelAccess::value_of(message);
  TensorState& tensor = TensorAccess::raw(TensorAccess::tensor_of(value));
  const bool indirect = !envelope.plain() && envelope.has(Envelope::kIndirect);
  std::vector<StorageRef> parts(envelope.plain() ? 0 : envelope.parts());
  const auto give_up = [&] {
    link.borrower.discard(envelope);
    taken.link = nullptr;
  };
  try {
    if (indirect ? !link.borrower.open_indirect(lock, envelope, value)
                 : !link.borrower.open(lock, envelope,
                                       envelope.plain() ? std::span(&tensor.storage, 1) : std::span(parts))) {
      give_up();
      cut(lock, link);
      return false;
    }
  } catch (const Error& error) {
    // A bundle that needs more holds than the limit allows would block the channel for ever.
    const bool refused = indirect && error.code() == Code::out_of_memory;
    // In the child of a fork, where a task goes on too, the message is still the parent's.
    if (left_behind() || (is_passing(error.code()) && !refused && !closed_)) throw;
    give_up();
    ++missed_;
    throw;
  }

  taken.link = nullptr;
  const std::uint64_t link_id = link.id();
  lock.unlock();
  try {
    if (envelope.plain()) {
      envelope.unpack_plain(tensor);
    } else if (!indirect) {
      value = envelope.unpack(parts);
    }
    ChannelAccess::mark_present(message, envelope.sequence());
    return true;
  } catch (const Error& error) {
    if (error.code() != Code::invalid_argument) {
      const std::lock_guard counting(session_->channel_mutex());
      ++missed_;
      throw;
    }
  }
  parts.clear();
  value.close();
  lock.lock();
  // Another thread may have freed the link meanwhile.
  if (const auto found = std::ranges::find(links_, link_id, &ChannelLink::id); found != links_.end()) {
    cut(lock, **found);
  } else {
    ++missed_;
  }
  return false;
}

[[gnu::noinline]] bool End::wait_slowly(Lock& lock, Nanos timeout, std::uint32_t reasons,
                                        const std::function<bool()>& attempt) {
  Nanos deadline = timeout;
  if (timeout != kNever && timeout != 0) {
    // The call may have spent some of its time on the daemon.
    const Nanos now = monotonic_now();
    deadline = std::min(later_by(now, timeout), TimeLimit::begin_wait(now).deadline);
  }
  while (deadline == kNever || (deadline != 0 && monotonic_now() < deadline)) {
    wanted_ = (watching_ != 0 || !followers_.empty() ? wanted_ : 0) | reasons;
    if (watching_ == 0) {
      lead(lock, deadline);
    } else {
      if (watching_ != wanted_) sleeper_->interrupt();
      follow(lock, deadline);
    }
    catch_up(lock);
    if (attempt()) return true;
  }
  if (!sleeper_->has_descriptor()) return false;
  arm_descriptor(reasons);
  if (attempt()) return true;
  require_daemon();
  return false;
}

// Each word is compared with what this end last saw in it, so nothing that came since the attempt is missed.
void End::lead(Lock& lock, Nanos deadline) {
  // A forwarder's sender may be waiting for what has come back to the forwarder.
  if (join_.receiver) session_->sweep_loans();
  sleeper_->begin(wanted_);
  sleeper_->watch(news_, news_seen_);
  bool arrived = closed_;
  for (const auto& link : links_) {
    sleeper_->listen_to(link);
    if ((wanted_ & shared::kForRoom) != 0 && !link->closed()) link->lender.watch_for_room(*sleeper_);
    if ((wanted_ & shared::kForMessage) != 0 && (join_.receiver || !link->unanswered.empty())) {
      const std::uint64_t position = link->borrower.next_word().load();
      arrived = arrived || position >= link->borrower.next_position();
      sleeper_->watch(link->borrower.next_word(), position);
    }
  }
  watching_ = wanted_;
  bool changed = arrived;
  {
    const AtExit hand_over([this] {
      watching_ = 0;
      sleeper_->end();
      wake_followers();
    });
    const Unlocked unlocked(lock);
    changed = changed || sleeper_->wait(deadline);
  }
  if (changed && !arrived) return;
  const Unlocked unlocked(lock);
  check_interrupt();
  if (!changed) require_daemon();
}

void End::follow(Lock& lock, Nanos deadline) {
  // The leader may be a task whose thread is busy.
  constexpr Nanos kLongestFollowing = 250 * kMillisecond;
  {
    const auto own = followers_.emplace(followers_.end());
    const AtExit awake([&] { followers_.erase(own); });
    own->sleep(lock, std::min(deadline, monotonic_now() + kLongestFollowing));
  }
  const Unlocked unlocked(lock);
  check_interrupt();
}

void End::wake_followers() {
  for (Wakeup& follower : followers_) follower.wake();
}

void End::wake_others() {
  if (watching_ != 0) sleeper_->interrupt();
  wake_followers();
  if (sleeper_->has_descriptor()) sleeper_->raise_descriptor();
}

void End::arm_descriptor(std::uint32_t reasons) const {
  for (const auto& link : links_) Sleeper::arm_descriptor(*link, reasons);
}

void End::clear_descriptor() {
  // It may have taken the wake-up of the thread that sleeps.
  if (sleeper_->clear_descriptor() && watching_ != 0) sleeper_->interrupt();
}

void End::require_daemon() const {
  require_descriptors();
  // The daemon also closes the socket of an end that has left.
  if (sleeper_->daemon_is_there() || closed_) return;
  fail(Code::unavailable, "the daemon at ", quote(session_->socket()), " has gone, and channel ", quote(join_.channel),
       " with it; make a new sender or receiver once it is back");
}

void End::fail_left_behind() const {
  fail(Code::closed, "this end of channel ", quote(join_.channel), " stayed with the parent of a fork; make a new one");
}

}  // namespace tensord::detail
