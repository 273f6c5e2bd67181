#pragma once

#include <deque>

#include "base/fail.hpp"
#include "base/time.hpp"
#include "values/outgoing.hpp"

namespace tensord::detail {

// Throws unless a reply is about some of the items that were sent.
inline void require_some_served(std::size_t served, std::size_t sent) {
  if (served == 0 || served > sent) fail(Code::system, "the daemon has answered ", served, " of ", sent, " items");
}

// Collects values in the pools, and publishes them in order with as few requests as the limits allow. For one thread.
class PutBatch {
 public:
  PutBatch(const PutOptions& options, Persist persist);

  // It may publish those that were added before.
  void add(Session& session, const std::string& name, const Value& value);
  void publish();
  // Of those that have been published.
  [[nodiscard]] const std::vector<std::uint64_t>& revisions() const { return revisions_; }

 private:
  struct Item {
    std::unique_ptr<Outgoing> outgoing;
    wire::Put request;
  };

  [[nodiscard]] Item prepare(const std::string& name, const Value& value, Nanos timeout) const;
  [[nodiscard]] std::optional<Item> prepare_at_once(const std::string& name, const Value& value) const;
  void publish_some();

  const PutOptions& options_;
  const Persist persist_;
  const wire::Annotations annotations_;
  const Nanos deadline_;
  Session* session_ = nullptr;
  std::deque<Item> items_;
  std::uint64_t request_bytes_ = 0;
  std::uint64_t value_bytes_ = 0;
  std::vector<std::uint64_t> revisions_;
};

}  // namespace tensord::detail
