// Virtual memory, pinned memory and copies.

#include <fcntl.h>
#include <linux/mman.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "double.hpp"

namespace cuda_double {
namespace {

struct Header {
  std::uint64_t magic = 0x616475632d6f6e;
  std::int64_t gpu = 0;
  std::int64_t for_rdma = 0;
};

// Tells an exported descriptor and its duplicates from one that was opened again, which the driver would not know.
constexpr off_t kPosition = 77;

std::size_t page() { return ::sysconf(_SC_PAGESIZE); }
std::uintptr_t number(const void* address) { return reinterpret_cast<std::uintptr_t>(address); }

void map_bytes(Allocation& allocation) {
  void* bytes =
      ::mmap(nullptr, allocation.size, PROT_READ | PROT_WRITE, MAP_SHARED, allocation.fd, static_cast<off_t>(page()));
  require(bytes != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  allocation.bytes = static_cast<std::byte*>(bytes);
}

int open_again(pid_t owner, int fd) {
  return ::open(("/proc/" + std::to_string(owner) + "/fd/" + std::to_string(fd)).c_str(), O_RDWR | O_CLOEXEC);
}

std::size_t bytes_in_use(int gpu) {
  std::erase_if(state().created, [](const Created& created) {
    return ::flock(created.own_view, LOCK_EX | LOCK_NB) == 0 && ::close(created.own_view) == 0;
  });
  std::size_t bytes = 0;
  for (const Created& created : state().created) bytes += created.gpu == gpu ? created.size : 0;
  return bytes;
}

std::shared_ptr<Allocation> create(int gpu, std::size_t size, bool for_rdma = false) {
  require(size <= state().capacity - bytes_in_use(gpu), CUDA_ERROR_OUT_OF_MEMORY);
  auto allocation = std::make_shared<Allocation>();
  allocation->gpu = gpu;
  allocation->size = size;
  allocation->for_rdma = for_rdma;
  allocation->fd = ::memfd_create("cuda-double", MFD_CLOEXEC);
  const Header header{.gpu = gpu, .for_rdma = for_rdma ? 1 : 0};
  require(::ftruncate(allocation->fd, static_cast<off_t>(page() + size)) == 0 &&
              ::pwrite(allocation->fd, &header, sizeof header, 0) == sizeof header,
          CUDA_ERROR_OUT_OF_MEMORY);
  ::lseek(allocation->fd, kPosition, SEEK_SET);
  ::flock(allocation->fd, LOCK_SH);
  state().created.push_back({gpu, size, open_again(::getpid(), allocation->fd)});
  map_bytes(*allocation);
  std::memset(allocation->bytes, 0xa5, size);
  return allocation;
}

// Aligned as asked, and no better.
std::uintptr_t reserve(std::size_t size, std::size_t alignment) {
  const std::size_t wide = size + 2 * alignment;
  auto* const start =
      static_cast<std::byte*>(::mmap(nullptr, wide, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  require(start != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  const std::size_t before = (3 * alignment - number(start) % (2 * alignment)) % (2 * alignment);
  if (before != 0) ::munmap(start, before);
  ::munmap(start + before + size, wide - before - size);
  return number(start + before);
}

CUdeviceptr map_whole(const std::shared_ptr<Allocation>& allocation) {
  const auto range = std::make_shared<Range>(Range{allocation->size, allocation});
  range->access.at(context().gpu) = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  const CUdeviceptr address = reserve(range->size, page());
  state().mappings[address] = range;
  return address;
}

struct IpcHandle {
  pid_t owner;
  int fd;
  std::size_t size;
};

int gpu_of(const CUmemAllocationProp* properties) {
  CUmemAllocationProp rest = *properties;
  require(rest.type == CU_MEM_ALLOCATION_TYPE_PINNED && rest.location.type == CU_MEM_LOCATION_TYPE_DEVICE);
  require(rest.requestedHandleTypes <= CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  require(std::exchange(rest.allocFlags.gpuDirectRDMACapable, 0) == 0 ||
              !state().lacking.contains(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED),
          CUDA_ERROR_INVALID_DEVICE);
  const decltype(rest.allocFlags) none{};
  require(rest.win32HandleMetaData == nullptr && std::memcmp(&rest.allocFlags, &none, sizeof none) == 0);
  return gpu_at(rest.location.id);
}

const std::shared_ptr<Allocation>& allocation_of(CUmemGenericAllocationHandle handle) {
  const auto found = state().handles.find(handle);
  if (found == state().handles.end()) die("a stale memory handle");
  return found->second;
}

Ranges::iterator whole_mapping(CUdeviceptr address, std::size_t size) {
  const auto found = state().mappings.find(address);
  require(found != state().mappings.end() && found->second->size == size);
  return found;
}

// One side of a queued copy.
struct Side {
  std::shared_ptr<Range> range;
  std::byte* bytes = nullptr;  // Null if touching it is a fault.
};

Side on_device(CUdeviceptr address, std::size_t size, CUmemAccess_flags needed) {
  const auto [first, range] = range_of(state().mappings, address, size);
  if (!range || (range->access.at(context().gpu) & needed) != needed) return {};
  return {range, range->allocation->bytes + (address - first)};
}

Side on_host(const void* address, std::size_t size, bool written) {
  const auto range = range_of(state().pinned, number(address), size).second;
  require(range ? !(written && range->read_only) : !overlaps(state().pinned, number(address), size));
  return {range, static_cast<std::byte*>(const_cast<void*>(address))};
}

std::size_t span_of(std::size_t pitch, std::size_t width, std::size_t height) {
  return height == 0 ? 0 : pitch * (height - 1) + width;
}

void copy(const CUDA_MEMCPY2D& what, CUstream stream) {
  const std::size_t width = what.WidthInBytes;
  const std::size_t to_span = span_of(what.dstPitch, width, what.Height);
  const std::size_t from_span = span_of(what.srcPitch, width, what.Height);
  const bool to_host = what.dstMemoryType == CU_MEMORYTYPE_HOST;
  const bool from_host = what.srcMemoryType == CU_MEMORYTYPE_HOST;
  CUctx_st* const current = &context();
  if (to_span == 0) return;
  if (!to_host && !from_host && what.dstDevice < what.srcDevice + from_span &&
      what.srcDevice < what.dstDevice + to_span) {
    die("a copy onto its own source");
  }
  const Side to = to_host ? on_host(what.dstHost, to_span, true)
                          : on_device(what.dstDevice, to_span, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  Side from = from_host ? on_host(what.srcHost, from_span, false)
                        : on_device(what.srcDevice, from_span, CU_MEM_ACCESS_FLAGS_PROT_READ);
  // Pageable memory is read at once, and pinned memory only when the copy runs.
  std::shared_ptr<std::vector<std::byte>> staged;
  if (from_host && !from.range) {
    staged = std::make_shared<std::vector<std::byte>>(from.bytes, from.bytes + from_span);
    from.bytes = staged->data();
  }
  queue(stream, [to, from, what, staged, current] {
    if (to.bytes == nullptr || from.bytes == nullptr) current->sticky = CUDA_ERROR_ILLEGAL_ADDRESS;
    for (std::size_t row = 0; row < what.Height && current->sticky == CUDA_SUCCESS; ++row)
      std::memcpy(to.bytes + row * what.dstPitch, from.bytes + row * what.srcPitch, what.WidthInBytes);
  });
  if (to_host && !to.range) synchronize(stream);
}

void copy_run(CUDA_MEMCPY2D what, std::size_t size, CUstream stream) {
  what.WidthInBytes = size;
  what.Height = 1;
  copy(what, stream);
}

}  // namespace

Allocation::~Allocation() {
  if (bytes != nullptr) ::munmap(bytes, size);
  if (fd >= 0) ::close(fd);
}

std::pair<std::uintptr_t, std::shared_ptr<Range>> range_of(const Ranges& ranges, std::uintptr_t first,
                                                           std::size_t size) {
  auto found = ranges.upper_bound(first);
  if (found == ranges.begin()) return {};
  --found;
  if (first + size > found->first + found->second->size) return {};
  return *found;
}

bool overlaps(const Ranges& ranges, std::uintptr_t first, std::size_t size) {
  auto found = ranges.lower_bound(first + size);
  if (found == ranges.begin()) return false;
  --found;
  return found->first + found->second->size > first;
}

}  // namespace cuda_double

using namespace cuda_double;

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

CUresult cuMemGetAllocationGranularity(std::size_t* granularity, const CUmemAllocationProp* properties,
                                       CUmemAllocationGranularity_flags /*option*/) {
  return call(__func__, [&] {
    gpu_of(properties);
    *granularity = state().granularity;
  });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, std::size_t size, const CUmemAllocationProp* properties,
                     unsigned long long flags) {
  return call(__func__, [&] {
    require(!state().lacking.contains(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED),
            CUDA_ERROR_NOT_SUPPORTED);
    require(flags == 0 && size != 0 && size % state().granularity == 0);
    const auto allocation = create(gpu_of(properties), size, properties->allocFlags.gpuDirectRDMACapable != 0);
    allocation->exportable = properties->requestedHandleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    state().handles[*handle = ++state().last_handle] = allocation;
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return call(__func__, [&] {
    allocation_of(handle);
    state().handles.erase(handle);
  });
}

CUresult cuMemExportToShareableHandle(void* fd, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type,
                                      unsigned long long flags) {
  return call(__func__, [&] {
    require(flags == 0 && type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && allocation_of(handle)->exportable);
    const int copy = ::dup(allocation_of(handle)->fd);
    require(copy >= 0, CUDA_ERROR_OUT_OF_MEMORY);
    *static_cast<int*>(fd) = copy;
  });
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* fd,
                                        CUmemAllocationHandleType type) {
  return call(__func__, [&] {
    context();
    require(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && number(fd) <= INT32_MAX);
    const auto allocation = std::make_shared<Allocation>();
    allocation->fd = ::fcntl(static_cast<int>(number(fd)), F_DUPFD_CLOEXEC, 0);
    Header header{.magic = 0};
    struct stat status {};
    require(::pread(allocation->fd, &header, sizeof header, 0) == sizeof header && header.magic == Header().magic &&
            ::lseek(allocation->fd, 0, SEEK_CUR) == kPosition && ::fstat(allocation->fd, &status) == 0);
    allocation->gpu = static_cast<int>(header.gpu);
    allocation->for_rdma = header.for_rdma != 0;
    require(std::ranges::count(state().visible, allocation->gpu) != 0, CUDA_ERROR_INVALID_DEVICE);
    allocation->size = status.st_size - page();
    map_bytes(*allocation);
    state().handles[*handle = ++state().last_handle] = allocation;
  });
}

CUresult cuMemAddressReserve(CUdeviceptr* address, std::size_t size, std::size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
  return call(__func__, [&] {
    require(flags == 0 && size != 0 && size % page() == 0 && hint % page() == 0 && (alignment & (alignment - 1)) == 0);
    state().reservations[*address = reserve(size, std::max(alignment, page()))] = size;
  });
}

CUresult cuMemAddressFree(CUdeviceptr address, std::size_t size) {
  return call(__func__, [&] {
    const auto found = state().reservations.find(address);
    require(found != state().reservations.end() && found->second == size && !overlaps(state().mappings, address, size));
    ::munmap(reinterpret_cast<void*>(address), size);
    state().reservations.erase(found);
  });
}

CUresult cuMemMap(CUdeviceptr address, std::size_t size, std::size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
  return call(__func__, [&] {
    context();
    require(flags == 0 && offset == 0 && address % state().granularity == 0 && size == allocation_of(handle)->size);
    auto reservation = state().reservations.upper_bound(address);
    require(reservation != state().reservations.begin());
    --reservation;
    require(address + size <= reservation->first + reservation->second && !overlaps(state().mappings, address, size));
    state().mappings[address] = std::make_shared<Range>(Range{size, allocation_of(handle)});
  });
}

CUresult cuMemSetAccess(CUdeviceptr address, std::size_t size, const CUmemAccessDesc* access, std::size_t count) {
  return call(__func__, [&] {
    context();
    for (std::size_t at = 0; at < count; ++at) {
      require(access[at].location.type == CU_MEM_LOCATION_TYPE_DEVICE);
      Range& mapping = *whole_mapping(address, size)->second;
      const int gpu = gpu_at(access[at].location.id);
      require(gpu == mapping.allocation->gpu || state().peers, CUDA_ERROR_INVALID_DEVICE);
      mapping.access.at(gpu) = access[at].flags;
    }
  });
}

CUresult cuMemUnmap(CUdeviceptr address, std::size_t size) {
  return call(__func__, [&] {
    unsafe_during_capture();
    const auto mapping = whole_mapping(address, size);
    if (mapping->second.use_count() > 1) die("memory is unmapped while queued work needs it");
    state().mappings.erase(mapping);
  });
}

CUresult cuMemAlloc_v2(CUdeviceptr* address, std::size_t size) {
  return call(__func__, [&] {
    require(size != 0);
    *address = map_whole(create(context().gpu, (size + page() - 1) / page() * page()));
  });
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  return call(__func__, [&] {
    const auto range = range_of(state().mappings, address, 1).second;
    require(range && attribute == CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE);
    *static_cast<int*>(value) = range->allocation->for_rdma ? 1 : 0;
  });
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  return call(__func__, [&] {
    require(state().mappings.contains(address));
    const Allocation& allocation = *state().mappings.at(address)->allocation;
    const IpcHandle ours{::getpid(), allocation.fd, allocation.size};
    *handle = {};
    std::memcpy(handle, &ours, sizeof ours);
  });
}

CUresult cuIpcOpenMemHandle_v2(CUdeviceptr* address, CUipcMemHandle handle, unsigned /*flags*/) {
  return call(__func__, [&] {
    IpcHandle theirs{};
    std::memcpy(&theirs, &handle, sizeof theirs);
    require(theirs.owner != ::getpid(), CUDA_ERROR_INVALID_CONTEXT);
    const auto allocation = std::make_shared<Allocation>();
    allocation->gpu = context().gpu;
    allocation->size = theirs.size;
    allocation->fd = open_again(theirs.owner, theirs.fd);
    map_bytes(*allocation);
    *address = map_whole(allocation);
  });
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) { return cuMemFree_v2(address); }

CUresult cuMemFree_v2(CUdeviceptr address) {
  return call(__func__, [&] {
    context();
    const auto mapping = state().mappings.find(address);
    require(mapping != state().mappings.end());
    // The driver would wait. A caching allocator would not.
    if (mapping->second.use_count() > 1) die("memory is freed while queued work needs it");
    ::munmap(reinterpret_cast<void*>(address), mapping->second->size);
    state().mappings.erase(mapping);
  });
}

CUresult cuMemHostAlloc(void** address, std::size_t size, unsigned /*flags*/) {
  return call(__func__, [&] {
    context();
    unsafe_during_capture();
    *address = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(*address != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
    state().pinned[number(*address)] = std::make_shared<Range>(Range{size});
  });
}

CUresult cuMemHostRegister_v2(void* address, std::size_t size, unsigned flags) {
  return call(__func__, [&] {
    context();
    unsafe_during_capture();
    const bool read_only = (flags & CU_MEMHOSTREGISTER_READ_ONLY) != 0;
    require(!state().lacking.contains(CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED) &&
                !(read_only && state().lacking.contains(CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED)),
            CUDA_ERROR_NOT_SUPPORTED);
    require(!overlaps(state().pinned, number(address), size), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    require(size != 0 && ::madvise(address, size, read_only ? MADV_POPULATE_READ : MADV_POPULATE_WRITE) == 0);
    state().pinned[number(address)] = std::make_shared<Range>(Range{.size = size, .read_only = read_only});
  });
}

CUresult cuMemHostUnregister(void* address) {
  return call(__func__, [&] {
    context();
    unsafe_during_capture();
    const auto found = state().pinned.find(number(address));
    require(found != state().pinned.end(), CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
    if (found->second.use_count() > 1) die("host memory is unregistered while queued work needs it");
    if (::msync(address, found->second->size, MS_ASYNC) != 0)
      die("host memory was unmapped before it was unregistered");
    state().pinned.erase(found);
  });
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char byte, std::size_t size, CUstream stream) {
  return call(__func__, [&] {
    CUctx_st* const current = &context();
    queue(stream, [to = on_device(address, size, CU_MEM_ACCESS_FLAGS_PROT_READWRITE), byte, size, current] {
      if (to.bytes == nullptr) current->sticky = CUDA_ERROR_ILLEGAL_ADDRESS;
      if (current->sticky == CUDA_SUCCESS) std::memset(to.bytes, byte, size);
    });
  });
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void* from, std::size_t size, CUstream stream) {
  return call(__func__, [&] {
    copy_run(
        {.srcMemoryType = CU_MEMORYTYPE_HOST, .srcHost = from, .dstMemoryType = CU_MEMORYTYPE_DEVICE, .dstDevice = to},
        size, stream);
  });
}

CUresult cuMemcpyDtoHAsync_v2(void* to, CUdeviceptr from, std::size_t size, CUstream stream) {
  return call(__func__, [&] {
    copy_run(
        {.srcMemoryType = CU_MEMORYTYPE_DEVICE, .srcDevice = from, .dstMemoryType = CU_MEMORYTYPE_HOST, .dstHost = to},
        size, stream);
  });
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, std::size_t size, CUstream stream) {
  return call(__func__, [&] {
    copy_run({.srcMemoryType = CU_MEMORYTYPE_DEVICE,
              .srcDevice = from,
              .dstMemoryType = CU_MEMORYTYPE_DEVICE,
              .dstDevice = to},
             size, stream);
  });
}

CUresult cuMemcpy2DAsync_v2(const CUDA_MEMCPY2D* what, CUstream stream) {
  return call(__func__, [&] {
    require(what->srcXInBytes + what->srcY + what->dstXInBytes + what->dstY == 0, CUDA_ERROR_NOT_SUPPORTED);
    require(std::min(what->srcPitch, what->dstPitch) >= what->WidthInBytes &&
            std::max(what->srcPitch, what->dstPitch) <= INT32_MAX);
    copy(*what, stream);
  });
}

// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
