#pragma once

#include "channel/envelope.hpp"
#include "values/outgoing.hpp"

namespace tensord::detail {

// A bundle that lies in more buffers than a loan can name, and so travels through the daemon. The sender lends a
// carrier, a buffer of one byte, and has the daemon keep the bundle for as long as the carrier lives. The receiver
// exchanges the carrier for the bundle, with a hold on each buffer.
//
// On the wire the bundle is the carrier's gradient, which is version 1's only way to tie a value to a buffer's life.
// Release 0.1.0 sends and expects just that, and neither end knows the other's version, so it stays. No other code may
// depend on it. Everything here asks the daemon, and is called without the session's lock.
class IndirectBundle {
 public:
  // One part is kept for a description that does not fit into the ring.
  static bool is_needed_for(std::size_t parts) { return parts >= shared::kMaxLoanParts; }
  static bool is_in(const Envelope& envelope) { return !envelope.plain() && envelope.has(Envelope::kIndirect); }

  // For the sender. `content` is what the bundle's gather() has returned, and its parts must be frozen.
  IndirectBundle(Session& session, Outgoing& bundle, wire::Content content);
  // What is lent in place of the bundle's own.
  [[nodiscard]] std::span<const StorageRef> parts() const { return {&carrier_, 1}; }
  void pack(Envelope& envelope) const { envelope.pack({}, parts(), Envelope::kIndirect); }

  // For the receiver, which returns the loan afterwards. Returns false if the message is not what it claims to be.
  [[nodiscard]] static bool fetch(Session& session, shared::LaneId lane, const Envelope& envelope, Value& bundle);

 private:
  StorageRef carrier_;
};

}  // namespace tensord::detail
