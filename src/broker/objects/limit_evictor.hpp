#pragma once

#include "broker/disk/copies.hpp"
#include "broker/policy/limits.hpp"

namespace tensord::broker {

// Keeps a user within its limits on names and on the daemon's memory, by removing its own evictable names: first those
// that are only on a disk, then the least recently used that nobody holds, and none unless that is enough. It frees no
// buffer itself.
class LimitEvictor {
 public:
  using Victims = std::vector<std::string>;

  LimitEvictor(Context& context, const Limits& limits, Holds& holds, const Disks& disks, Copies& copies)
      : context_(context), limits_(limits), holds_(holds), disks_(disks), copies_(copies) {}

  // Throws if the addition cannot be brought within the user's limits.
  void make_room(const Call& call, Addition addition) { evict(choose(call, addition)); }
  // Its two halves, for a request that may yet fail in between. `spared` is never chosen.
  Victims choose(const Call& call, Addition addition, std::string_view spared = {});
  void evict(const Victims& victims);

  // Whether a client uses one of these buffers. It first ends the holds that others than `caller` have released.
  bool is_held(const std::vector<Part>& parts, ClientId caller);

 private:
  bool choose_enough(ClientId caller, std::uint64_t names, std::uint64_t bytes, std::string_view spared,
                     Victims& victims);

  Context& context_;
  const Limits& limits_;
  Holds& holds_;
  const Disks& disks_;
  Copies& copies_;
};

}  // namespace tensord::broker
