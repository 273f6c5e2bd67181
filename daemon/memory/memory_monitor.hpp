#pragma once

#include "broker/broker.hpp"
#include "daemon/memory/heap.hpp"
#include "daemon/memory/segment_store.hpp"

namespace tensord::daemon {

// Watches the daemon's own memory, which grows with its buffers, names and tickets. It has the broker refuse more of
// those before a cgroup's limit would kill the daemon, and gives back the heap that is no longer needed. It sets its
// alarm only after an event, so an idle daemon sleeps. For the loop's thread.
class MemoryMonitor {
 public:
  MemoryMonitor(EventLoop& loop, broker::Broker& broker, const SegmentStore& segments, Nanos linger);

  // A shortage may have ended without an event.
  void before_request() {
    if (is_short_) check();
  }
  void after_event(const std::vector<broker::Record>& records);
  // How long after an event it looks for heap to give back.
  void set_linger(Nanos linger) { linger_ = linger; }

 private:
  void check();
  void trim_heap();

  broker::Broker& broker_;
  const SegmentStore& segments_;
  Nanos linger_;
  std::uint64_t grown_since_check_ = 0;
  bool is_short_ = false;
  HeapTrimmer heap_;
  Alarm next_trim_;
};

}  // namespace tensord::daemon
