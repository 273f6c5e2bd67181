#include "connection/pending_calls.hpp"

#include "wire/request_traits.hpp"

namespace tensord::detail {

PendingCall& PendingCalls::add(wire::Call call, std::size_t descriptors) {
  const std::uint64_t id = next_id();
  PendingCall& pending = calls_[id];
  pending.request = {id, std::exchange(received_, {}), static_cast<std::uint32_t>(descriptors), std::move(call)};
  return pending;
}

void PendingCalls::deliver(Response response) {
  const wire::Reply& reply = response.reply;
  if (const auto found = calls_.find(reply.id); found != calls_.end() && !found->second.response) {
    answer(found->second, std::move(response));
    return found->second.wakeup.wake();
  }
  retired_.insert(retired_.end(), reply.retired.begin(), reply.retired.end());
}

void PendingCalls::answer(PendingCall& call, Response response) {
  // Requests start in order, so those that were given up before this one have had their effect.
  if (call.doubts_before == doubts_) in_doubt_.store(false, std::memory_order_release);
  response.reply.retired.insert(response.reply.retired.end(), retired_.begin(), retired_.end());
  retired_.clear();
  call.response = std::move(response);
}

Response PendingCalls::take_response(PendingCall& call) {
  assert(call.response);
  received_.push_back(call.request.id);
  return std::move(*call.response);
}

std::optional<std::uint64_t> PendingCalls::remove(const PendingCall& call) noexcept {
  const std::uint64_t id = call.request.id;
  assert(calls_.contains(id) && !followers_.contains(id));
  // Having a response is not enough: it may have been interrupted just as that came.
  const bool given_up = call.sent_on && (received_.empty() || received_.back() != id);
  if (given_up && shares_buffers(call.request.call)) {
    ++doubts_;
    in_doubt_ = true;
  }
  calls_.erase(id);
  return given_up ? std::optional(id) : std::nullopt;
}

void PendingCalls::wake_all() noexcept {
  for (auto& [id, call] : calls_) call.wakeup.wake();
}

void PendingCalls::fail_all(const Error& error) noexcept {
  // Copies would share their text, by a count that the thread sanitizer cannot see.
  for (auto& [id, call] : calls_) call.failure.emplace(error.code(), error.what());
  wake_all();
}

void PendingCalls::close_client() noexcept {
  for (auto& [id, call] : calls_) {
    if (call.ends_with_client) call.failure.emplace(Code::closed, "the client was closed");
  }
  wake_all();
}

void PendingCalls::follow(ConnectionLock& lock, PendingCall& call, Nanos deadline) {
  followers_[call.request.id] = &call;
  call.wakeup.sleep(lock, deadline);
  followers_.erase(call.request.id);
}

// The oldest is the likeliest to go on waiting, so that the job of reading does not keep changing hands.
void PendingCalls::wake_a_follower() noexcept {
  if (!followers_.empty()) followers_.begin()->second->wakeup.wake();
}

}  // namespace tensord::detail
