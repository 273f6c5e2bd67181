#pragma once

#include "broker/disk/copies.hpp"

namespace tensord::broker {

// The copies that are being brought back into memory, each once for all who ask. A fetch is a call of the broker's own,
// with no client, by which the FetchRoom finds its buffers. The server then reads into those. A restart ends all
// fetches, and those who asked then ask again.
class Fetches {
 public:
  Fetches(Context& context, Holds& holds, Disks& disks, Copies& copies)
      : context_(context), holds_(holds), disks_(disks), copies_(copies) {}

  // For a call that wants a name which is only on a disk. `timeout` is how long it waits for room. Throws if the fetch
  // that it has waited for has failed.
  Wait await(Call& call, const std::string& name, const Copy& copy, Nanos timeout);
  // Without waiting for it.
  void start(const std::string& name, const Copy& copy);

  // Null if the name has been removed or replaced since.
  [[nodiscard]] const Copy* copy_for(std::uint64_t revision) const;
  // Its buffers have been read. If not, `damaged` says that reading again would not help.
  void finish(std::uint64_t revision, const std::optional<wire::Failure>& failure, bool damaged);
  // Gives up its buffers.
  void abandon(std::uint64_t revision);

 private:
  Context& context_;
  Holds& holds_;
  Disks& disks_;
  Copies& copies_;
  std::map<std::uint64_t, std::string> names_;  // By revision.
  // They come after those of all clients' calls.
  std::uint64_t last_arrival_ = std::uint64_t{1} << 63;
};

}  // namespace tensord::broker
