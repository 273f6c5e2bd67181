#pragma once

#include "memory/cuda/driver.hpp"
#include "memory/cuda/gpu.hpp"

namespace tensord::memory::cuda {

// Makes a context current for a scope. The thread's capture mode is relaxed meanwhile, or an ordinary call here could
// break a graph that another thread is capturing.
class InContext {
 public:
  explicit InContext(CUcontext context) : driver_(driver()) {
    TENSORD_CUDA(cuCtxPushCurrent_v2, context);
    driver_.cuThreadExchangeStreamCaptureMode(&mode_);
  }
  InContext(const InContext&) = delete;
  InContext& operator=(const InContext&) = delete;
  ~InContext() {
    driver_.cuThreadExchangeStreamCaptureMode(&mode_);
    CUcontext popped = nullptr;
    driver_.cuCtxPopCurrent_v2(&popped);
  }

 private:
  const Driver& driver_;
  CUenum mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// For destructors. The driver may be shutting down, or be a parent process's.
template <class Undo>
void clean_up(CUcontext context, Undo undo) noexcept {
  if (inherited()) return;
  try {
    const InContext scope(context);
    undo(driver());
  } catch (const std::exception&) {
    // What it would have freed goes with the context.
  }
}

inline bool is_default(Stream stream) { return reinterpret_cast<std::uintptr_t>(stream) <= kPerThreadStream; }

// A thread's own default stream cannot be named from another thread. The legacy one is ordered with all of them.
inline CUstream native(Stream stream) {
  return is_default(stream) ? reinterpret_cast<CUstream>(kLegacyStream) : static_cast<CUstream>(stream);
}

inline CUdeviceptr address_of(const std::byte* data) { return reinterpret_cast<CUdeviceptr>(data); }

inline bool is_done(CUresult result, const char* function) {
  if (result != CUDA_ERROR_NOT_READY) check(result, function);
  return result == CUDA_SUCCESS;
}

// The calls need the context to be current. The destructor does not.
class Event {
 public:
  explicit Event(CUcontext context) : context_(context) {
    TENSORD_CUDA(cuEventCreate, &event_, CU_EVENT_DISABLE_TIMING | CU_EVENT_BLOCKING_SYNC);
  }
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event() {
    clean_up(context_, [this](const Driver& cu) { cu.cuEventDestroy_v2(event_); });
  }

  [[nodiscard]] CUevent get() const { return event_; }
  void record(Stream stream) const { TENSORD_CUDA(cuEventRecord, event_, native(stream)); }
  [[nodiscard]] bool is_complete() const { return is_done(driver().cuEventQuery(event_), "cuEventQuery"); }
  void wait() const { TENSORD_CUDA(cuEventSynchronize, event_); }

 private:
  CUcontext context_;
  CUevent event_ = nullptr;
};

}  // namespace tensord::memory::cuda
