#include "memory/cuda/driver.hpp"

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <cstdlib>
#include <mutex>

#include "base/fail.hpp"
#include "base/text.hpp"
#include "memory/cuda/gpu.hpp"

namespace tensord::memory::cuda {
namespace {

std::atomic<bool> started = false;
std::atomic<bool> forked = false;
std::atomic<bool> failed_to_start = false;

void* open_library() { return ::dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL); }

[[noreturn]] void fail_forked() {
  fail(
      Code::unsupported,
      "CUDA does not work in a process that was forked after its parent had used it; fork first, or spawn the process");
}

std::string name_of(const Driver& functions, CUresult result) {
  const char* name = nullptr;
  functions.cuGetErrorName(result, &name);
  return name != nullptr ? name : cat("error ", static_cast<int>(result));
}

std::string visibility_note() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return visible != nullptr ? cat(" (CUDA_VISIBLE_DEVICES is ", quote(visible), ")") : "";
}

Driver load() {
  void* library = open_library();
  if (library == nullptr) {
    fail(Code::unsupported, "cuda memory needs the NVIDIA driver, and libcuda.so.1 cannot be loaded (",
         printable(::dlerror()), "); install it, or give the container its GPU");
  }
  const auto find = [library](const char* name) {
    void* function = ::dlsym(library, name);
    if (function == nullptr) fail(Code::unsupported, "the NVIDIA driver lacks ", name, "; install 470 or later");
    return function;
  };
  Driver functions;
#define TENSORD_CUDA_FIND(name, ...) functions.name = reinterpret_cast<decltype(functions.name)>(find(#name));
  TENSORD_CUDA_FUNCTIONS(TENSORD_CUDA_FIND)
#undef TENSORD_CUDA_FIND
  functions.cuCtxRecordEvent =
      reinterpret_cast<decltype(functions.cuCtxRecordEvent)>(::dlsym(library, "cuCtxRecordEvent"));

  started = true;
  const CUresult result = functions.cuInit(0);
  failed_to_start = false;
  if (result == CUDA_SUCCESS) return functions;
  started = false;
  // Another library of the parent had started it.
  if (result == CUDA_ERROR_NOT_INITIALIZED) fail_forked();
  if (result == CUDA_ERROR_NO_DEVICE || result == CUDA_ERROR_STUB_LIBRARY)
    fail(Code::unsupported, "cuda memory needs a GPU, and the NVIDIA driver finds none", visibility_note());
  failed_to_start = true;
  fail(Code::unsupported, "the NVIDIA driver does not start: ", name_of(functions, result), "; check with nvidia-smi");
}

// As nvidia-smi prints it.
std::string format_uuid(const CUuuid& uuid) {
  std::string text = "GPU";
  for (std::size_t at = 0; at < sizeof uuid.bytes; ++at) {
    if (at == 0 || at == 4 || at == 6 || at == 8 || at == 10) text += '-';
    for (const int shift : {4, 0}) text += "0123456789abcdef"[static_cast<unsigned char>(uuid.bytes[at]) >> shift & 15];
  }
  return text;
}

std::vector<DeviceInfo> list_gpus() {
  int count = 0;
  TENSORD_CUDA(cuDeviceGetCount, &count);
  std::vector<DeviceInfo> gpus;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    CUuuid uuid{};
    std::size_t bytes = 0;
    TENSORD_CUDA(cuDeviceGetUuid_v2, &uuid, device_at(ordinal));
    TENSORD_CUDA(cuDeviceTotalMem_v2, &bytes, device_at(ordinal));
    gpus.push_back({ordinal, format_uuid(uuid), bytes});
  }
  return gpus;
}

// A child runs its handlers in the order of their registration, and the library's others let go of GPU memory.
[[gnu::constructor(101)]] void watch_forks() {
  ::pthread_atfork(nullptr, nullptr, [] { forked = started.load(); });
}

}  // namespace

const Driver& driver() {
  if (inherited()) fail_forked();
  static const Driver functions = load();
  return functions;
}

bool is_installed() { return open_library() != nullptr; }
bool has_failed_to_start() { return failed_to_start; }

bool inherited() noexcept { return forked.load(std::memory_order_relaxed); }

void check(CUresult result, const char* function) {
  if (result == CUDA_SUCCESS) return;
  const std::string what = cat(function, " gave ", name_of(driver(), result));
  if (result == CUDA_ERROR_OUT_OF_MEMORY) fail(Code::out_of_memory, "the GPU is out of memory (", what, ")");
  if (result == CUDA_ERROR_NOT_SUPPORTED) fail(Code::unsupported, "the GPU or its driver cannot do this (", what, ")");
  if (result == CUDA_ERROR_ILLEGAL_ADDRESS) {
    fail(Code::system, "CUDA has failed for good in this process, as it does after a write to a read-only tensor (",
         what, "); restart the process");
  }
  fail(Code::system, "CUDA failed: ", what);
}

CUdevice device_at(int ordinal) {
  CUdevice device = 0;
  TENSORD_CUDA(cuDeviceGet, &device, ordinal);
  return device;
}

int attribute_of(CUdevice device, CUenum attribute) {
  int value = 0;
  TENSORD_CUDA(cuDeviceGetAttribute, &value, attribute, device);
  return value;
}

CUmemAllocationProp allocation_properties(int ordinal) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = ordinal;
  return properties;
}

std::size_t granularity_of(int ordinal) {
  const CUmemAllocationProp properties = allocation_properties(ordinal);
  std::size_t granularity = 0;
  TENSORD_CUDA(cuMemGetAllocationGranularity, &granularity, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
  return granularity;
}

const std::vector<DeviceInfo>& visible_gpus() {
  driver();
  // Never destroyed: tensors may be released after static destructors have run.
  static const auto* const gpus = new std::vector(list_gpus());
  return *gpus;
}

const DeviceInfo& find_gpu(int ordinal) {
  const std::vector<DeviceInfo>& gpus = visible_gpus();
  if (ordinal >= 0 && ordinal < std::ssize(gpus)) return gpus[ordinal];
  fail(Code::unsupported, "there is no cuda:", ordinal, ": this process sees ", gpus.size(),
       gpus.size() == 1 ? " GPU" : " GPUs", visibility_note());
}

const DeviceInfo& find_gpu(std::string_view uuid) {
  for (const DeviceInfo& gpu : visible_gpus()) {
    if (gpu.uuid == uuid) return gpu;
  }
  fail(Code::unsupported, "this process cannot see ", printable(uuid), visibility_note(),
       "; make that GPU visible to it, or use another");
}

}  // namespace tensord::memory::cuda
