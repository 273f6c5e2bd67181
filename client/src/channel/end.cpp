#include "channel/end.hpp"

#include <algorithm>

#include "base/interrupt.hpp"
#include "base/text.hpp"
#include "channel/indirect_bundle.hpp"
#include "session/client_state.hpp"
#include "wire/limits.hpp"

namespace tensord::detail {
namespace {

// Whether trying again later may work.
bool is_passing(Code code) { return code == Code::unavailable || code == Code::out_of_memory; }

wire::Join with_features(const Session& session, wire::Join join) {
  join.streams = session.has_feature(wire::kGroups);
  if (!join.streams && !join.group.empty())
    fail(Code::unsupported, "the daemon at ", quote(session.socket()), " is too old to have groups; upgrade it");
  return join;
}

}  // namespace

End::End(ClientState& client, wire::Join join, Seconds spin)
    : client_(client.shared_from_this()),
      session_(client.session().shared_from_this()),
      join_(with_features(*session_, std::move(join))),
      links_(*session_, join_) {
  wire::check_name(join_.channel);
  if (!join_.group.empty()) wire::check_name(join_.group);
  const Nanos spin_limit = from_seconds(spin.count());
  id_ = session_->ask<wire::Joined>(join_).end;
  AtExit undo([this] { close(); });
  Response response = session_->call(wire::OpenLink{id_});
  response.as<wire::LinkOpened>();
  if (response.descriptors.size() != (join_.group.empty() ? 1U : 2U)) fail_without_descriptors();
  if (!join_.group.empty()) load_memory_ = map_load(response.descriptors.back());
  waiters_ = std::make_unique<Waiters>(spin_limit, std::move(response.descriptors.front()));
  enter();
  undo.dismiss();
}

void End::close() noexcept {
  if (left_behind()) return;
  Lock lock = session_->lock();
  if (!closed_) before_closing(lock);
  if (closed_.exchange(true)) return;
  for (const Taken& taken : std::exchange(unopened_(lock), {})) taken.link->borrower.discard(lock, taken.envelope);
  for (const auto& link : links_(lock)) links_.close(lock, sleeper(), *link);
  if (waiters_) waiters_->wake_all(lock);
  const bool heard = leave(lock, {id_});
  while (!links_(lock).empty()) {
    ChannelLink& link = *links_(lock).back();
    // Otherwise the loans stay on record, and their buffers out of use, until they come back.
    if (heard) link.lender.forget_all(lock);
    drop(lock, link);
  }
  after_closing(lock);
  session_->channels().sweep(lock);
}

// Returns whether the daemon has heard. If not, the lifeline takes the request to whichever daemon reads next.
bool End::leave(Lock& lock, const wire::Leave& request) noexcept {
  const Unlocked unlocked(lock);
  try {
    const Uninterrupted whole;
    const TimeLimit briefly(0, kWaitToLeave);
    if (!session_->lost() && !session_->connection().is_silent_for(kWaitToLeave / 2)) {
      session_->ask<wire::Done>(request);
      return true;
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
  session_->connection().notify(request);
  return false;
}

void End::require_open() const {
  if (closed_) fail(Code::closed, "this end of channel ", quote(join_.channel), " is closed");
  if (session_->lost()) require_descriptors();
}

void End::require_descriptors() const {
  if (!sleeper().was_taken_away()) return;
  fail(Code::closed, "the program has closed the descriptors of this end of channel ", quote(join_.channel),
       "; make a new sender or receiver");
}

void End::refresh(Lock& lock) {
  require_open();
  const std::uint64_t news = links_.news();
  // Another call is usually about to finish the job. But it may be waiting for longer than this one may, or be a task
  // whose turn does not come while this one runs.
  if (constexpr Nanos kUsualRefresh = 10 * kMillisecond; refreshing_(lock) > 0 && !links_.has_seen(lock, news))
    waiters_->follow(lock, monotonic_now() + kUsualRefresh);
  while (links_.is_behind(lock, news)) {
    ++refreshing_(lock);
    const AtExit done([&] {
      --refreshing_(lock);
      waiters_->wake_followers(lock);
    });
    EndLinks::Listing listing = links_.fetch(lock, id_, news);
    require_open();
    if (links_.apply(lock, sleeper(), std::move(listing))) break;
  }
  require_open();
}

void End::cut(Lock& lock, ChannelLink& link) {
  links_.count_missed(lock);
  if (link.detached(lock)) return;
  const auto kept = link.shared_from_this();
  links_.drop(lock, sleeper(), link, true);
  if (leave(lock, {id_, link.id()})) link.lender.forget_all(lock);
}

bool End::open(Lock& lock, Taken& taken, Message& message) {
  ChannelLink& link = *taken.link;
  const Envelope& envelope = taken.envelope;
  Value& value = ChannelAccess::value_of(message);
  TensorState& tensor = TensorAccess::raw(TensorAccess::tensor_of(value));
  const bool indirect = IndirectBundle::is_in(envelope);
  std::vector<StorageRef> parts(envelope.plain() ? 0 : envelope.parts());
  const auto give_up = [&] {
    link.borrower.discard(lock, envelope);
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
    links_.count_missed(lock);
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
      links_.count_missed(session_->lock());
      throw;
    }
  }
  parts.clear();
  value.close();
  lock.lock();
  // Another thread may have freed the link meanwhile.
  if (const auto found = std::ranges::find(links_(lock), link_id, &ChannelLink::id); found != links_(lock).end()) {
    cut(lock, **found);
  } else {
    links_.count_missed(lock);
  }
  return false;
}

Nanos End::deadline_of(Nanos timeout) {
  if (timeout == kNever || timeout == 0) return timeout;
  // The call may have spent some of its time on the daemon.
  const Nanos now = monotonic_now();
  return std::min(later_by(now, timeout), TimeLimit::begin_wait(now).deadline);
}

bool End::await_change(Lock& lock, Nanos deadline, std::uint32_t reasons) {
  if (deadline != kNever && (deadline == 0 || monotonic_now() >= deadline)) return false;
  if (const std::uint32_t of_all = waiters_->join(lock, reasons); of_all != 0) {
    lead(lock, deadline, of_all);
  } else {
    waiters_->follow(lock, deadline);
  }
  catch_up(lock);
  return true;
}

// An event loop must hear of whatever comes after this attempt.
bool End::try_last(Lock& lock, std::uint32_t reasons, const std::function<bool()>& attempt) {
  if (!sleeper().has_descriptor(lock)) return false;
  links_.arm_descriptor(lock, reasons);
  if (attempt()) return true;
  require_daemon();
  return false;
}

void End::lead(Lock& lock, Nanos deadline, std::uint32_t reasons) {
  // A forwarder's sender may be waiting for what has come back to the forwarder.
  if (join_.receiver) session_->channels().sweep_for_relays(lock);
  // A receiver must not keep the buffers of its last answers mapped, whether it is busy or idle.
  constexpr unsigned kWaitsBetweenSweeps = 64;
  if (join_.receiver && ++waits_(lock) % kWaitsBetweenSweeps == 0) session_->channels().sweep(lock);
  const bool arrived = links_.watch(lock, sleeper(), reasons) || closed_;
  const bool changed = waiters_->lead(lock, deadline, arrived);
  if (changed && !arrived) return;
  if (!changed && join_.receiver) session_->channels().sweep(lock);
  const Unlocked unlocked(lock);
  check_interrupt();
  if (!changed) require_daemon();
}

void End::require_daemon() const {
  require_descriptors();
  // The daemon also closes the socket of an end that has left.
  if (sleeper().daemon_is_there() || closed_) return;
  fail(Code::unavailable, "the daemon at ", quote(session_->socket()), " has gone, and channel ", quote(join_.channel),
       " with it; make a new sender or receiver once it is back");
}

void End::fail_left_behind() const {
  fail(Code::closed, "this end of channel ", quote(join_.channel), " stayed with the parent of a fork; make a new one");
}

}  // namespace tensord::detail
