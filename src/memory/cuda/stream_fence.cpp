#include "memory/cuda/stream_fence.hpp"

#include <optional>

#include "base/fail.hpp"

namespace tensord::memory::cuda {
namespace {

// A garbage collector can release a tensor in the middle of a graph's capture. The event is then recorded later.
class StreamFence final : public Fence {
 public:
  StreamFence(CUcontext context, Stream stream) : context_(context), stream_(stream) {}

  bool complete() override {
    if (done_ || failure_) return done_;
    try {
      const InContext scope(context_);
      if (event_) {
        done_ = event_->is_complete();
      } else if (!is_capturing(stream_)) {
        mark();
      }
    } catch (const Error& error) {
      failure_ = error;
    }
    return done_;
  }

  void wait() override {
    if (done_) return;
    if (failure_) throw Error(*failure_);
    const InContext scope(context_);
    if (!event_) require_not_capturing(stream_);
    try {
      if (!event_) mark();
      if (event_) event_->wait();
    } catch (const Error& error) {
      failure_ = error;
      throw;
    }
    done_ = true;
  }

  [[nodiscard]] bool failed() const override { return failure_.has_value(); }

 private:
  void mark() {
    // Only an event is documented to cover the threads' own default streams.
    done_ = reinterpret_cast<std::uintptr_t>(stream_) != kPerThreadStream &&
            is_done(driver().cuStreamQuery(native(stream_)), "cuStreamQuery");
    if (!done_) event_.emplace(context_).record(stream_);
  }

  CUcontext context_;
  Stream stream_;
  std::optional<Event> event_;
  std::optional<Error> failure_;
  bool done_ = false;
};

}  // namespace

bool is_capturing(Stream stream) {
  CUenum status = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult result = driver().cuStreamIsCapturing(native(stream), &status);
  // The default stream says so while a stream that is ordered with it captures.
  if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) return true;
  check(result, "cuStreamIsCapturing");
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

void require_not_capturing(Stream stream) {
  if (is_capturing(stream)) fail_for_capture();
}

void fail_for_capture() {
  fail(Code::invalid_argument,
       "a CUDA graph is being captured on one of the tensor's streams, where work is recorded and not run; copy or "
       "publish the tensor before or after the capture");
}

std::unique_ptr<Fence> stream_fence(CUcontext context, Stream stream) noexcept {
  auto fence = std::make_unique<StreamFence>(context, stream);
  if (fence->complete()) return nullptr;
  return fence;
}

}  // namespace tensord::memory::cuda
