#pragma once

#include <deque>
#include <set>

#include "broker/broker.hpp"
#include "daemon/config/config.hpp"
#include "daemon/disk/disk_folder.hpp"
#include "daemon/disk/watched_thread.hpp"
#include "daemon/memory/segment_store.hpp"

namespace tensord::daemon {

// One pool's disk. It has the broker's changes carried out in order on one thread, and its reads on another, and turns
// their ends into the broker's events. It never touches a file itself. For the loop's thread.
class Disk {
 public:
  struct Parts {
    EventLoop& loop;
    broker::Broker& broker;
    const SegmentStore& segments;
    Task carry_out;  // Follows each event.
  };

  // A disk that does not spill is a default one, whose folder is made when it is first needed.
  Disk(Parts parts, broker::PoolId pool, DiskSettings settings, bool spills);

  // Each is an event.
  void open();
  void resize(const DiskSettings& settings);

  // These only begin something, and so may be called in the middle of an event.
  void add(broker::ChangeId change);
  void read(std::uint64_t revision);
  void retry();

 private:
  struct Opened {
    bool is_known = false;
    std::uint64_t file_system_bytes = 0;
    std::shared_ptr<const ValueFiles> files;
  };

  void begin_opening();
  void read_catalogue_after(std::uint64_t revision);
  void finish_opening();
  void fail_to_open(const wire::Failure& failure);
  void start_next_change();
  void end_change(broker::ChangeId id, const std::optional<wire::Failure>& failure);
  void refuse_queued(const wire::Failure& failure);
  void on_stall();
  void report();
  [[nodiscard]] broker::DiskStatus status() const;

  Parts parts_;
  const broker::PoolId pool_;
  DiskSettings settings_;
  const bool spills_;
  std::shared_ptr<DiskFolder> folder_;
  Opened opened_;
  broker::DiskStatus::Phase phase_ = broker::DiskStatus::Phase::opening;
  bool is_opening_ = false;
  std::string fault_;
  std::uint64_t visit_ = 0;
  std::uint64_t copies_read_ = 0;

  std::deque<broker::ChangeId> queued_;
  broker::ChangeId under_way_ = 0;
  std::vector<broker::ChangeId> failed_drops_;
  // The changes that may be on the disk even if they fail: those of the daemon before, and those whose commit failed.
  std::set<broker::ChangeId> in_doubt_;
  std::string last_warning_;
  Alarm next_attempt_;
  WatchedThread writer_;
  WatchedThread reader_;
};

}  // namespace tensord::daemon
