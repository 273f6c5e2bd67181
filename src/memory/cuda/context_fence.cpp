#include "memory/cuda/context_fence.hpp"

#include <condition_variable>
#include <mutex>
#include <optional>
#include <thread>

#include "base/fail.hpp"
#include "base/parallel.hpp"
#include "memory/cuda/stream_fence.hpp"

namespace tensord::memory::cuda {
namespace {

constexpr std::chrono::milliseconds kPauseForCapture(1);

CUresult record_context(CUcontext context, const Event& event) {
  const auto record = driver().cuCtxRecordEvent;
  return record != nullptr ? record(context, event.get()) : CUDA_ERROR_NOT_SUPPORTED;
}

}  // namespace

// Waits for the context in rounds. A round covers all work that was queued before it was asked for.
class ContextFences::Waiter {
 public:
  explicit Waiter(CUcontext context) : context_(context) {}

  std::uint64_t ask() {
    const std::lock_guard lock(mutex_);
    try {
      if (done_ == asked_ && !failure_) start_background_thread([this] { run(); });
    } catch (const std::system_error& error) {
      fail_system("cannot start a thread to wait for the GPU", error.code().value());
    }
    return ++asked_;
  }

  bool is_done(std::uint64_t round, bool wait) {
    std::unique_lock lock(mutex_);
    if (wait) ended_.wait(lock, [&] { return done_ >= round || failure_; });
    if (done_ < round && failure_) throw Error(failure_->code(), failure_->what());
    return done_ >= round;
  }

 private:
  void run() {
    std::unique_lock lock(mutex_);
    while (done_ < asked_ && !failure_) {
      const std::uint64_t round = asked_;
      lock.unlock();
      std::optional<Error> failure = synchronize();
      lock.lock();
      failure_ = std::move(failure);
      if (!failure_) done_ = round;
      ended_.notify_all();
    }
  }

  [[nodiscard]] std::optional<Error> synchronize() const {
    try {
      const InContext scope(context_);
      CUresult result = CUDA_SUCCESS;
      while ((result = driver().cuCtxSynchronize()) == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
        std::this_thread::sleep_for(kPauseForCapture);
      check(result, "cuCtxSynchronize");
      return std::nullopt;
    } catch (const Error& error) {
      return error;
    }
  }

  CUcontext context_;
  std::mutex mutex_;
  std::condition_variable ended_;
  std::uint64_t asked_ = 0;
  std::uint64_t done_ = 0;
  std::optional<Error> failure_;
};

// Like a stream's fence, it takes its place only once no capture is under way.
class ContextFences::ContextFence final : public Fence {
 public:
  ContextFence(CUcontext context, Waiter& waiter) : context_(context), waiter_(waiter) {}

  bool complete() override {
    try {
      return advance(false);
    } catch (const Error&) {
      return false;
    }
  }

  void wait() override {
    if (!advance(true)) fail_for_capture();
  }

  [[nodiscard]] bool failed() const override { return failure_.has_value(); }

 private:
  bool advance(bool wait) {
    if (failure_) throw Error(*failure_);
    if (done_) return true;
    try {
      const InContext scope(context_);
      if (!event_ && round_ == 0 && !mark()) return false;
      if (round_ != 0) return done_ = waiter_.is_done(round_, wait);
      if (wait) event_->wait();
      return done_ = wait || event_->is_complete();
    } catch (const Error& error) {
      failure_ = error;
      throw;
    }
  }

  bool mark() {
    if (is_capturing(nullptr)) return false;
    const CUresult result = record_context(context_, event_.emplace(context_));
    if (result == CUDA_SUCCESS) return true;
    event_.reset();
    if (result == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) return false;
    if (result != CUDA_ERROR_NOT_SUPPORTED) check(result, "cuCtxRecordEvent");
    round_ = waiter_.ask();
    return true;
  }

  CUcontext context_;
  Waiter& waiter_;
  std::optional<Event> event_;
  std::uint64_t round_ = 0;
  std::optional<Error> failure_;
  bool done_ = false;
};

ContextFences::ContextFences(CUcontext context) : context_(context), waiter_(std::make_unique<Waiter>(context)) {}
ContextFences::~ContextFences() = default;

std::unique_ptr<Fence> ContextFences::fence() noexcept {
  auto fence = std::make_unique<ContextFence>(context_, *waiter_);
  if (fence->complete()) return nullptr;
  return fence;
}

void ContextFences::order_before(Stream later) {
  require_not_capturing(nullptr);
  const Event event(context_);
  if (record_context(context_, event) == CUDA_SUCCESS)
    return TENSORD_CUDA(cuStreamWaitEvent, native(later), event.get(), 0);
  if (const std::unique_ptr<Fence> all = fence()) all->wait();
}

}  // namespace tensord::memory::cuda
