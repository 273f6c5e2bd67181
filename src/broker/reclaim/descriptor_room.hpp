#pragma once

#include "broker/reclaim/evictor.hpp"

namespace tensord::broker {

// Frees the descriptors that a new client, channel end or import needs, from empty segments and evictable names, so
// that a cache keeps nobody out. It takes no more than is lacking, and refuses nothing: the caller checks its limits
// after.
class DescriptorRoom {
 public:
  DescriptorRoom(const Context& context, const Limits& limits, Segments& segments, Evictor& evictor)
      : context_(context), limits_(limits), segments_(segments), evictor_(evictor) {}

  // For `in_all` more descriptors, of which `own` count against the peer's user.
  void make(const Peer& peer, std::uint64_t own, std::uint64_t in_all);

 private:
  const Context& context_;
  const Limits& limits_;
  Segments& segments_;
  Evictor& evictor_;
};

}  // namespace tensord::broker
