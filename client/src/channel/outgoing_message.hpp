#pragma once

#include <optional>
#include <tensord/channel.hpp>

#include "channel/envelope.hpp"
#include "channel/indirect_bundle.hpp"
#include "values/outgoing.hpp"

namespace tensord::detail {

// What it takes to lend a message. Something else keeps its parts alive.
class Lendable {
 public:
  [[nodiscard]] std::span<const StorageRef> parts() const { return parts_; }
  // A bit for each pool that it lies in.
  [[nodiscard]] std::uint64_t pools() const { return pools_; }
  // `parts` are further handles on the other's.
  void copy(const Lendable& other, std::span<const StorageRef> parts) {
    envelope.copy(other.envelope);
    parts_ = parts;
    pools_ = other.pools_;
  }

  Envelope envelope;

 protected:
  std::span<const StorageRef> parts_;
  std::uint64_t pools_ = 0;
};

// The tensor, if that is all there is to send. Otherwise null.
const Tensor* lone_tensor(const Value& value, const SendOptions& options);
// The tensor's storage, if that can be lent without a copy and without the daemon. Otherwise null.
PoolStorage* lendable_storage(const Session& session, const TensorState& tensor);

// A value made ready to be lent: in the session's pools, with no other writer and no device's work pending. The value
// must outlive it.
class OutgoingMessage : public Lendable {
 public:
  OutgoingMessage(Session& session, const Tensor& tensor);
  OutgoingMessage(Session& session, const Value& value, const SendOptions& options);
  OutgoingMessage(const OutgoingMessage&) = delete;
  OutgoingMessage& operator=(const OutgoingMessage&) = delete;

 private:
  bool take_as_it_is(Session& session, const Tensor& tensor);
  [[gnu::noinline]] void prepare(Session& session, const Value& value, const SendOptions& options);

  std::unique_ptr<Outgoing> outgoing_;
  std::optional<IndirectBundle> indirect_;
};

}  // namespace tensord::detail
