#pragma once

#include <atomic>
#include <map>
#include <optional>
#include <set>

#include "broker/state/sparse_space.hpp"
#include "daemon/common/job_thread.hpp"
#include "memory/provider.hpp"
#include "memory/system_memory.hpp"

namespace tensord::daemon {

// The real memory behind the broker's segments. Committing and freeing it is slow, and happens on the workers, or for a
// GPU on the driver's thread.
class SegmentStore {
 public:
  // Called on the loop, with nothing if the segment is ready.
  using Done = std::function<void(std::optional<wire::Failure>)>;

  SegmentStore(EventLoop& loop, unsigned workers, JobThread& driver);

  void add(const broker::SegmentAdded& added, const std::shared_ptr<memory::Provider>& provider, Done done);
  // After a failure, some of it may be committed.
  void commit(const broker::RangeAdded& added, broker::PoolId pool, Done done);
  // Gives these ranges of a sparse segment back. That counts as a retirement.
  void punch(broker::SegmentId id, std::vector<broker::Range> ranges);
  // One that the daemon before had committed.
  void adopt(broker::SegmentId id, memory::Provider& provider, Fd file, std::uint64_t size) {
    segments_[id] = {provider.adopt(std::move(file)), size, provider.traits().through_driver};
  }
  // Someone may use it without a hold, so retiring it only closes it.
  void spare(broker::SegmentId id);
  // Returns its size, or 0 if it was never made.
  std::uint64_t retire(broker::SegmentId id);
  // Runs the task once all host memory that has been retired so far is back with the system, which may be at once.
  void after_retirements(Task task);
  [[nodiscard]] bool is_retiring() const { return !unfinished_retirements_.empty(); }
  // As after_retirements(), for the memory of devices.
  void after_retirements_on_devices(Task task) {
    driver_.run([task = std::move(task)] { return task; });
  }

  // While requests keep coming, committing leaves one core to them and their clients.
  void note_request(Nanos now) { last_request_.store(now, std::memory_order_relaxed); }

  [[nodiscard]] bool has(broker::SegmentId id) const { return segments_.contains(id); }
  // Throws if it was lost in a restart.
  [[nodiscard]] const memory::Segment& segment(broker::SegmentId id) const { return *share(id); }
  // The same, for use on another thread.
  [[nodiscard]] std::shared_ptr<const memory::Segment> share(broker::SegmentId id) const;
  // How much more host memory it would commit now, if it can tell.
  [[nodiscard]] std::optional<std::uint64_t> headroom() const;
  // Why the daemon should not grow, or nothing.
  [[nodiscard]] std::string memory_shortage() const;

 private:
  struct Entry {
    std::shared_ptr<memory::Segment> segment;
    std::uint64_t size = 0;
    bool through_driver = false;
    bool spared = false;
  };
  struct Job;

  // Null if it is refused.
  std::shared_ptr<Job> new_job(broker::SegmentId id, broker::PoolId pool, std::uint64_t offset, std::uint64_t size,
                               Done done);
  void start(const std::shared_ptr<Job>& job, memory::Provider* provider);
  void create_on_device(const std::shared_ptr<Job>& job, const std::shared_ptr<memory::Provider>& provider);
  void commit_next_chunk(const std::shared_ptr<Job>& job, bool takes_last_core);
  void finish(const std::shared_ptr<Job>& job);
  void deliver(Job& job);
  void free_on_worker(Task work);
  void require_headroom(std::uint64_t bytes) const;

  EventLoop& loop_;
  unsigned workers_;
  JobThread& driver_;
  memory::SystemMemory system_;
  // What is left alone for the daemon's own tables and for whoever shares its cgroup.
  std::uint64_t margin_;
  std::atomic<std::uint64_t> bytes_being_committed_ = 0;
  std::atomic<Nanos> last_request_ = 0;
  std::map<broker::SegmentId, Entry> segments_;

  std::uint64_t retirements_ = 0;
  std::set<std::uint64_t> unfinished_retirements_;
  std::multimap<std::uint64_t, Task> tasks_by_last_retirement_;
};

}  // namespace tensord::daemon
