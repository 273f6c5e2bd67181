#include "channel/lender.hpp"

#include <algorithm>

#include "base/sizes.hpp"
#include "channel/channel_link.hpp"
#include "channel/sleeper.hpp"
#include "session/session.hpp"

namespace tensord::detail {

using shared::LoanState;

Lender::Lender(ChannelLink& link, shared::Lane lane, std::uint32_t max_held)
    : link_(link), lane_(lane), max_held_(max_held == 0 ? SIZE_MAX : max_held) {}

void Lender::set_rights(Locked /*lock*/, const wire::LinkRecord& record) {
  readable_ = record.readable;
  blocking_ = record.blocking;
  allowances_ = record.allowances;
  if (!allowances_.empty()) allowances_.resize(shared::kMaxPools);
}

std::uint64_t Lender::look_at_passed() {
  const std::uint64_t passed = lane_.header->passed.load();
  taken_ = passed_ = std::clamp(passed, passed_, position_);
  return passed;
}

bool Lender::ring_has_room_now() {
  const std::uint64_t passed = look_at_passed();
  const bool room = position_ - taken_ < lane_.depth;
  passed_seen_ = room ? std::nullopt : std::optional(passed);
  return room;
}

bool Lender::can_lend_now(Locked lock, Parts parts) {
  const std::uint64_t let_go = lane_.header->let_go.load();
  sweep(lock);
  const bool room = can_lend(parts);
  let_go_seen_ = room ? std::nullopt : std::optional(let_go);
  return room;
}

// An answer may have only as many parts unread as there are loans left for parts. So the answers of slow callers stop
// growing before they have taken all, however many they are.
bool Lender::has_room_for_part(Locked lock, const Lendable& message, const shared::RequestWord& word,
                               std::uint64_t parts, std::uint64_t most_unread) {
  const std::uint64_t let_go = lane_.header->let_go.load();
  const std::uint64_t passed = look_at_passed();
  const std::uint64_t said = word.load();
  sweep(lock);
  // One loan is set aside for each stream, so that slow ones cannot hold back one that has read everything.
  const std::uint64_t loans_left = excess(shared::kLoansForParts - shared::kMaxRequests, out_);
  const bool room = position_ - passed_ < shared::kEntriesForParts &&
                    excess(parts, said / 2) < std::clamp<std::uint64_t>(loans_left, 1, most_unread) &&
                    can_lend(message.parts());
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

bool Lender::within_allowances(Parts parts) const {
  std::array<std::uint64_t, shared::kMaxPools> bytes = bytes_out_;
  return std::ranges::all_of(parts, [&](const StorageRef& part) {
    const PoolStorage& storage = pool_storage_in(*part);
    return (bytes[storage.pool()] += storage.size()) <= allowances_[storage.pool()];
  });
}

bool Lender::drop_for_room(Locked lock, Parts parts) {
  while (position_ - passed_ >= lane_.depth) drop_oldest(lock);
  if (can_lend(parts)) return true;
  while (!can_lend_now(lock, parts)) {
    if (passed_ == position_) return false;
    drop_oldest(lock);
  }
  return true;
}

// Unless the borrower has taken it already.
void Lender::drop_oldest(Locked lock) {
  const std::uint64_t position = ++passed_;
  const auto out = std::span(records_).first(out_);
  const auto found = std::ranges::partition_point(out, [&](const auto& any) { return any->position < position; });
  if (found == out.end() || (*found)->position != position) return;
  Record& record = **found;
  const std::optional<shared::LoanWord> was = record.loan.drop(position);
  if (!was) return;
  count_drop(lock);
  if (was->taken_over()) link_.session().connection().signal_release();
  if (record.request) dropped_requests(lock).push_back(record.sequence);
  take_back(lock, record);
  std::rotate(found, found + 1, out.end());
  --out_;
}

void Lender::add_record() {
  assert(records_.size() < lane_.loans.size());
  const auto index = static_cast<std::uint32_t>(records_.size());
  records_.push_back(std::make_unique<Record>(Record{lane_.loans[index], index}));
  lane_.header->loans_used.store(records_.size(), std::memory_order_relaxed);
}

std::uint32_t Lender::record_loan(Locked lock, Parts parts, std::uint64_t sequence, bool request) {
  assert(parts.size() <= shared::kMaxLoanParts);
  if (records_.begin() + static_cast<std::ptrdiff_t>(out_) == records_.end()) add_record();
  Record& record = *records_[out_++];
  shared::Loan& loan = record.loan;
  const std::uint64_t position = position_ + 1;
  record.position = position;
  record.sequence = sequence;
  record.request = request;
  record.count = parts.size();
  for (std::size_t part = 0; part < parts.size(); ++part) {
    PoolStorage& storage = pool_storage_in(*parts[part]);
    record.storages[part] = &storage;
    ++storage.loans(lock).out;
    bytes_out_[storage.pool()] += storage.size();
    loan.name_buffer(part, storage.buffer());
  }
  loan.lend(position, parts.size());
  link_.session().channels().hints().after_lending(&loan, &lane_.entry(position + 1));
  return record.index;
}

template <class Write>
void Lender::publish_next(const Write& write) {
  const std::uint64_t position = ++position_;
  shared::Entry& entry = lane_.entry(position);
  write(entry);
  entry.position.store(position, std::memory_order_release);
}

void Lender::lend(Locked lock, const Lendable& message, std::uint64_t tag) {
  const Envelope& envelope = message.envelope;
  const std::uint32_t loan = record_loan(lock, message.parts(), envelope.sequence(), envelope.has(Envelope::kRequest));
  publish_next([&](shared::Entry& entry) { envelope.write_to(entry, loan, tag); });
}

void Lender::lend(Locked lock, const DenseMessage& message) {
  const std::uint32_t loan = record_loan(lock, message.parts(), message.sequence(), false);
  publish_next([&](shared::Entry& entry) { message.write_to(entry, loan); });
}

void Lender::publish(Locked /*lock*/, const Envelope& envelope) {
  publish_next([&](shared::Entry& entry) { envelope.write_to(entry, 0, 0); });
}

void Lender::sweep_oldest(Locked lock, std::size_t count) {
  const std::span out(records_.data(), out_);
  std::size_t left = 0;
  for (std::size_t next = 0; next < out.size(); ++next) {
    Record& record = *out[next];
    const LoanState state = next < count ? record.loan.word().state_at(record.position) : LoanState::out;
    if (state == LoanState::returned) {
      taken_ = record.position;
      take_back(lock, record);
      continue;
    }
    if (state == LoanState::relayed && !std::exchange(record.relayed, true)) ++relayed_;
    std::swap(out[left++], out[next]);
  }
  out_ = left;
}

void Lender::forget_all(Locked lock) {
  for (const auto& record : std::span(records_).first(std::exchange(out_, 0))) take_back(lock, *record);
}

void Lender::take_back(Locked lock, Record& record) {
  prefetch_for_writing(&record.loan);
  if (record.relayed) {
    assert(relayed_ > 0);
    record.relayed = false;
    --relayed_;
  }
  for (PoolStorage* storage : record.parts()) {
    assert(bytes_out_[storage->pool()] >= storage->size());
    bytes_out_[storage->pool()] -= storage->size();
    link_.session().buffers().end_loan(lock, storage);
  }
}

}  // namespace tensord::detail
