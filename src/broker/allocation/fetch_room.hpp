#pragma once

#include "broker/allocation/allocator.hpp"
#include "broker/disk/fetches.hpp"

namespace tensord::broker {

// Finds the buffers that a copy is read into, as an allocation of its owner's would, and then has the server read it.
class FetchRoom {
 public:
  FetchRoom(Context& context, Fetches& fetches, Allocator& allocator, BufferMaker& buffer_maker)
      : context_(context), fetches_(fetches), allocator_(allocator), buffer_maker_(buffer_maker) {}

  // For a call that Fetches has made. Returns what it must wait for, if anything.
  std::optional<Wait> serve(Call& call);

 private:
  std::optional<Wait> add_buffers(Call& call);

  Context& context_;
  Fetches& fetches_;
  Allocator& allocator_;
  BufferMaker& buffer_maker_;
};

}  // namespace tensord::broker
