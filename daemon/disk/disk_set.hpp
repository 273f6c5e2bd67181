#pragma once

#include "daemon/disk/disk.hpp"

namespace tensord::daemon {

// The disks of all pools. It gives each pool the disk that the config means it to have, and brings the broker's output
// to it. For the loop's thread.
class DiskSet {
 public:
  // `default_folder` is for the pool "default" if that has no other, and may be empty.
  DiskSet(Disk::Parts parts, std::string default_folder)
      : parts_(std::move(parts)), default_folder_(std::move(default_folder)) {}

  // Follows the broker's recovery. The changes that the daemon before had begun are carried out again.
  void start(const Config& config);
  void reconfigure(const Config& config);
  // Its records must be in the journal. It empties what is only for disks.
  void act_on(broker::Output& output);

 private:
  void add(broker::PoolId pool, broker::ChangeId change);

  Disk::Parts parts_;
  std::string default_folder_;
  std::map<broker::PoolId, Disk> disks_;
  bool has_started_ = false;
};

}  // namespace tensord::daemon
