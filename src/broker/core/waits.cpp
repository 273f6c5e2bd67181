#include "broker/core/waits.hpp"

#include <utility>

namespace tensord::broker {

void Waits::park(Call call, Wait wait) {
  const Arrival arrival = call.arrival;
  if (const auto next = next_in_line(*by_topic_.insert(position_of(call, wait)).first)) woken_.erase(*next);
  by_time_.emplace(wait.until, arrival);
  by_request_.emplace(std::pair(call.client, call.id), arrival);
  ++counts_[call.uid];
  parked_.emplace(arrival, std::pair(std::move(call), std::move(wait)));
}

void Waits::wake(const Topic& topic) {
  if (by_topic_.empty()) return;
  for (auto at = by_topic_.lower_bound({topic, {}, 0}); at != by_topic_.end() && std::get<Topic>(*at) == topic;) {
    woken_.insert(std::get<Arrival>(*at));
    const Line line = std::get<Line>(*at);
    at = line == Line() ? std::next(at) : by_topic_.upper_bound({topic, line, UINT64_MAX});
  }
}

void Waits::wake_all() {
  for (const auto& entry : parked_) woken_.insert(entry.first);
}

void Waits::wake_refused(const Topic& topic, const wire::Failure& refusal) {
  wake(topic);
  for (const Arrival arrival : woken_) {
    auto& [call, wait] = parked_.at(arrival);
    if (wait.topic == topic) call.system_refusal = refusal;
  }
}

void Waits::hasten(const Topic& topic, Nanos until) {
  for (auto& [arrival, parked] : parked_) {
    Wait& wait = parked.second;
    if (wait.topic != topic || wait.until <= until) continue;
    by_time_.erase({std::exchange(wait.until, until), arrival});
    by_time_.emplace(until, arrival);
  }
}

std::optional<Call> Waits::next_due(Nanos now) {
  if (!woken_.empty()) return remove(*woken_.begin());
  if (next_deadline() <= now) return remove(by_time_.begin()->second);
  return std::nullopt;
}

void Waits::expire(ClientId client, RequestId request) {
  const auto found = by_request_.find({client, request});
  if (found == by_request_.end()) return;
  auto& [call, wait] = parked_.at(found->second);
  call.expired = true;
  if (wait.topic.kind != Topic::Kind::segment) woken_.insert(found->second);
}

void Waits::drop(ClientId client, RequestId request) {
  if (const auto found = by_request_.find({client, request}); found != by_request_.end()) remove(found->second);
}

void Waits::drop_all(ClientId client) {
  for (auto at = by_request_.lower_bound({client, 0}); at != by_request_.end() && at->first.first == client;) {
    remove(at++->second);
  }
}

bool Waits::any(const Topic& topic) const {
  const auto first = by_topic_.lower_bound({topic, {}, 0});
  return first != by_topic_.end() && std::get<Topic>(*first) == topic;
}

std::size_t Waits::count(Uid uid) const {
  const auto found = counts_.find(uid);
  return found == counts_.end() ? 0 : found->second;
}

Waits::Position Waits::position_of(const Call& call, const Wait& wait) {
  return {wait.topic, wait.amount == 0 ? Line() : Line(wait.amount, call.uid), call.arrival};
}

std::optional<Waits::Arrival> Waits::next_in_line(const Position& position) const {
  const auto& [topic, line, arrival] = position;
  if (line == Line()) return std::nullopt;
  const auto next = by_topic_.upper_bound(position);
  if (next == by_topic_.end() || std::get<Topic>(*next) != topic || std::get<Line>(*next) != line) return std::nullopt;
  return std::get<Arrival>(*next);
}

Call Waits::remove(Arrival arrival) {
  auto [call, wait] = std::move(parked_.extract(arrival).mapped());
  const Position position = position_of(call, wait);
  if (const auto next = next_in_line(position)) woken_.insert(*next);
  by_topic_.erase(position);
  by_time_.erase({wait.until, arrival});
  by_request_.erase({call.client, call.id});
  woken_.erase(arrival);
  if (--counts_[call.uid] == 0) counts_.erase(call.uid);
  return std::move(call);
}

}  // namespace tensord::broker
