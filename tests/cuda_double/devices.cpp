// Starting up, devices and contexts, and what tests ask the double itself.

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <sstream>

#include "double.hpp"

namespace cuda_double {

thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
thread_local bool in_host_function = false;

namespace {

// No destructor, because tensors are released after those of thread_local objects have run.
thread_local std::array<CUctx_st*, 16> stack;
thread_local std::size_t depth = 0;

std::vector<std::string> split(const char* variable, char separator) {
  const char* value = std::getenv(variable);
  std::istringstream text(value != nullptr ? value : "");
  std::vector<std::string> parts;
  for (std::string part; std::getline(text, part, separator);) parts.push_back(part);
  return parts;
}

// GPU-a0a0a0a0-... and GPU-b1b1b1b1-...
unsigned char uuid_byte(int gpu) { return 0xa0 + 0x11 * gpu; }

int gpu_named(const std::string& name) {
  for (int gpu = 0; gpu < kGpus; ++gpu) {
    if (name == std::to_string(gpu) ||
        ((name.starts_with("GPU-") || name.starts_with("MIG-")) && name.substr(4, 2) == (gpu == 0 ? "a0" : "b1")))
      return gpu;
  }
  return -1;
}

void read_environment(State& all) {
  all.visible = {0, 1};
  if (std::getenv("CUDA_VISIBLE_DEVICES") != nullptr) all.visible.clear();
  for (const std::string& name : split("CUDA_VISIBLE_DEVICES", ',')) {
    if (gpu_named(name) < 0) break;
    all.visible.push_back(gpu_named(name));
  }
  for (const std::string& bytes : split("CUDA_DOUBLE_GRANULARITY", ',')) all.granularity = std::stoull(bytes);
  for (const std::string& bytes : split("CUDA_DOUBLE_MEMORY", ',')) all.capacity = std::stoull(bytes);
  for (const std::string& number : split("CUDA_DOUBLE_LACKS", ',')) all.lacking.insert(std::stoi(number));
  all.peers = std::getenv("CUDA_DOUBLE_PEERS") != nullptr;
  all.old = std::getenv("CUDA_DOUBLE_OLD") != nullptr;
  if (const auto parts = split("CUDA_DOUBLE_FAIL", ':'); parts.size() == 3)
    all.failures[{parts[0], std::stoull(parts[1])}] = static_cast<CUresult>(std::stoi(parts[2]));
  if (const char* path = std::getenv("CUDA_DOUBLE_LOG"))
    all.log = ::open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
}

// The child of a fork goes without, since another thread of its parent may have had the lock. It only counts its calls.
std::unique_lock<std::mutex> lock_state() {
  const pid_t owner = state().initialised_in;
  return owner != 0 && owner != ::getpid() ? std::unique_lock<std::mutex>() : std::unique_lock(state().mutex);
}

void wait_while_held(const char* name) {
  const std::vector<std::string> parts = split("CUDA_DOUBLE_HOLD", ':');
  if (parts.size() != 2 || parts[0] != name || ::access(parts[1].c_str(), F_OK) != 0) return;
  ::close(::open((parts[1] + ".reached").c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
  while (::access(parts[1].c_str(), F_OK) == 0) ::usleep(1000);
}

}  // namespace

State& state() {
  static auto* const all = new State;
  return *all;
}

void die(const char* why) {
  std::fprintf(stderr, "CUDA double: %s\n", why);
  std::abort();
}

CUresult call(const char* name, const std::function<void()>& body) {
  wait_while_held(name);
  State& all = state();
  const auto lock = lock_state();
  const bool is_init = std::strcmp(name, "cuInit") == 0;
  if (is_init && all.initialised_in == 0) read_environment(all);
  if (all.log >= 0) ::dprintf(all.log, "%s\n", name);
  ++all.calls[""];
  if (const auto failure = all.failures.find({name, ++all.calls[name]}); failure != all.failures.end())
    return failure->second;
  if (in_host_function) return CUDA_ERROR_NOT_PERMITTED;
  if (all.initialised_in != ::getpid() && !(is_init && all.initialised_in == 0)) return CUDA_ERROR_NOT_INITIALIZED;
  try {
    body();
    return CUDA_SUCCESS;
  } catch (const CUresult refusal) {
    return refusal;
  }
}

int gpu_at(int ordinal) {
  require(ordinal >= 0 && ordinal < std::ssize(state().visible), CUDA_ERROR_INVALID_DEVICE);
  return state().visible[ordinal];
}

CUctx_st& context() {
  require(depth > 0, CUDA_ERROR_INVALID_CONTEXT);
  require(stack[depth - 1]->sticky == CUDA_SUCCESS, stack[depth - 1]->sticky);
  return *stack[depth - 1];
}

}  // namespace cuda_double

using namespace cuda_double;

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

CUresult cuInit(unsigned flags) {
  return call(__func__, [&] {
    require(flags == 0);
    require(!state().visible.empty(), CUDA_ERROR_NO_DEVICE);
    state().initialised_in = ::getpid();
  });
}

CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = error == CUDA_ERROR_INVALID_VALUE     ? "CUDA_ERROR_INVALID_VALUE"
          : error == CUDA_ERROR_OUT_OF_MEMORY   ? "CUDA_ERROR_OUT_OF_MEMORY"
          : error == CUDA_ERROR_ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS"
          : error == CUDA_ERROR_NOT_SUPPORTED   ? "CUDA_ERROR_NOT_SUPPORTED"
                                                : nullptr;
  return *name != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetCount(int* count) {
  return call(__func__, [&] { *count = static_cast<int>(state().visible.size()); });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return call(__func__, [&] {
    gpu_at(ordinal);
    *device = ordinal;
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return call(__func__, [&] {
    gpu_at(device);
    *value = attribute == CU_DEVICE_ATTRIBUTE_INTEGRATED || state().lacking.contains(attribute) ? 0 : 1;
  });
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  return call(__func__, [&] { *can = gpu_at(device) != gpu_at(peer) && state().peers ? 1 : 0; });
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  return call(__func__, [&] { std::memset(uuid->bytes, uuid_byte(gpu_at(device)), sizeof uuid->bytes); });
}

CUresult cuDeviceTotalMem_v2(std::size_t* bytes, CUdevice device) {
  return call(__func__, [&] {
    gpu_at(device);
    *bytes = state().capacity;
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return call(__func__, [&] {
    CUctx_st& primary = state().contexts.at(gpu_at(device));
    if (!primary.retained) {
      primary = {.gpu = gpu_at(device), .retained = true, .legacy = new CUstream_st{&primary}};
      state().streams.insert(primary.legacy);
    }
    *context = &primary;
  });
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
  return call(__func__, [&] {
    const auto is_it = [&](const CUctx_st& known) { return &known == context && known.retained; };
    require(std::ranges::any_of(state().contexts, is_it), CUDA_ERROR_INVALID_CONTEXT);
    if (depth == stack.size()) die("contexts are pushed and not popped");
    stack[depth++] = context;
  });
}

CUresult cuCtxPopCurrent_v2(CUcontext* context) {
  return call(__func__, [&] {
    require(depth > 0, CUDA_ERROR_INVALID_CONTEXT);
    *context = stack[--depth];
  });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return call(__func__, [&] { *context = depth > 0 ? stack[depth - 1] : nullptr; });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return call(__func__, [&] {
    *device = static_cast<int>(std::ranges::find(state().visible, context().gpu) - state().visible.begin());
  });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return call(__func__, [&] { std::swap(*mode, capture_mode); });
}

// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

#pragma GCC visibility push(default)
extern "C" {

// How often a function has been called; "" counts them all.
std::uint64_t cuda_double_calls(const char* name) {
  const auto lock = lock_state();
  return state().calls[name];
}

// The nth call of the function from now gives this code.
void cuda_double_fail(const char* name, std::uint64_t nth, int code) {
  const auto lock = lock_state();
  state().failures[{name, state().calls[name] + nth}] = static_cast<CUresult>(code);
}

// How many handles, reservations, mappings and contexts pushed by this thread there are.
std::uint64_t cuda_double_objects() {
  const auto lock = lock_state();
  return state().handles.size() + state().reservations.size() + state().mappings.size() + depth;
}
}
#pragma GCC visibility pop
