#include "channel/outgoing_message.hpp"

#include <algorithm>

#include "base/at_exit.hpp"
#include "buffers/placement.hpp"
#include "connection/time_limit.hpp"
#include "session/session.hpp"

namespace tensord::detail {
namespace {

// Whether no other process can write it, so that the daemon need not be asked.
bool can_freeze_alone(const PoolStorage& storage) {
  return storage.writable() ? !storage.may_be_held_elsewhere() : storage.frozen();
}

// Returns the parts that others can still write, in which case it has frozen nothing.
std::vector<std::uint32_t> freeze_through_daemon(Session& session, std::span<const StorageRef> parts, bool all) {
  wire::Freeze request;
  std::vector<std::uint32_t> asked;
  for (std::uint32_t index = 0; index < parts.size(); ++index) {
    PoolStorage& part = pool_storage_in(*parts[index]);
    if (!all && can_freeze_alone(part)) continue;
    part.mark_left_process();
    request.holds.push_back(part.require_hold());
    asked.push_back(index);
  }
  if (asked.empty()) return {};
  bool done = false;
  AtExit freeze([&] {
    for (const std::uint32_t index : asked) pool_storage_in(*parts[index]).freeze(done);
  });
  Response response = session.call(std::move(request));
  done = std::holds_alternative<wire::Done>(response.reply.result);
  if (done) return {};
  freeze.dismiss();
  std::vector<std::uint32_t> contested = std::move(response.as<wire::WritableElsewhere>().parts);
  for (std::uint32_t& part : contested) part = asked.at(part);
  return contested;
}

// Copying this much takes a fraction of the time of a bundle's way through the daemon.
constexpr std::uint64_t kMostBytesMerged = kMiB;

// The smallest parts, if copying them into one would let the message be lent as it is. Only parts that nobody else has
// ever held count, since the others may have gradients, which a copy would lose.
std::vector<std::uint32_t> parts_to_merge(std::span<const StorageRef> parts) {
  std::vector<std::uint32_t> chosen;
  for (std::uint32_t index = 0; index < parts.size(); ++index) {
    const PoolStorage& part = pool_storage_in(*parts[index]);
    if (part.memory() == Memory::shm && part.pool() == pool_storage_in(*parts.front()).pool() && !part.left_process() &&
        can_freeze_alone(part)) {
      chosen.push_back(index);
    }
  }
  std::size_t count = 2;
  while (IndirectBundle::is_needed_for(parts.size() - count + 1)) ++count;
  if (chosen.size() < count) return {};
  std::ranges::stable_sort(chosen, {}, [&](std::uint32_t index) { return parts[index]->length(); });
  chosen.resize(count);
  std::uint64_t bytes = 0;
  for (const std::uint32_t index : chosen) bytes += parts[index]->length();
  return bytes <= kMostBytesMerged ? chosen : std::vector<std::uint32_t>();
}

// Returns whether it has. Those that were copied are frozen like the rest.
bool merge_small_parts(Session& session, Outgoing& bundle) {
  const std::vector<std::uint32_t> chosen = parts_to_merge(bundle.parts());
  if (chosen.empty()) return false;
  try {
    bundle.replace_by_copies(chosen);
  } catch (const Error& error) {
    if (error.code() != Code::out_of_memory) throw;
    return false;
  }
  const Lock lock = session.lock();
  for (const std::uint32_t index : chosen)
    session.holds().freeze_to_lend(lock, pool_storage_in(*bundle.parts()[index]));
  return true;
}

}  // namespace

const Tensor* lone_tensor(const Value& value, const SendOptions& options) {
  const Placement& placement = options.placement;
  const bool is_all = !value.is_bundle() && options.meta.empty() && placement.pool.empty() && !placement.memory &&
                      placement.device.empty();
  return is_all ? &TensorAccess::tensor_of(value) : nullptr;
}

PoolStorage* lendable_storage(const Session& session, const TensorState& tensor) {
  PoolStorage* storage = as_pool_storage(*tensor.storage);
  return storage != nullptr && &storage->session() == &session && can_freeze_alone(*storage) ? storage : nullptr;
}

OutgoingMessage::OutgoingMessage(Session& session, const Tensor& tensor) {
  if (!take_as_it_is(session, tensor)) prepare(session, tensor, {});
}

OutgoingMessage::OutgoingMessage(Session& session, const Value& value, const SendOptions& options) {
  const Tensor* tensor = lone_tensor(value, options);
  if (tensor == nullptr || !take_as_it_is(session, *tensor)) prepare(session, value, options);
}

// It needs no heap.
bool OutgoingMessage::take_as_it_is(Session& session, const Tensor& tensor) {
  const TensorState& state = state_of(tensor);
  PoolStorage* storage = lendable_storage(session, state);
  if (storage == nullptr || !Envelope::is_plain(state)) return false;
  storage->wait_for_device();
  envelope.pack_plain(state);
  parts_ = {&state.storage, 1};
  pools_ = std::uint64_t{1} << storage->pool();
  return true;
}

void OutgoingMessage::prepare(Session& session, const Value& value, const SendOptions& options) {
  const TimeLimit limit(options.timeout);
  outgoing_ = std::make_unique<Outgoing>(session, value, wire::Annotations{.meta = options.meta}, options.placement);
  wire::Content content;
  bool indirect = false;
  for (bool is_first = true;; is_first = false) {
    content = outgoing_->gather();
    indirect = IndirectBundle::is_needed_for(outgoing_->parts().size());
    if (indirect && is_first && !content.index_in_buffer && merge_small_parts(session, *outgoing_)) continue;
    const std::vector<std::uint32_t> contested = freeze_through_daemon(session, outgoing_->parts(), indirect);
    if (contested.empty()) break;
    outgoing_->replace_by_copies(contested);
  }

  const TensorState* single = outgoing_->single();
  if (indirect) {
    indirect_.emplace(session, *outgoing_, std::move(content)).pack(envelope);
  } else if (single != nullptr && options.meta.empty() && Envelope::is_plain(*single)) {
    envelope.pack_plain(*single);
  } else if (Envelope::fits(content, outgoing_->parts().size())) {
    envelope.pack(content, outgoing_->parts(), 0);
  } else {
    outgoing_->add_part(content.index + content.annotations);
    envelope.pack(content, outgoing_->parts(), Envelope::kSpilled);
  }
  parts_ = indirect_ ? indirect_->parts() : outgoing_->parts();
  for (const auto parts : {parts_, outgoing_->parts()}) {
    for (const StorageRef& part : parts) pools_ |= std::uint64_t{1} << pool_storage_in(*part).pool();
  }
}

}  // namespace tensord::detail
