#include "channel/lender.hpp"

#include <algorithm>

#include "base/sizes.hpp"
#include "channel/channel_link.hpp"
#include "channel/sleeper.hpp"
#include "session/session.hpp"

namespace tensord::detail {

using shared::LoanState;

Lender::Lender(ChannelLink& link, shared::Lane lane, std::uint32_t max_held)
    : link_(link), lane_(lane), max_held_(max_held) {}

void Lender::set_rights(Locked /*lock*/, const wire::LinkRecord& record) {
  readable_ = record.readable;
  blocking_ = record.blocking;
  allowances_ = record.allowances;
  if (!allowances_.empty()) allowances_.resize(shared::kMaxPools);
}

bool Lender::ring_has_room(Locked /*lock*/) {
  if (position_ - passed_ < lane_.depth) return true;
  const std::uint64_t passed = lane_.header->passed.load();
  passed_ = std::clamp(passed, passed_, position_);
  const bool room = position_ - passed_ < lane_.depth;
  passed_seen_ = room ? std::nullopt : std::optional(passed);
  return room;
}

bool Lender::can_lend_now(Locked lock, const Lendable& message) {
  const std::uint64_t let_go = lane_.header->let_go.load();
  sweep(lock);
  const bool room = can_lend(message);
  let_go_seen_ = room ? std::nullopt : std::optional(let_go);
  return room;
}

// An answer may have only as many parts unread as there are loans left for parts. So the answers of slow callers stop
// growing before they have taken all, however many they are.
bool Lender::has_room_for_part(Locked lock, const Lendable& message, const shared::RequestWord& word,
                               std::uint64_t parts, std::uint64_t most_unread) {
  const std::uint64_t let_go = lane_.header->let_go.load();
  const std::uint64_t passed = lane_.header->passed.load();
  const std::uint64_t said = word.load();
  passed_ = std::clamp(passed, passed_, position_);
  sweep(lock);
  // One loan is set aside for each stream, so that slow ones cannot hold back one that has read everything.
  const std::uint64_t loans_left = excess(shared::kLoansForParts - shared::kMaxRequests, out_.size());
  const bool room = position_ - passed_ < shared::kEntriesForParts &&
                    excess(parts, said / 2) < std::clamp<std::uint64_t>(loans_left, 1, most_unread) &&
                    can_lend(message);
  if (room || (said & shared::kCancelled) != 0) return true;
  passed_seen_ = passed;
  let_go_seen_ = let_go;
  return false;
}

void Lender::watch_for_room(Locked lock, Sleeper& sleeper) {
  if (passed_seen_) sleeper.watch(lock, lane_.header->passed, *passed_seen_);
  if (let_go_seen_) sleeper.watch(lock, lane_.header->let_go, *let_go_seen_);
  // A word that has changed wakes every waiter once, and those that still lack room look at it again.
  if (passed_seen_ != lane_.header->passed.load()) passed_seen_.reset();
  if (let_go_seen_ != lane_.header->let_go.load()) let_go_seen_.reset();
}

bool Lender::within_allowances(const Lendable& message) const {
  std::array<std::uint64_t, shared::kMaxPools> bytes = bytes_out_;
  return std::all_of(message.parts().begin(), message.parts().end(), [&](const StorageRef& part) {
    const PoolStorage& storage = pool_storage_in(*part);
    return (bytes[storage.pool()] += storage.size()) <= allowances_[storage.pool()];
  });
}

bool Lender::make_room(Locked lock, const Lendable& message) {
  if (!lane_.latest) return has_room(lock, message);
  while (position_ - passed_ >= lane_.depth) drop_oldest(lock);
  if (can_lend(message)) return true;
  while (!can_lend_now(lock, message)) {
    if (passed_ == position_) return false;
    drop_oldest(lock);
  }
  return true;
}

// Unless the borrower has taken it already.
void Lender::drop_oldest(Locked lock) {
  const std::uint64_t position = ++passed_;
  const auto out =
      std::partition_point(out_.begin(), out_.end(), [&](const Out& any) { return any.position < position; });
  if (out == out_.end() || out->position != position) return;
  const std::optional<shared::LoanWord> was = lane_.loans[out->loan].drop(position);
  if (!was) return;
  count_drop(lock);
  if (was->taken_over()) link_.session().connection().signal_release();
  if (out->request) dropped_requests(lock).push_back(out->sequence);
  take_back(lock, *out);
  out_.erase(out);
}

void Lender::lend(Locked lock, const Lendable& message, std::uint64_t tag) {
  if (free_loans_.empty()) {
    free_loans_.push_back(parts_.size());
    parts_.emplace_back();
    lane_.header->loans_used.store(parts_.size(), std::memory_order_relaxed);
  }
  const std::uint32_t index = free_loans_.back();
  free_loans_.pop_back();
  assert(index < lane_.loans.size() && message.parts().size() <= shared::kMaxLoanParts);
  shared::Loan& loan = lane_.loans[index];
  std::vector<PoolStorage*>& parts = parts_[index];
  for (const StorageRef& part : message.parts()) {
    PoolStorage* storage = as_pool_storage(*part);
    ++storage->loans(lock).out;
    bytes_out_[storage->pool()] += storage->size();
    loan.name_buffer(parts.size(), storage->buffer());
    parts.push_back(storage);
  }
  loan.lend(position_ + 1, parts.size());
  publish(lock, message.envelope, index, tag);
  link_.session().channels().set_newest_loan(lock, &loan);
  out_.push_back({position_, message.envelope.sequence(), index, message.envelope.has(Envelope::kRequest)});
}

void Lender::publish(Locked /*lock*/, const Envelope& envelope, std::uint32_t loan, std::uint64_t tag) {
  shared::Entry& entry = lane_.entry(++position_);
  envelope.write_to(entry, loan, tag);
  entry.position.store(position_, std::memory_order_release);
}

void Lender::sweep_up_to(Locked lock, std::uint64_t position) {
  std::erase_if(out_, [&](Out& out) {
    if (out.position > position) return false;
    const LoanState state = lane_.loans[out.loan].word().state_at(out.position);
    if (state == LoanState::relayed && !std::exchange(out.relayed, true)) ++relayed_;
    if (state == LoanState::returned) take_back(lock, out);
    return state == LoanState::returned;
  });
}

void Lender::forget_all(Locked lock) {
  for (const Out& out : std::exchange(out_, {})) take_back(lock, out);
}

void Lender::take_back(Locked lock, const Out& out) {
  for (PoolStorage* storage : parts_[out.loan]) {
    assert(bytes_out_[storage->pool()] >= storage->size());
    bytes_out_[storage->pool()] -= storage->size();
    link_.session().buffers().end_loan(lock, storage);
  }
  parts_[out.loan].clear();
  free_loans_.push_back(out.loan);
  prefetch_for_writing(&lane_.loans[out.loan]);
  assert(!out.relayed || relayed_ > 0);
  if (out.relayed) --relayed_;
}

}  // namespace tensord::detail
