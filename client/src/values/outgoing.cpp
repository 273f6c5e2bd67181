#include "values/outgoing.hpp"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "base/at_exit.hpp"
#include "base/random.hpp"
#include "buffers/placement.hpp"
#include "connection/time_limit.hpp"
#include "devices/device_choice.hpp"
#include "session/client_state.hpp"
#include "values/packing.hpp"
#include "values/value_codec.hpp"
#include "wire/limits.hpp"

namespace tensord::detail {

Outgoing::Outgoing(Session& session, const Value& value, const wire::Annotations& annotations, Placement placement)
    : session_(session), placement_(std::move(placement)) {
  check_meta(annotations.meta);
  if (annotations != wire::Annotations{}) content_.annotations = wire::encode(annotations);
  content_.bundle = value.is_bundle();
  if (value.is_bundle()) {
    keys_ = value.bundle();
    entries_.reserve(keys_.size());
    for (const auto& [key, tensor] : keys_) entries_.push_back({key, state_of(tensor)});
  } else {
    entries_.push_back({{}, state_of(TensorAccess::tensor_of(value))});
  }
  content_.tensors = entries_.size();

  std::vector<TensorState*> foreign;
  for (Entry& entry : entries_) {
    PoolStorage* pooled = as_pool_storage(*entry.tensor.storage);
    if (pooled == nullptr || &pooled->session() != &session || !satisfies(*pooled, placement_))
      foreign.push_back(&entry.tensor);
  }
  copy_into_pool(std::move(foreign), placement_);
}

void Outgoing::copy_into_pool(std::vector<TensorState*> tensors, const Placement& asked) {
  // One buffer for each device that they go to.
  while (!tensors.empty()) {
    const Placement placement = on_device_of(*tensors.front()->storage, asked);
    const memory::Device* source = tensors.front()->storage->device();
    const auto elsewhere = std::stable_partition(tensors.begin() + 1, tensors.end(), [&](const TensorState* tensor) {
      return tensor->storage->device() == source || on_device_of(*tensor->storage, asked).device == placement.device;
    });
    const Packing packing({tensors.begin(), elsewhere});
    packing.move_into(allocate_shared(session_, placement, packing.length()), placement.stream);
    tensors.erase(tensors.begin(), elsewhere);
  }
}

std::string Outgoing::list_parts() {
  parts_.clear();
  if (const TensorState* tensor = single()) {
    parts_.push_back(tensor->storage);
    return index_of_single(*tensor);
  }
  wire::Index index;
  std::unordered_map<const Storage*, std::uint32_t> numbers;
  for (const auto& [key, tensor] : entries_) {
    const bool same_as_last = !index.parts.empty() && parts_[index.parts.back()].get() == tensor.storage.get();
    const std::uint32_t part =
        same_as_last ? index.parts.back() : numbers.emplace(tensor.storage.get(), parts_.size()).first->second;
    if (part == parts_.size()) parts_.push_back(tensor.storage);
    append_to_index(index, key, tensor, part);
  }
  if (parts_.size() > wire::kMaxTensorBuffers) {
    fail(Code::invalid_argument, "a value can lie in at most ", wire::kMaxTensorBuffers,
         " buffers; make its tensors views of fewer");
  }
  return wire::encode(index);
}

wire::Content Outgoing::gather() {
  wire::Content content = content_;
  content.index = list_parts();
  // An empty bundle gets such a buffer too, because every value lies in some pool.
  if (content.index.size() > wire::kMaxInlineIndexBytes || parts_.empty()) {
    content.index_in_buffer = true;
    add_part(std::exchange(content.index, {}));
  }
  for (const StorageRef& part : parts_) pool_storage_in(*part).wait_for_device();
  return content;
}

wire::Value Outgoing::with_holds(wire::Content content) {
  wire::Value value{.content = std::move(content)};
  for (const StorageRef& part : parts_) {
    PoolStorage& pooled = pool_storage_in(*part);
    pooled.mark_left_process();
    value.holds.push_back(pooled.require_hold());
  }
  return value;
}

StorageRef Outgoing::allocate_beside(std::uint64_t length) {
  const Placement placement = parts_.empty() ? placement_ : near(*parts_.front(), {.timeout = placement_.timeout});
  return allocate_shared(session_, placement.pool.empty() ? Placement{.timeout = placement.timeout} : placement,
                         length);
}

void Outgoing::add_part(std::string_view bytes) {
  parts_.push_back(allocate_beside(bytes.size()));
  write_bytes(parts_.back(), bytes);
  pool_storage_in(*parts_.back()).wait_for_device();
}

void Outgoing::replace_by_copies(const std::vector<std::uint32_t>& parts) {
  std::unordered_set<const Storage*> replaced;
  for (const std::uint32_t part : parts) replaced.insert(parts_.at(part).get());
  std::map<const memory::Device*, std::vector<TensorState*>> by_device;
  for (Entry& entry : entries_) {
    if (replaced.contains(entry.tensor.storage.get()))
      by_device[entry.tensor.storage->device()].push_back(&entry.tensor);
  }
  for (const auto& [device, tensors] : by_device) copy_into_pool(tensors, near(*tensors.front()->storage, placement_));
}

void Outgoing::freeze(bool confirmed) {
  for (const StorageRef& part : parts_) pool_storage_in(*part).freeze(confirmed);
}

void require_support(const Session& session, const wire::Put& request) {
  if (request.persist && !session.has_feature(wire::kDisks))
    fail(Code::unsupported, "this daemon is too old to keep names on a disk; upgrade it");
  if (request.exactly && !session.has_feature(wire::kIfRevision))
    fail(Code::unsupported, "this daemon is too old to put a name only if it has a certain revision; upgrade it");
}

bool is_in_doubt(const Response& response) { return response.failed_with(Code::unavailable); }

std::uint64_t put(Session& session, const wire::Put& request, const Value& value, const wire::Annotations& annotations,
                  const Placement& placement) {
  wire::check_name(request.name);
  require_support(session, request);
  const TimeLimit limit(placement.timeout);
  Outgoing outgoing(session, value, annotations, placement);
  while (true) {
    wire::Put attempt = request;
    attempt.value = outgoing.describe();
    bool published = false;
    AtExit freeze([&] {
      if (!request.writable) outgoing.freeze(published);
    });
    Response response = session.call(std::move(attempt));
    published = std::holds_alternative<wire::Published>(response.reply.result);
    if (published) return response.as<wire::Published>().revision;
    if (!is_in_doubt(response)) freeze.dismiss();
    outgoing.replace_by_copies(response.as<wire::WritableElsewhere>().parts);
  }
}

std::string share(Session& session, const Value& value, const ShareOptions& options, const Session* sponsor) {
  std::string ticket = random_token();
  const TimeLimit limit(options.placement.timeout);
  Outgoing outgoing(session, value, {.meta = value.meta(), .revision = value.revision()}, options.placement);
  session.ask<wire::Done>(wire::Share{ticket, outgoing.describe(), from_seconds(options.ttl.count()), options.claims,
                                      sponsor != nullptr ? sponsor->secret() : ""});
  return ticket;
}

Session* session_of(const Value& value) {
  const auto session_of_tensor = [](const Tensor& tensor) {
    const PoolStorage* pooled = as_pool_storage(*state_of(tensor).storage);
    return pooled != nullptr && !pooled->session().gone() ? &pooled->session() : nullptr;
  };
  if (!value.is_bundle()) return session_of_tensor(TensorAccess::tensor_of(value));
  for (const Bundle::Entry& entry : value.bundle()) {
    if (Session* session = session_of_tensor(entry.second)) return session;
  }
  return nullptr;
}

Session& session_for(ClientState& client, const Value& value) {
  Session& present = client.session();
  Session* own = client.has_renewed() ? session_of(value) : nullptr;
  return own != nullptr && own->owner().get() == &client ? *own : present;
}

}  // namespace tensord::detail
