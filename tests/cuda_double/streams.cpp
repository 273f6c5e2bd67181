// Streams, events and graph capture.

#include <algorithm>

#include "double.hpp"

struct CUevent_st {
  CUctx_st* context = nullptr;
  std::shared_ptr<cuda_double::Work> mark;
  bool asked = false;
  CUstream_st* captured_on = nullptr;
};

namespace cuda_double {
namespace {

using WorkRef = std::shared_ptr<Work>;

bool captures(const CUstream_st* stream) { return stream->capture != CU_STREAM_CAPTURE_STATUS_NONE; }

void break_capture_if(bool condition, CUstream_st* stream, CUresult code) {
  if (condition) stream->capture = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
  require(!condition, code);
}

CUstream_st& find(CUstream stream) {
  if (stream == nullptr || stream == CU_STREAM_LEGACY) return *context().legacy;
  if (stream == CU_STREAM_PER_THREAD) {
    thread_local std::array<CUstream_st*, kGpus> own_defaults{};
    CUstream_st*& own = own_defaults.at(context().gpu);
    if (own == nullptr) state().streams.insert(own = new CUstream_st{&context()});
    return *own;
  }
  if (!state().streams.contains(stream)) die("a stale stream");
  return *stream;
}

CUevent_st& find(CUevent event) {
  if (!state().events.contains(event)) die("a stale event");
  return *event;
}

// The streams that work on this one is implicitly ordered with.
std::vector<CUstream_st*> ordered_with(CUstream_st& stream) {
  if (&stream != stream.context->legacy)
    return stream.blocking ? std::vector{stream.context->legacy} : std::vector<CUstream_st*>{};
  std::vector<CUstream_st*> others;
  for (CUstream_st* other : state().streams) {
    if (other != &stream && other->context == stream.context && other->blocking) others.push_back(other);
  }
  return others;
}

// Null on a stream that captures, where work is not run.
WorkRef append(CUstream handle, Work work) {
  CUstream_st& stream = find(handle);
  require(stream.context == &context(), CUDA_ERROR_INVALID_HANDLE);
  if (captures(&stream)) return nullptr;
  work.after.push_back(stream.last);
  for (CUstream_st* other : ordered_with(stream)) {
    break_capture_if(captures(other), other, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    work.after.push_back(other->last);
  }
  return stream.last = std::make_shared<Work>(std::move(work));
}

void run_on_host(Work& work) {
  std::unique_lock lock(state().mutex, std::adopt_lock);
  if (!std::exchange(work.running, true)) {
    lock.unlock();
    in_host_function = true;
    work.run();
    in_host_function = false;
    lock.lock();
    work.done = true;
    state().host_function_ended.notify_all();
  }
  state().host_function_ended.wait(lock, [&] { return work.done; });
  lock.release();
}

enum class Effort { none, device_work, all };

// Runs the work and all before it, as far as the effort goes. Returns whether it is done.
bool run_up_to(const WorkRef& goal, Effort effort) {
  std::vector<WorkRef> path{goal};
  while (!path.empty()) {
    const WorkRef work = path.back();
    if (!work || work->done) {
      path.pop_back();
    } else if (const auto before = std::ranges::find_if(work->after, [](const WorkRef& it) { return it && !it->done; });
               before != work->after.end()) {
      path.push_back(*before);
    } else if (work->run && effort < (work->on_host ? Effort::all : Effort::device_work)) {
      return false;
    } else if (work->on_host) {
      run_on_host(*work);
      work->after.clear();
    } else {
      if (work->run) work->run();
      *work = {.done = true};
    }
  }
  return true;
}

void finish(const CUctx_st& owner, WorkRef work, Effort effort) {  // NOLINT(performance-unnecessary-value-param)
  const bool done = run_up_to(work, effort);
  require(owner.sticky == CUDA_SUCCESS, owner.sticky);
  require(done, CUDA_ERROR_NOT_READY);
}

void finish(CUevent_st& event, Effort effort) {
  unsafe_during_capture();
  break_capture_if(event.captured_on != nullptr, event.captured_on, CUDA_ERROR_CAPTURED_EVENT);
  finish(*event.context, event.mark, effort);
}

CUstream_st& running(CUstream handle) {
  unsafe_during_capture();
  CUstream_st& stream = find(handle);
  break_capture_if(captures(&stream), &stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  return stream;
}

// It breaks every capture in the context, whatever the thread's mode.
WorkRef mark_all_of(const CUctx_st& owner) {
  auto mark = std::make_shared<Work>();
  for (CUstream_st* stream : state().streams) {
    if (stream->context != &owner) continue;
    break_capture_if(captures(stream), stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    mark->after.push_back(stream->last);
  }
  std::erase_if(state().orphans, [](const auto& orphan) { return !orphan.second || orphan.second->done; });
  for (const auto& [of, work] : state().orphans) {
    if (of == &owner) mark->after.push_back(work);
  }
  return mark;
}

}  // namespace

void unsafe_during_capture() {
  if (capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  for (CUstream_st* stream : state().streams)
    break_capture_if(captures(stream), stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

void queue(CUstream stream, std::function<void()> run) { append(stream, {.run = std::move(run)}); }

void synchronize(CUstream stream) { finish(*running(stream).context, append(stream, {}), Effort::all); }

}  // namespace cuda_double

using namespace cuda_double;

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return call(__func__, [&] {
    *stream = new CUstream_st{&context(), (flags & CU_STREAM_NON_BLOCKING) == 0};
    state().streams.insert(*stream);
  });
}

// It is not freed, so that no later stream hides a use of its handle.
CUresult cuStreamDestroy_v2(CUstream stream) {
  return call(__func__, [&] {
    static auto* const destroyed = new std::vector<CUstream>;
    destroyed->push_back(&find(stream));
    state().orphans.emplace_back(stream->context, stream->last);
    state().streams.erase(stream);
  });
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  return call(__func__, [&] { *context = find(stream).context; });
}

CUresult cuStreamQuery(CUstream stream) {
  return call(__func__, [&] {
    CUstream_st& found = running(stream);
    finish(*found.context, found.last, Effort::none);
  });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return call(__func__, [&] { synchronize(stream); });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  return call(__func__, [&] {
    require(flags == 0);
    break_capture_if(captures(&find(stream)), &find(stream), CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    break_capture_if(find(event).captured_on != nullptr, event->captured_on, CUDA_ERROR_CAPTURED_EVENT);
    append(stream, {.after = {event->mark}});
  });
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* data) {
  return call(__func__, [&] { append(stream, {.run = [=] { function(data); }, .on_host = true}); });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return call(__func__, [&] {
    require(std::ranges::none_of(ordered_with(find(stream)), captures), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    *status = find(stream).capture;
  });
}

CUresult cuStreamBeginCapture_v2(CUstream stream, CUstreamCaptureMode mode) {
  return call(__func__, [&] {
    require(mode == CU_STREAM_CAPTURE_MODE_GLOBAL, CUDA_ERROR_NOT_SUPPORTED);
    require(&find(stream) != context().legacy, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    find(stream).capture = CU_STREAM_CAPTURE_STATUS_ACTIVE;
  });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return call(__func__, [&] {
    *graph = nullptr;
    require(std::exchange(find(stream).capture, CU_STREAM_CAPTURE_STATUS_NONE) == CU_STREAM_CAPTURE_STATUS_ACTIVE,
            CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  });
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  return call(__func__, [&] { state().events.insert(*event = new CUevent_st{&context()}); });
}

CUresult cuEventDestroy_v2(CUevent event) {
  return call(__func__, [&] {
    state().events.erase(&find(event));
    delete event;
  });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return call(__func__, [&] {
    require(find(event).context == find(stream).context, CUDA_ERROR_INVALID_HANDLE);
    const WorkRef mark = append(stream, {});
    *event = {event->context, mark, false, mark ? nullptr : &find(stream)};
  });
}

CUresult cuCtxRecordEvent(CUcontext context, CUevent event) {
  return call(__func__, [&] {
    require(!state().old, CUDA_ERROR_NOT_SUPPORTED);
    require(find(event).context == context, CUDA_ERROR_INVALID_HANDLE);
    *event = {context, mark_all_of(*context)};
  });
}

CUresult cuCtxSynchronize() {
  return call(__func__, [&] { finish(context(), mark_all_of(context()), Effort::all); });
}

// Only the benchmarks use these two, so the event that is opened is simply complete.
CUresult cuIpcGetEventHandle(CUipcEventHandle* handle, CUevent event) {
  return call(__func__, [&] {
    find(event);
    *handle = {};
  });
}

CUresult cuIpcOpenEventHandle(CUevent* event, CUipcEventHandle /*handle*/) { return cuEventCreate(event, 0); }

CUresult cuEventQuery(CUevent event) {
  return call(__func__, [&] {
    finish(find(event), std::exchange(find(event).asked, true) ? Effort::device_work : Effort::none);
  });
}

CUresult cuEventSynchronize(CUevent event) {
  return call(__func__, [&] { finish(find(event), Effort::all); });
}

// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
