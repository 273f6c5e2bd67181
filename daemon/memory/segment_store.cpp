#include "daemon/memory/segment_store.hpp"

#include <algorithm>
#include <cassert>
#include <thread>

#include "base/at_exit.hpp"
#include "base/fail.hpp"
#include "base/parallel.hpp"
#include "base/sizes.hpp"
#include "daemon/supervisor/blame.hpp"
#include "wire/failure.hpp"

namespace tensord::daemon {
namespace {

// After each chunk a worker goes to the back of the queue, so that a small segment need not wait for a large one.
std::uint64_t chunk_size() { return std::max(16 * kMiB, huge_page_size()); }
// A thread that wakes on a core where a worker runs waits out that worker's time slice. Lowering the workers' priority
// would cure that too, but would starve allocations on a busy machine.
constexpr Nanos kQuiet = 20 * kMillisecond;

}  // namespace

struct SegmentStore::Job {
  broker::SegmentId id = 0;
  blame::Suspect suspect;
  Entry entry;
  bool is_range = false;
  // What is to be committed.
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
  Done done;
  Nanos since = monotonic_now();
  std::atomic<std::uint64_t> next_offset = 0;
  std::atomic<unsigned> workers = 1;  // Those that still commit chunks of it.
  std::atomic<bool> failed = false;
  std::optional<wire::Failure> failure;

  template <class Step>
  void attempt(Step step) {
    const blame::Attempt marked(suspect);
    try {
      step();
    } catch (const Error& error) {
      if (!failed.exchange(true)) failure = wire::failure_of(error);
    }
  }
};

SegmentStore::SegmentStore(EventLoop& loop, unsigned workers, JobThread& driver)
    : loop_(loop),
      workers_(workers),
      driver_(driver),
      margin_(std::clamp(system_.limit() / 16, 4 * kMiB, 256 * kMiB)) {}

std::shared_ptr<SegmentStore::Job> SegmentStore::new_job(broker::SegmentId id, broker::PoolId pool,
                                                         std::uint64_t offset, std::uint64_t size, Done done) {
  auto job = std::make_shared<Job>();
  job->id = id;
  job->suspect = {blame::Suspect::Kind::segment, pool, size};
  job->begin = offset;
  job->end = offset + size;
  job->next_offset = round_down(offset, chunk_size());
  job->done = std::move(done);
  if (!blame::refuses(job->suspect)) return job;
  loop_.post([job, size] { job->done(blame::refusal(cat("making a segment of ", format_bytes(size)))); });
  return nullptr;
}

void SegmentStore::add(const broker::SegmentAdded& added, const std::shared_ptr<memory::Provider>& provider,
                       Done done) {
  assert(!has(added.segment));
  const auto job = new_job(added.segment, added.pool, 0, added.sparse ? 0 : added.size, std::move(done));
  if (!job) return;
  job->entry.size = added.size;
  if (provider->traits().through_driver) return create_on_device(job, provider);
  // The broker has already counted retired memory as room.
  after_retirements([this, job, provider] { loop_.work([this, job, provider] { start(job, provider.get()); }); });
}

void SegmentStore::commit(const broker::RangeAdded& added, broker::PoolId pool, Done done) {
  const auto job = new_job(added.segment, pool, added.offset, added.size, std::move(done));
  if (!job) return;
  job->is_range = true;
  job->entry = segments_.at(added.segment);
  // Besides, the range itself may still be being punched.
  after_retirements([this, job] { loop_.work([this, job] { start(job, nullptr); }); });
}

// Such a segment comes committed, and the driver's thread has freed what was retired before it.
void SegmentStore::create_on_device(const std::shared_ptr<Job>& job,
                                    const std::shared_ptr<memory::Provider>& provider) {
  job->entry.through_driver = true;
  if (provider->takes_host_memory()) job->attempt([&] { require_headroom(job->entry.size); });
  driver_.run([this, job, provider]() -> Task {
    if (!job->failed) job->attempt([&] { job->entry.segment = provider->create(job->id, job->entry.size); });
    return [this, job] { deliver(*job); };
  });
}

void SegmentStore::start(const std::shared_ptr<Job>& job, memory::Provider* provider) {
  const std::uint64_t size = job->end - job->begin;
  job->attempt([&] {
    if (size > chunk_size()) require_headroom(size);
    if (provider != nullptr) job->entry.segment = provider->create(job->id, job->entry.size);
  });
  const auto count =
      static_cast<unsigned>(std::clamp<std::uint64_t>(round_up(size, chunk_size()) / chunk_size(), 1, workers_));
  job->workers = count;
  for (unsigned worker = 1; worker < count; ++worker) {
    loop_.work([this, job, last = worker + 1 >= usable_cores()] { commit_next_chunk(job, last); });
  }
  commit_next_chunk(job, false);
}

void SegmentStore::commit_next_chunk(const std::shared_ptr<Job>& job, bool takes_last_core) {
  const auto again = [this, job, takes_last_core] { commit_next_chunk(job, takes_last_core); };
  const Nanos request = last_request_.load(std::memory_order_relaxed);
  if (takes_last_core && request > job->since && monotonic_now() - request < kQuiet && job->next_offset < job->end &&
      !job->failed) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    return loop_.work(again);
  }

  const std::uint64_t offset = job->next_offset.fetch_add(chunk_size());
  if (job->failed || offset >= job->end) {
    if (--job->workers == 0) finish(job);
    return;
  }
  job->attempt([&] {
    // Others may take memory while a large segment is being committed.
    const std::uint64_t begin = std::max(offset, job->begin);
    const std::uint64_t size = std::min(offset + chunk_size(), job->end) - begin;
    const AtExit committed([&] { bytes_being_committed_ -= size; });
    require_headroom(bytes_being_committed_ += size);
    job->entry.segment->commit(begin, size);
  });
  if (job->next_offset >= job->end) return again();
  loop_.work(again);
}

void SegmentStore::finish(const std::shared_ptr<Job>& job) {
  if (job->failed && job->entry.segment && !job->is_range)
    std::exchange(job->entry.segment, {})->discard(0, job->entry.size);
  loop_.post([this, job] { deliver(*job); });
}

void SegmentStore::deliver(Job& job) {
  if (!job.failed && !job.is_range) segments_[job.id] = std::move(job.entry);
  job.done(job.failure);
}

// Shared memory is charged to the daemon's cgroup, and past its limit the kernel kills instead of refusing.
void SegmentStore::require_headroom(std::uint64_t bytes) const {
  const memory::SystemMemory::Headroom headroom = system_.headroom();
  if (bytes + margin_ <= headroom.bytes) return;
  fail(Code::out_of_memory, headroom.limited_by, " leaves only ",
       format_bytes(headroom.bytes - std::min(headroom.bytes, margin_)));
}

std::optional<std::uint64_t> SegmentStore::headroom() const {
  try {
    const std::uint64_t bytes = system_.headroom().bytes;
    return bytes - std::min(bytes, margin_);
  } catch (const Error&) {
    return std::nullopt;
  }
}

std::string SegmentStore::memory_shortage() const {
  try {
    const memory::SystemMemory::Headroom headroom = system_.headroom();
    if (headroom.bytes >= margin_ / 2) return "";
    return cat(headroom.limited_by,
               " leaves the daemon no room for more buffers, names or tickets; remove some, or raise it");
  } catch (const Error&) {
    // Out of descriptors, it cannot tell. That shortage has its own refusals.
    return "";
  }
}

std::shared_ptr<const memory::Segment> SegmentStore::share(broker::SegmentId id) const {
  const auto found = segments_.find(id);
  if (found == segments_.end()) fail(Code::unavailable, "segment ", id, " was lost in a restart");
  return found->second.segment;
}

void SegmentStore::spare(broker::SegmentId id) {
  if (const auto found = segments_.find(id); found != segments_.end()) found->second.spared = true;
}

std::uint64_t SegmentStore::retire(broker::SegmentId id) {
  auto node = segments_.extract(id);
  if (node.empty()) return 0;
  const std::uint64_t size = node.mapped().size;
  if (node.mapped().through_driver) {
    driver_.run([segment = std::move(node.mapped().segment)]() mutable -> Task {
      segment.reset();
      return {};
    });
    return size;
  }
  free_on_worker([entry = std::move(node.mapped())]() mutable {
    if (!entry.spared) entry.segment->discard(0, entry.size);
    entry.segment.reset();
  });
  return size;
}

void SegmentStore::punch(broker::SegmentId id, std::vector<broker::Range> ranges) {
  const auto found = segments_.find(id);
  if (found == segments_.end() || ranges.empty()) return;
  free_on_worker([segment = found->second.segment, ranges = std::move(ranges)] {
    for (const broker::Range& range : ranges) segment->discard(range.place.offset, range.size);
  });
}

void SegmentStore::free_on_worker(Task work) {
  const std::uint64_t number = ++retirements_;
  unfinished_retirements_.insert(number);
  loop_.work([this, number, work = std::move(work)] {
    work();
    loop_.post([this, number] {
      unfinished_retirements_.erase(number);
      auto& tasks = tasks_by_last_retirement_;
      while (!tasks.empty() &&
             (unfinished_retirements_.empty() || tasks.begin()->first < *unfinished_retirements_.begin())) {
        tasks.extract(tasks.begin()).mapped()();
      }
    });
  });
}

void SegmentStore::after_retirements(Task task) {
  if (unfinished_retirements_.empty()) return task();
  tasks_by_last_retirement_.emplace(retirements_, std::move(task));
}

}  // namespace tensord::daemon
