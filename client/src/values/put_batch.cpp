#include "values/put_batch.hpp"

#include "base/at_exit.hpp"
#include "session/session.hpp"
#include "values/retention.hpp"
#include "wire/limits.hpp"

namespace tensord::detail {
namespace {

constexpr std::uint64_t kMostRequestBytes = wire::kMaxRequestBytes / 2;
// Until they are published, new values lie beside those that they replace. A round trip is nothing to this much.
constexpr std::uint64_t kMostValueBytes = 256 * kMiB;

// A little more than its encoding.
std::uint64_t request_bytes_of(const wire::Put& put) {
  const wire::Content& content = put.value.content;
  return 96 + put.name.size() + 10 * put.value.holds.size() + content.index.size() + content.annotations.size();
}

}  // namespace

PutBatch::PutBatch(const PutOptions& options, Persist persist)
    : options_(options),
      persist_(persist),
      annotations_{.meta = options.meta},
      deadline_(later_by(monotonic_now(), from_seconds(options.placement.timeout.count()))) {}

PutBatch::Item PutBatch::prepare(const std::string& name, const Value& value, Nanos timeout) const {
  Placement placement = options_.placement;
  placement.timeout = timeout == kNever ? kForever : Seconds(to_seconds(timeout));
  Item item{.request = put_request(name, options_, options_.writable, persist_)};
  require_support(*session_, item.request);
  item.request.conditional = !options_.replace;
  item.outgoing = std::make_unique<Outgoing>(*session_, value, annotations_, std::move(placement));
  item.request.value = item.outgoing->describe();
  return item;
}

std::optional<PutBatch::Item> PutBatch::prepare_at_once(const std::string& name, const Value& value) const {
  try {
    return prepare(name, value, 0);
  } catch (const Error& error) {
    if (error.code() != Code::out_of_memory) throw;
    return std::nullopt;
  }
}

void PutBatch::add(Session& session, const std::string& name, const Value& value) {
  if (&session != session_ || items_.size() == wire::kMaxBatch || value_bytes_ >= kMostValueBytes) publish();
  session_ = &session;
  // The room that it lacks may be that of the values before it, which can be evicted only once they have names.
  std::optional<Item> item = items_.empty() ? std::nullopt : prepare_at_once(name, value);
  if (!item || request_bytes_ + request_bytes_of(item->request) > kMostRequestBytes) publish();
  if (!item) item = prepare(name, value, time_until(deadline_, monotonic_now()));
  request_bytes_ += request_bytes_of(item->request);
  for (const StorageRef& part : item->outgoing->parts()) value_bytes_ += part->length();
  items_.push_back(std::move(*item));
}

void PutBatch::publish() {
  while (!items_.empty()) publish_some();
  request_bytes_ = value_bytes_ = 0;
}

void PutBatch::publish_some() {
  const std::size_t count = session_->has_feature(wire::kBatches) ? items_.size() : 1;
  wire::PutMany batch;
  for (std::size_t index = 0; index < count; ++index) batch.puts.push_back(items_[index].request);
  // A call that is given up may still take effect.
  AtExit in_doubt([&] {
    for (std::size_t index = 0; index < count && !options_.writable; ++index) items_[index].outgoing->freeze(false);
  });
  Response response = count == 1 ? session_->call(std::move(batch.puts.front())) : session_->call(std::move(batch));
  if (!is_in_doubt(response)) in_doubt.dismiss();

  if (const auto* contested = std::get_if<wire::WritableElsewhere>(&response.reply.result)) {
    Item& first = items_.front();
    first.outgoing->replace_by_copies(contested->parts);
    first.request.value = first.outgoing->describe();
    return;
  }
  const std::vector<std::uint64_t> published =
      count == 1 ? std::vector{response.as<wire::Published>().revision} : response.as<wire::Revisions>().revisions;
  require_some_served(published.size(), count);
  for (const std::uint64_t revision : published) {
    if (!options_.writable) items_.front().outgoing->freeze(true);
    items_.pop_front();
    revisions_.push_back(revision);
  }
}

}  // namespace tensord::detail
