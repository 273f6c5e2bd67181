#pragma once

#include <tensord/options.hpp>

#include <algorithm>
#include <string_view>

#include "base/fail.hpp"
#include "base/time.hpp"
#include "wire/messages.hpp"

namespace tensord::detail {

// An unconditional Put with the `ttl` and `evictable` of PutOptions or LoadOptions.
template <class Options>
wire::Put put_request(std::string_view name, const Options& options, bool writable, Persist persist) {
  if (persist == Persist::yes && (writable || options.evictable))
    fail(Code::invalid_argument, "a name that persists cannot be ", writable ? "writable" : "evictable",
         "; choose one");
  if (!(options.ttl.count() > 0)) fail(Code::invalid_argument, "a name's ttl must be above 0; leave it out for none");
  const Nanos ttl = from_seconds(options.ttl.count());
  return {.name = std::string(name),
          .writable = writable,
          .ttl = ttl == kNever ? 0 : std::max<Nanos>(ttl, 1),
          .evictable = options.evictable,
          .persist = persist == Persist::yes};
}

}  // namespace tensord::detail
