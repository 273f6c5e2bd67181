#include "channel/borrower.hpp"

#include <algorithm>
#include <map>

#include "channel/channel_link.hpp"
#include "channel/dense_message.hpp"
#include "channel/indirect_bundle.hpp"
#include "session/session.hpp"
#include "wire/limits.hpp"

namespace tensord::detail {
namespace {

constexpr std::size_t kMostKnown = 8192;
// Nothing says when the buffer in a window has gone, and such a process is short of addresses.
constexpr std::size_t kMostKnownInWindows = 2 * shared::kMaxLoanParts;

// Returns whether the loan was out.
bool return_whatever(shared::Loan& loan) {
  const shared::LoanWord word = loan.word();
  return word.state() != shared::LoanState::returned && loan.give_back(word.position()).bits != 0;
}

}  // namespace

Borrower::Borrower(ChannelLink& link, shared::Lane lane, shared::LaneId id) : link_(link), lane_(lane), id_(id) {}

Borrower::~Borrower() = default;

PoolStorage* Borrower::Known::take_spare() {
  PoolStorage* storage = spare.back().release();
  spare.pop_back();
  return storage;
}

bool Borrower::take_known(Locked lock, TensorState& tensor, std::uint64_t& sequence) {
  const shared::Entry& entry = lane_.entry(next_);
  if (entry.position.load(std::memory_order_acquire) != next_) return false;
  const std::uint64_t facts = DenseMessage::facts_in(entry);
  const std::uint32_t loan = DenseMessage::loan_in(facts);
  if (loan >= loans_.size() || loans_[loan].position != 0) return false;
  prefetch_loans(loan);
  const auto [buffer, length] = DenseMessage::part_in(entry);
  if (!DenseMessage::describe(tensor, entry, facts) || tensor.layout.nbytes() > length) return false;
  Known* known = find_known(buffer);
  if (known == nullptr || known->spare.empty() || length > known->grant.size || kept_ >= lane_.most_kept ||
      link_.session().buffers().has_ended(lock)) {
    return false;
  }
  sequence = DenseMessage::sequence_in(entry);
  // If the entry was overwritten while it was read, its loan had been dropped before.
  if (lane_.latest && !lane_.loans[loan].take(next_)) return false;
  PoolStorage* storage = known->take_spare();
  keep(loan);
  borrow(lock, *storage, loan, length);
  tensor.storage.adopt_into_empty(storage);
  pass(lock);
  return true;
}

Borrower::Arrival Borrower::take(Locked lock, Envelope& envelope) {
  // Each turn but the last means that the lender has dropped a message, which a hostile one could do without end.
  for (std::size_t turn = 0; turn <= 2 * lane_.ring.size(); ++turn) {
    const shared::Entry& entry = lane_.entry(next_);
    const std::uint64_t position = entry.position.load(std::memory_order_acquire);
    if (position < next_) return Arrival::nothing;
    if (position > next_) {
      if (!lane_.latest || position > shared::kMaxPosition) return Arrival::garbage;
      next_ = std::max(next_ + 1, position - std::min<std::uint64_t>(position, lane_.ring.size() - 1));
      continue;
    }
    envelope.read_from(entry);
    const bool has_loan = envelope.loan() < lane_.loans.size();
    // If the entry was overwritten while it was read, its loan had been dropped before.
    if (!lane_.latest || (has_loan && lane_.loans[envelope.loan()].take(position))) {
      return has_loan && envelope.well_formed() ? accept(lock, envelope) : Arrival::garbage;
    }
    ++next_;
  }
  return Arrival::nothing;
}

Borrower::Arrival Borrower::accept(Locked lock, const Envelope& envelope) {
  if (envelope.has_loan()) {
    const std::uint32_t loan = envelope.loan();
    prefetch_loans(loan);
    if (loans_.size() <= loan) loans_.resize(loan + 1);
    // The daemon has ended the relay, and the lender has used the loan again.
    if (loans_[loan].relayed) give_back(lock, loan);
    if (loans_[loan].position != 0) return Arrival::garbage;
    keep(loan);
  }
  pass(lock);
  return Arrival::message;
}

void Borrower::prefetch_loans(std::uint32_t loan) const {
  prefetch_for_writing(&lane_.loans[loan]);
  link_.session().channels().hints().after_arrival();
}

void Borrower::prefetch_loans_of(const shared::Entry& entry) const {
  const std::uint32_t loan = DenseMessage::loan_in(DenseMessage::facts_in(entry));
  if (loan < lane_.loans.size()) prefetch_loans(loan);
}

void Borrower::keep(std::uint32_t loan) {
  loans_[loan].position = next_;
  ++kept_;
}

void Borrower::pass(Locked lock) {
  shared::LaneHeader& header = *lane_.header;
  header.received.store(++received_, std::memory_order_relaxed);
  header.passed.store(next_++);
  if (!lane_.latest) link_.ring(lock, shared::kForRoom);
}

void Borrower::borrow(Locked lock, PoolStorage& storage, std::uint32_t loan, std::uint64_t length) {
  link_.session().buffers().begin_borrowing(lock, storage, {this, loan}, length);
  loans_[loan].parts.push_back(&storage);
}

bool Borrower::open(Lock& lock, const Envelope& envelope, std::span<StorageRef> parts) {
  // Keeping messages must not fill the table of loans.
  if (kept_ >= lane_.most_kept + unread_parts_) trade_loans_for_holds(lock);
  std::array<Known*, shared::kMaxLoanParts> known;
  for (std::size_t index = 0; index < parts.size();) {
    const auto [buffer, length] = envelope.part(index);
    if (Known* found = find_known(buffer); found == nullptr) {
      if (!inspect(lock, buffer)) return false;
      index = 0;
    } else if (length > found->grant.size) {
      return false;
    } else {
      known[index++] = found;
    }
  }

  Session& session = link_.session();
  // The daemon has then taken back all that it had borrowed.
  session.buffers().require_not_ended(lock);
  for (std::size_t index = 0; index < parts.size(); ++index) {
    Known& buffer = *known[index];
    PoolStorage* storage = buffer.spare.empty()
                               ? new PoolStorage(session.shared_from_this(), buffer.grant, buffer.segment)
                               : buffer.take_spare();
    borrow(lock, *storage, envelope.loan(), envelope.part(index).length);
    parts[index] = StorageRef::adopt(storage);
  }
  if (link_.detached(lock)) session.channels().note_departed(lock, link_);
  return true;
}

// The loan is not touched before the last request is answered, so that a call which gives up keeps the message.
bool Borrower::open_indirect(Lock& lock, const Envelope& envelope, Value& value) {
  {
    const Unlocked unlocked(lock);
    if (!IndirectBundle::fetch(link_.session(), id_, envelope, value)) return false;
  }
  give_back(lock, envelope.loan());
  return true;
}

// The table's own look-up divides, which is a twentieth of a message's time.
Borrower::Known* Borrower::find_known(std::uint64_t buffer) {
  Known* recent = recent_[buffer % recent_.size()];
  return recent != nullptr && recent->grant.buffer == buffer ? recent : look_up(buffer);
}

Borrower::Known* Borrower::look_up(std::uint64_t buffer) {
  const auto found = known_.find(buffer);
  return found == known_.end() ? nullptr : recent_[buffer % recent_.size()] = &found->second;
}

bool Borrower::inspect(Lock& lock, std::uint64_t buffer) {
  Session& session = link_.session();
  // The second time, the daemon attaches the segment even if it has done so before.
  for (const bool again : {false, true}) {
    Response response;
    {
      const Unlocked unlocked(lock);
      response = session.call(wire::Inspect{id_, buffer, again});
      session.map_devices(response);
    }
    if (response.failed_with(Code::not_found)) return false;
    const wire::Grant grant = response.as<wire::Inspected>().grant;
    auto segment = session.buffers().map(lock, grant, response);
    if (!segment) continue;
    if (known_.size() >= (segment->is_window ? kMostKnownInWindows : kMostKnown)) forget_buffers(lock, 0);
    known_.try_emplace(buffer, Known{grant, std::move(segment)});
    return true;
  }
  fail_without_descriptors();
}

void Borrower::trade_loans_for_holds(Lock& lock) {
  for (std::uint32_t loan = 0; loan < loans_.size(); ++loan) {
    const bool ended_by_daemon =
        loans_[loan].relayed && lane_.loans[loan].word().state_at(loans_[loan].position) == shared::LoanState::returned;
    if (ended_by_daemon) give_back(lock, loan);
  }
  for (wire::Borrow& request : requests_for_holds(without_holds(lock))) {
    wire::Grants grants;
    {
      const Unlocked unlocked(lock);
      grants = link_.session().ask<wire::Grants>(std::move(request));
    }
    adopt_holds(lock, grants.grants);
  }
  for (std::uint32_t loan = 0; loan < loans_.size(); ++loan) {
    const std::vector<PoolStorage*>& parts = loans_[loan].parts;
    if (!parts.empty() && std::all_of(parts.begin(), parts.end(), [](PoolStorage* part) { return part->has_hold(); })) {
      // Those without handles needed the hold only so that the daemon would take over what they have lent on.
      for (PoolStorage* part : parts) link_.session().holds().give_back_if_unused(lock, *part);
      give_back(lock, loan);
    }
  }
}

std::vector<PoolStorage*> Borrower::without_holds(Locked /*lock*/) const {
  std::vector<PoolStorage*> storages;
  for (const Kept& kept : loans_) {
    std::copy_if(kept.parts.begin(), kept.parts.end(), std::back_inserter(storages),
                 [](const PoolStorage* part) { return !part->has_hold(); });
  }
  return storages;
}

std::vector<wire::Borrow> Borrower::requests_for_holds(std::span<PoolStorage* const> storages) const {
  std::vector<wire::Borrow> requests;
  for (const PoolStorage* storage : storages) {
    if (requests.empty() || requests.back().buffers.size() == wire::kMaxBorrowed) requests.push_back({id_});
    requests.back().buffers.push_back(storage->buffer());
  }
  return requests;
}

void Borrower::adopt_holds(Locked lock, std::span<const wire::Grant> grants) noexcept {
  // Of two that are the same buffer, the one in use comes first.
  std::multimap<std::pair<std::uint64_t, bool>, PoolStorage*> waiting;
  for (PoolStorage* storage : without_holds(lock))
    waiting.emplace(std::pair(storage->buffer(), storage->loans(lock).unused), storage);
  for (const wire::Grant& grant : grants) {
    const auto found = waiting.lower_bound({grant.buffer, false});
    PoolStorage* storage =
        found != waiting.end() && found->first.first == grant.buffer ? waiting.extract(found).mapped() : nullptr;
    if (grant.hold != 0) link_.session().holds().adopt(lock, storage, grant.hold);
  }
}

void Borrower::discard(Locked lock, const Envelope& envelope) noexcept {
  if (envelope.has_loan()) give_back(lock, envelope.loan());
}

void Borrower::relay(Locked lock, const PoolStorage& storage) noexcept {
  relay_if_unused(lock, storage.loans(lock).borrowed.index);
}

void Borrower::relay_if_unused(Locked lock, std::uint32_t loan) noexcept {
  Kept& kept = loans_[loan];
  if (std::any_of(kept.parts.begin(), kept.parts.end(),
                  [&](const PoolStorage* part) { return !part->loans(lock).unused; }))
    return;
  if (std::exchange(kept.relayed, true)) return;
  ++relayed_;
  announce(lock, lane_.loans[loan].relay());
}

std::unique_ptr<PoolStorage> Borrower::finish(Locked lock, PoolStorage* storage) noexcept {
  std::unique_ptr<PoolStorage> owned(storage);
  const std::uint32_t loan = storage->loans(lock).borrowed.index;
  loans_[loan].parts.size() == 1 ? give_back(lock, loan) : finish_one_of_several(lock, storage);
  if (Known* known = link_.detached(lock) ? nullptr : find_known(storage->buffer()))
    known->spare.push_back(std::move(owned));
  return owned;
}

void Borrower::finish_one_of_several(Locked lock, PoolStorage* storage) noexcept {
  const std::uint32_t loan = std::exchange(storage->loans(lock).borrowed, {}).index;
  std::erase(loans_[loan].parts, storage);
  relay_if_unused(lock, loan);
}

void Borrower::give_back(Locked lock, std::uint32_t loan) noexcept {
  Kept& kept = loans_[loan];
  assert(kept_ > 0 && kept.position != 0);
  for (PoolStorage* part : kept.parts) part->loans(lock).borrowed = {};
  kept.parts.clear();
  if (std::exchange(kept.relayed, false)) --relayed_;
  --kept_;
  const std::uint64_t position = std::exchange(kept.position, 0);
  announce(lock, lane_.loans[loan].give_back(position));
  if (link_.detached(lock)) return_if_garbled(loan);
}

void Borrower::return_if_garbled(std::uint32_t loan) const noexcept {
  if (return_whatever(lane_.loans[loan])) link_.session().connection().signal_release();
}

void Borrower::return_strays(Locked /*lock*/, bool damaged) noexcept {
  const std::size_t used =
      damaged ? lane_.loans.size() : std::max<std::size_t>(lane_.header->loans_used.load(), loans_.size());
  bool any = false;
  for (std::size_t loan = 0; loan < std::min(used, lane_.loans.size()); ++loan) {
    if (loan < loans_.size() && loans_[loan].position != 0) continue;
    any = return_whatever(lane_.loans[loan]) || any;
  }
  if (any) link_.session().connection().signal_release();
}

void Borrower::announce(Locked lock, shared::LoanWord was) noexcept {
  if (was.taken_over()) link_.session().connection().signal_release();
  lane_.header->let_go.store(++let_go_);
  link_.ring(lock, shared::kForRoom);
}

void Borrower::forget_buffers(Locked /*lock*/, std::uint64_t segment) noexcept {
  recent_ = {};
  std::erase_if(known_, [&](const auto& entry) { return segment == 0 || entry.second.grant.segment == segment; });
}

void Borrower::abandon_in_child(Locked lock) noexcept {
  for (const Kept& kept : loans_) {
    for (PoolStorage* part : kept.parts) part->loans(lock) = {};
  }
  forget_buffers(lock, 0);
}

}  // namespace tensord::detail
