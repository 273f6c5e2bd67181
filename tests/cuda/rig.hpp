#pragma once

#include <condition_variable>
#include <future>
#include <thread>

#include "support/cuda_app.hpp"
#include "support/spawn.hpp"
#include "support/tensors.hpp"

// For what only the double can show or stand.
#define ONLY_ON_THE_DOUBLE() \
  if (on_real_gpu()) GTEST_SKIP() << "it needs the driver's double"
#define NEEDS_TWO_GPUS() \
  if (gpu_count() < 2) GTEST_SKIP() << "it needs two GPUs"

namespace tensord::test {

inline const Placement kGpu{.device = "cuda:0"};

inline Placement gpu_stream(CUstream stream) { return {.device = "cuda:0", .stream = stream}; }

// The first pool is on GPU 0.
inline std::string gpu_config(std::string_view capacity = "64MiB", std::string_view more = "") {
  return cat("[pool.gpu]\nmemory = 'cuda'\ncapacity = '", capacity, "'\n", pool_config("64MiB", more));
}

inline std::function<void()> with_driver(const std::vector<std::string>& environment) {
  return [environment] {
    export_cuda_driver();
    for (const std::string& setting : environment) ::putenv(::strdup(setting.c_str()));
  };
}

// With its setting in a process's environment, the double's function of this name does not return there while it is
// held.
class HeldCall {
 public:
  explicit HeldCall(std::string function) : function_(std::move(function)) { hold(); }

  [[nodiscard]] std::string setting() const { return cat("CUDA_DOUBLE_HOLD=", function_, ":", folder_ / "held"); }
  [[nodiscard]] bool is_reached() const {
    return eventually([this] { return std::filesystem::exists(folder_ / "held.reached"); });
  }
  void hold() {
    std::filesystem::remove(folder_ / "held.reached");
    folder_.write("held", "");
  }
  void release() { std::filesystem::remove(folder_ / "held"); }

 private:
  std::string function_;
  TempDir folder_;
};

inline Client connect_with_cuda(const std::string& socket) {
  load_cuda_driver();
  return connect({.socket = socket});
}

inline Tensor on_host(const Tensor& tensor) { return tensor.to({.memory = Memory::mem}); }
inline Ints elements(const Tensor& tensor) { return ints(on_host(tensor)); }
inline Tensor numbers(Dims shape, int first = 0) { return count_up(empty(shape, DType::int32), first); }

inline std::uint64_t driver_calls(const char* name = "") {
  return reinterpret_cast<std::uint64_t (*)(const char*)>(::dlsym(load_cuda_driver(), "cuda_double_calls"))(name);
}

inline void fail_driver_call(const char* name, std::uint64_t nth, CUresult code) {
  reinterpret_cast<void (*)(const char*, std::uint64_t, int)>(::dlsym(load_cuda_driver(), "cuda_double_fail"))(
      name, nth, code);
}

inline std::uint64_t driver_objects() {
  return reinterpret_cast<std::uint64_t (*)()>(::dlsym(load_cuda_driver(), "cuda_double_objects"))();
}

// These two stand for kernels.
inline void queue_fill(const Tensor& tensor, char byte, CUstream stream) {
  CUDA(cuMemsetD8Async, device_pointer(tensor.raw_data()), byte, tensor.nbytes(), stream);
}

inline void queue_copy(const Tensor& to, const Tensor& from, CUstream stream) {
  CUDA(cuMemcpyDtoDAsync_v2, device_pointer(to.raw_data()), device_pointer(from.raw_data()), to.nbytes(), stream);
}

// Holds up what is queued behind it on a stream, as a long kernel would. A driver may make other streams wait for a
// host function too, so after `patience` it opens by itself and fails the test, which would otherwise hang.
class Gate {
 public:
  explicit Gate(CUstream stream, Seconds patience = Seconds(20)) : stream_(stream), patience_(patience) {
    const auto hold = [](void* gate) { static_cast<Gate*>(gate)->hold(); };
    CUDA(cuLaunchHostFunc, stream, hold, this);
  }
  Gate(const Gate&) = delete;
  Gate& operator=(const Gate&) = delete;
  ~Gate() {
    finish();
    EXPECT_FALSE(gave_up_.load()) << "the test waited for a gate that it had not opened";
  }

  // The stream may then go on. On the double it still runs only when it is waited for.
  void open() {
    const std::lock_guard lock(mutex_);
    open_ = true;
    opened_.notify_all();
  }
  void finish() {
    open();
    CUDA_FUNCTION(cuStreamSynchronize)(stream_);
  }

 private:
  void hold() {
    std::unique_lock lock(mutex_);
    gave_up_ = !opened_.wait_for(lock, patience_, [this] { return open_; });
  }

  CUstream stream_;
  Seconds patience_;
  std::mutex mutex_;
  std::condition_variable opened_;
  bool open_ = false;
  std::atomic<bool> gave_up_ = false;
};

class Cuda : public testing::Test {
 protected:
  Daemon daemon{gpu_config(), export_cuda_driver};
  Client client = connect_with_cuda(daemon.socket());
  OnGpu context;
};

}  // namespace tensord::test
