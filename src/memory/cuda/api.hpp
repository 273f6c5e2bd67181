#pragma once

#include <array>
#include <cstddef>

// The part of the CUDA driver's binary interface that tensord calls, under NVIDIA's names. It is declared here so that
// building needs no toolkit. tests/cuda_api compares every constant, struct and function with the toolkit's cuda.h.
//
// NOLINTBEGIN(readability-identifier-naming,bugprone-macro-parentheses)
namespace tensord::memory::cuda {

#define TENSORD_CUDA_CONSTANTS(X)                                         \
  X(CUDA_SUCCESS, 0)                                                      \
  X(CUDA_ERROR_OUT_OF_MEMORY, 2)                                          \
  X(CUDA_ERROR_NOT_INITIALIZED, 3)                                        \
  X(CUDA_ERROR_STUB_LIBRARY, 34)                                          \
  X(CUDA_ERROR_NO_DEVICE, 100)                                            \
  X(CUDA_ERROR_NOT_READY, 600)                                            \
  X(CUDA_ERROR_ILLEGAL_ADDRESS, 700)                                      \
  X(CUDA_ERROR_NOT_SUPPORTED, 801)                                        \
  X(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, 900)                           \
  X(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, 906)                              \
  X(CU_DEVICE_ATTRIBUTE_INTEGRATED, 18)                                   \
  X(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 102)         \
  X(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, 103) \
  X(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, 110)     \
  X(CU_EVENT_BLOCKING_SYNC, 1)                                            \
  X(CU_EVENT_DISABLE_TIMING, 2)                                           \
  X(CU_MEMHOSTREGISTER_PORTABLE, 1)                                       \
  X(CU_MEMHOSTREGISTER_READ_ONLY, 8)                                      \
  X(CU_MEMORYTYPE_HOST, 1)                                                \
  X(CU_MEMORYTYPE_DEVICE, 2)                                              \
  X(CU_MEM_ACCESS_FLAGS_PROT_READ, 1)                                     \
  X(CU_MEM_ACCESS_FLAGS_PROT_READWRITE, 3)                                \
  X(CU_MEM_ALLOCATION_TYPE_PINNED, 1)                                     \
  X(CU_MEM_ALLOC_GRANULARITY_MINIMUM, 0)                                  \
  X(CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 1)                          \
  X(CU_MEM_LOCATION_TYPE_DEVICE, 1)                                       \
  X(CU_STREAM_CAPTURE_MODE_RELAXED, 2)                                    \
  X(CU_STREAM_CAPTURE_STATUS_NONE, 0)

// Each of the driver's enums is as wide as this.
using CUenum = unsigned;
#define TENSORD_CUDA_CONSTANT(name, value) inline constexpr CUenum name = value;
TENSORD_CUDA_CONSTANTS(TENSORD_CUDA_CONSTANT)
#undef TENSORD_CUDA_CONSTANT

using CUresult = CUenum;
using CUdevice = int;
using CUdeviceptr = unsigned long long;
using CUmemGenericAllocationHandle = unsigned long long;
using CUcontext = struct OpaqueContext*;
using CUevent = struct OpaqueEvent*;
using CUstream = struct OpaqueStream*;

// The default streams' handles.
inline constexpr std::size_t kLegacyStream = 1;
inline constexpr std::size_t kPerThreadStream = 2;

struct CUuuid {
  std::array<char, 16> bytes;
};

struct CUmemLocation {
  CUenum type;
  int id;
};

struct CUmemAccessDesc {
  CUmemLocation location;
  CUenum flags;
};

struct CUmemAllocationProp {
  CUenum type;
  CUenum requestedHandleTypes;
  CUmemLocation location;
  void* win32HandleMetaData;
  struct {
    unsigned char compressionType;
    unsigned char gpuDirectRDMACapable;
    std::array<unsigned char, 6> rest;
  } allocFlags;
};

struct CUDA_MEMCPY2D {
  std::size_t srcXInBytes, srcY;
  CUenum srcMemoryType;
  const void* srcHost;
  CUdeviceptr srcDevice;
  void* srcArray;
  std::size_t srcPitch, dstXInBytes, dstY;
  CUenum dstMemoryType;
  void* dstHost;
  CUdeviceptr dstDevice;
  void* dstArray;
  std::size_t dstPitch, WidthInBytes, Height;
};

using CUflags = unsigned long long;

// The name and the parameters of each. The library also exports older functions under these names without their
// suffix, so each is spelled in full.
#define TENSORD_CUDA_FUNCTIONS(X)                                                                 \
  X(cuInit, unsigned)                                                                             \
  X(cuGetErrorName, CUresult, const char**)                                                       \
  X(cuDeviceGetCount, int*)                                                                       \
  X(cuDeviceGet, CUdevice*, int)                                                                  \
  X(cuDeviceGetAttribute, int*, CUenum, CUdevice)                                                 \
  X(cuDeviceGetUuid_v2, CUuuid*, CUdevice)                                                        \
  X(cuDeviceTotalMem_v2, std::size_t*, CUdevice)                                                  \
  X(cuDeviceCanAccessPeer, int*, CUdevice, CUdevice)                                              \
  X(cuDevicePrimaryCtxRetain, CUcontext*, CUdevice)                                               \
  X(cuCtxGetCurrent, CUcontext*)                                                                  \
  X(cuCtxGetDevice, CUdevice*)                                                                    \
  X(cuCtxPushCurrent_v2, CUcontext)                                                               \
  X(cuCtxPopCurrent_v2, CUcontext*)                                                               \
  X(cuCtxSynchronize, void)                                                                       \
  X(cuThreadExchangeStreamCaptureMode, CUenum*)                                                   \
  X(cuMemGetAllocationGranularity, std::size_t*, const CUmemAllocationProp*, CUenum)              \
  X(cuMemCreate, CUmemGenericAllocationHandle*, std::size_t, const CUmemAllocationProp*, CUflags) \
  X(cuMemRelease, CUmemGenericAllocationHandle)                                                   \
  X(cuMemExportToShareableHandle, void*, CUmemGenericAllocationHandle, CUenum, CUflags)           \
  X(cuMemImportFromShareableHandle, CUmemGenericAllocationHandle*, void*, CUenum)                 \
  X(cuMemAddressReserve, CUdeviceptr*, std::size_t, std::size_t, CUdeviceptr, CUflags)            \
  X(cuMemAddressFree, CUdeviceptr, std::size_t)                                                   \
  X(cuMemMap, CUdeviceptr, std::size_t, std::size_t, CUmemGenericAllocationHandle, CUflags)       \
  X(cuMemUnmap, CUdeviceptr, std::size_t)                                                         \
  X(cuMemSetAccess, CUdeviceptr, std::size_t, const CUmemAccessDesc*, std::size_t)                \
  X(cuMemHostAlloc, void**, std::size_t, unsigned)                                                \
  X(cuMemHostRegister_v2, void*, std::size_t, unsigned)                                           \
  X(cuMemHostUnregister, void*)                                                                   \
  X(cuMemsetD8Async, CUdeviceptr, unsigned char, std::size_t, CUstream)                           \
  X(cuMemcpyHtoDAsync_v2, CUdeviceptr, const void*, std::size_t, CUstream)                        \
  X(cuMemcpyDtoHAsync_v2, void*, CUdeviceptr, std::size_t, CUstream)                              \
  X(cuMemcpyDtoDAsync_v2, CUdeviceptr, CUdeviceptr, std::size_t, CUstream)                        \
  X(cuMemcpy2DAsync_v2, const CUDA_MEMCPY2D*, CUstream)                                           \
  X(cuEventCreate, CUevent*, unsigned)                                                            \
  X(cuEventDestroy_v2, CUevent)                                                                   \
  X(cuEventRecord, CUevent, CUstream)                                                             \
  X(cuEventQuery, CUevent)                                                                        \
  X(cuEventSynchronize, CUevent)                                                                  \
  X(cuStreamGetCtx, CUstream, CUcontext*)                                                         \
  X(cuStreamIsCapturing, CUstream, CUenum*)                                                       \
  X(cuStreamQuery, CUstream)                                                                      \
  X(cuStreamWaitEvent, CUstream, CUevent, unsigned)

// Those that drivers before 555 lack.
#define TENSORD_CUDA_NEWER_FUNCTIONS(X) X(cuCtxRecordEvent, CUcontext, CUevent)

struct Driver {
#define TENSORD_CUDA_MEMBER(name, ...) CUresult (*name)(__VA_ARGS__) = nullptr;
  TENSORD_CUDA_FUNCTIONS(TENSORD_CUDA_MEMBER)
  TENSORD_CUDA_NEWER_FUNCTIONS(TENSORD_CUDA_MEMBER)
#undef TENSORD_CUDA_MEMBER
};

}  // namespace tensord::memory::cuda
// NOLINTEND(readability-identifier-naming,bugprone-macro-parentheses)
