// What a session does for its channels: buffers that are on loan, in either direction, outlive their handles.

#include <algorithm>

#include "base/interrupt.hpp"
#include "channel/channel_link.hpp"
#include "channel/end.hpp"
#include "connection/time_limit.hpp"
#include "session/session.hpp"
#include "wire/limits.hpp"

namespace tensord::detail {
namespace {

// As many requests as the daemon's limit makes necessary.
std::vector<wire::Borrow> requests_for(const Borrower& borrower, std::span<PoolStorage* const> storages) {
  std::vector<wire::Borrow> requests;
  for (const PoolStorage* storage : storages) {
    if (requests.empty() || requests.back().buffers.size() == wire::kMaxBorrowed) requests.push_back({borrower.id()});
    requests.back().buffers.push_back(storage->buffer());
  }
  return requests;
}

}  // namespace

void Session::freeze_to_lend(PoolStorage& storage) noexcept {
  if (storage.writable()) storage.freeze_alone();
  if (storage.has_hold() && !ledger().read(storage.hold()).has(shared::kLent))
    ledger().set_flags(storage.hold(), shared::kLent);
}

void Session::end_loan(PoolStorage* storage) noexcept {
  // Whoever sweeps loans owns the session too, so this cannot destroy it.
  if (--storage->loans.out == 0 && storage->loans.unused) std::ignore = dispose(storage);
}

// Its hold is cached or given up at once, so that the daemon can do without this process when the loans come back.
void Session::set_aside(PoolStorage& storage) noexcept {
  storage.loans.cached = try_cache(storage);
  if (!storage.loans.cached) give_back_if_unused(storage);
  if (Borrower* borrower = storage.loans.borrowed.borrower) borrower->relay(storage);
}

void Session::give_back_if_unused(PoolStorage& storage) noexcept {
  if (!storage.loans.unused || !storage.has_hold()) return;
  give_back(storage.hold());
  forget(&storage);
  storage.set_hold(0);
}

void Session::begin_borrowing(PoolStorage& storage, PoolStorage::Borrowed loan, std::uint64_t length) noexcept {
  ++in_use_;
  storage.begin_borrowing(loan, length);
}

void Session::adopt_hold(PoolStorage* storage, shared::HoldId hold) noexcept {
  if (storage == nullptr) return give_back(hold);
  storage->set_hold(hold);
  remember(storage);
}

void Session::obtain_holds(Lock& lock, Borrower& borrower, std::span<PoolStorage* const> storages) {
  for (wire::Borrow& request : requests_for(borrower, storages)) {
    wire::Grants grants;
    {
      const Unlocked unlocked(lock);
      grants = ask<wire::Grants>(std::move(request));
    }
    borrower.adopt_holds(grants.grants);
  }
}

void Session::obtain_hold(PoolStorage& storage) {
  Lock lock(mutex_);
  if (storage.has_hold()) return;
  const std::uint64_t lane = storage.loans.borrowed.borrower != nullptr ? storage.loans.borrowed.borrower->id() : 0;
  lock.unlock();
  const auto grants = ask<wire::Grants>(wire::Borrow{lane, {storage.buffer()}});
  lock.lock();
  if (const shared::HoldId hold = grants.grants.at(0).hold; hold != 0)
    adopt_hold(storage.has_hold() ? nullptr : &storage, hold);
  if (!storage.has_hold()) fail(Code::not_found, "the daemon knows of no loan of this tensor: its link was damaged");
}

// For a daemon that cannot give them to the child itself. The session stays locked, so that no thread receives another
// message meanwhile.
void Session::obtain_holds_for_fork() {
  for (const auto& link : links_) {
    std::vector<PoolStorage*> storages = link->borrower.without_holds();
    std::erase_if(storages,
                  [](const PoolStorage* storage) { return storage->loans.unused || storage->device() != nullptr; });
    for (wire::Borrow& request : requests_for(link->borrower, storages)) {
      Response response = connection_->call(std::move(request));
      forget_segments(response.reply.retired);
      link->borrower.adopt_holds(response.as<wire::Grants>().grants);
    }
  }
}

void Session::abandon_links_in_child() noexcept {
  for (const auto& link : links_) link->borrower.abandon_in_child();
  for (PoolStorage*& storage : by_slot_) {
    if (storage != nullptr && storage->loans.unused && storage->loans.out > 0) storage = nullptr;
    if (storage != nullptr) storage->loans = {};
  }
  // The parent's ends and what they have lent stay where they are: threads that the child lacks may have been in them.
  for (auto& link : links_) std::ignore = new (std::nothrow) std::shared_ptr(std::move(link));
  links_.clear();
  departed_links = {};
  ends_.clear();
}

std::pair<wire::Grant, std::shared_ptr<const MappedSegment>> Session::inspect(std::uint64_t lane,
                                                                              std::uint64_t buffer) {
  for (const bool again : {false, true}) {
    Response response = call(wire::Inspect{lane, buffer, again});
    if (response.failed_with(Code::not_found)) return {};
    const wire::Grant grant = response.as<wire::Inspected>().grant;
    const std::lock_guard lock(mutex_);
    if (auto segment = map(grant, response)) return {grant, std::move(segment)};
  }
  fail_without_descriptors();
}

Response Session::reopen(const PoolStorage& storage) {
  Lock lock(mutex_);
  const Borrower* borrower = storage.has_hold() ? nullptr : storage.loans.borrowed.borrower;
  wire::Call request = wire::Open{storage.hold()};
  if (borrower != nullptr) request = wire::Inspect{borrower->id(), storage.buffer(), true};
  lock.unlock();
  Response response = call(std::move(request));
  if (std::holds_alternative<wire::Failure>(response.reply.result)) response.raise();
  if (response.descriptors.empty() || response.reply.attachments.front().segment != storage.segment_id()) {
    fail_without_descriptors();
  }
  return response;
}

bool Session::sweep_loans() noexcept {
  if (links_.empty()) return false;
  for (const auto& link : links_) {
    if (!link->lender.idle()) link->lender.sweep();
  }
  std::erase_if(links_,
                [](const auto& link) { return link->detached() && link->lender.idle() && link->borrower.idle(); });
  return true;
}

bool Session::is_on_loan(PoolStorage& storage) {
  const std::lock_guard lock(mutex_);
  if (storage.loans.out > 0) sweep_loans();
  return storage.loans.out > 0;
}

// Without the daemon, if the buffer was this process's alone when it was sent and its loans come back soon.
bool Session::try_reclaim(PoolStorage& storage, Nanos timeout) {
  const Nanos patience = later_by(monotonic_now(), std::min(timeout, connection_->address().spin));
  while (is_on_loan(storage)) {
    if (monotonic_now() >= patience) return false;
  }
  const std::lock_guard lock(mutex_);
  return !fork_in_flight() && !connection_->in_doubt() && ledger().try_reclaim(storage.hold());
}

void Session::forget_segments(std::span<const std::uint64_t> segments) noexcept {
  for (const std::uint64_t segment : segments) {
    mappings_.forget(segment);
    for (const auto& link : links_) link->borrower.forget_buffers(segment);
  }
}

// Waiting for the reply lets the caller know that the other side sees the change. It is not worth much time.
bool Session::leave(const wire::Leave& request) noexcept {
  constexpr Nanos kWaitForReply = 200 * kMillisecond;
  try {
    const Uninterrupted whole;
    const TimeLimit briefly(0, kWaitForReply);
    if (!lost() && !connection_->is_silent_for(kWaitForReply / 2)) {
      ask<wire::Done>(request);
      return true;
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
  connection_->notify(request);
  return false;
}

void Session::add_end(std::weak_ptr<End> end) {
  const std::lock_guard lock(mutex_);
  std::erase_if(ends_, [](const std::weak_ptr<End>& any) { return any.expired(); });
  ends_.push_back(std::move(end));
}

void Session::close_ends() noexcept {
  Lock lock(mutex_);
  const std::vector<std::weak_ptr<End>> ends = std::exchange(ends_, {});
  lock.unlock();
  for (const std::weak_ptr<End>& weak : ends) {
    if (const auto end = weak.lock()) end->close();
  }
}

}  // namespace tensord::detail
