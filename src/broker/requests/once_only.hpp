#pragma once

#include "broker/allocation/buffer_maker.hpp"

namespace tensord::broker {

// Makes each request take effect once, although a client sends it again after a restart. The answer to a request that
// took effect is a record too. It is kept until the client acknowledges it, and a retry gets it again. A one-way
// request has no answer, so it has a number instead.
class OnceOnly {
 public:
  OnceOnly(Context& context, BufferMaker& buffer_maker) : context_(context), buffer_maker_(buffer_maker) {}

  // Adds the answer to the output, and keeps it if the table of requests says so.
  void answer(const Call& call, wire::Result result);
  // The same for a request that a change has kept waiting.
  void answer_deferred(ClientId client, RequestId request, wire::Result result);
  // Returns whether there was a kept answer to give again.
  bool answer_again(ClientId client, const wire::Request& request);
  void acknowledge(ClientId client, const std::vector<RequestId>& received);
  // Whether the one-way request with this number is new.
  bool take_one_way(ClientId client, std::uint64_t number);

 private:
  void keep(ClientId id, RequestId request, const wire::Result& result);

  Context& context_;
  BufferMaker& buffer_maker_;
};

}  // namespace tensord::broker
