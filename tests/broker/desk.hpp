#pragma once

#include "broker/rig.hpp"

namespace tensord::test {

using broker::ClientId;
using broker::HoldId;

inline broker::Settings one_pool(std::uint64_t capacity, std::optional<std::uint64_t> quota = {}) {
  return {.pools = {{.name = "main", .capacity = capacity, .quota = quota, .writers = {.everyone = true}}}};
}

// A broker whose segments are committed at once.
class Desk : public Rig {
 public:
  explicit Desk(broker::Settings settings = one_pool(8 * kMiB)) : Rig(std::move(settings)) {}

  broker::RequestId send(ClientId client, wire::Call call) {
    broker.handle(client, {.id = ++last_request_, .call = std::move(call)}, now);
    return last_request_;
  }
  // Empty while the request waits.
  wire::Result result(broker::RequestId request) {
    while (!broker.output().records.empty() || !broker.output().answers.empty()) {
      longest_event = std::max(longest_event, broker.output().records.size());
      broker::Output output = std::exchange(broker.output(), {});
      for (broker::Answer& answer : output.answers) results_[answer.request] = std::move(answer.result);
      for (const broker::Record& record : output.records) {
        if (const auto* added = std::get_if<broker::SegmentAdded>(&record))
          broker.segment_committed(added->segment, now);
        if (const auto* range = std::get_if<broker::RangeAdded>(&record))
          broker.segment_committed(range->segment, now, range->range);
      }
    }
    return results_[request];
  }
  wire::Result call(wire::Call message) { return result(send(alice, std::move(message))); }
  // Throws a refusal.
  template <class Result>
  Result ask(wire::Call message, ClientId client = 0) {
    const broker::RequestId request = send(client != 0 ? client : alice, std::move(message));
    // One with much work takes several turns.
    for (int turn = 0; turn < 1000 && waits(request); ++turn) broker.advance(++now);
    wire::Result answer = result(request);
    if (const auto* failure = std::get_if<wire::Failure>(&answer)) fail(Code(failure->code), failure->message);
    return std::get<Result>(std::move(answer));
  }
  HoldId allocate(std::uint64_t length, ClientId client = 0, std::uint32_t pool = 0) {
    return ask<wire::Grant>(wire::Allocate{pool, length}, client).hold;
  }
  std::uint64_t put(const std::string& name, const wire::Value& value) {
    return ask<wire::Published>(wire::Put{name, value}).revision;
  }
  bool waits(broker::RequestId request) { return result(request) == wire::Result(); }
  bool granted(broker::RequestId request) { return std::holds_alternative<wire::Grant>(result(request)); }
  // As the client library does.
  void let_go(ClientId client, HoldId hold) {
    if (!ledger(client).try_cache(hold) && ledger(client).release(hold)) broker.handle_release_signal(client, now);
  }

  const ClientId alice = add_client({.uid = 1001, .pid = 11, .command = "alice"});
  std::size_t longest_event = 0;  // In records.

 private:
  broker::RequestId last_request_ = 0;
  std::map<broker::RequestId, wire::Result> results_;
};

}  // namespace tensord::test
