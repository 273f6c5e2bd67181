#include "memory/dma/dma_provider.hpp"

#include <fcntl.h>
#include <linux/dma-heap.h>
#include <linux/udmabuf.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <cctype>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "base/fail.hpp"
#include "base/mapped_file.hpp"
#include "base/sizes.hpp"
#include "base/text.hpp"
#include "memory/dma/dma_buf.hpp"

namespace tensord::memory {
namespace {

constexpr const char* kHeapFolder = "/dev/dma_heap";
constexpr const char* kUdmabufLimit = "/sys/module/udmabuf/parameters/size_limit_mb";

// The default CMA area has had each of these names, by kernel version and device tree.
bool is_cma(std::string_view heap) {
  return heap == "default_cma_region" || heap == "linux,cma" || heap == "reserved" || heap == "default-pool";
}

class DmaProvider final : public Provider {
 public:
  explicit DmaProvider(std::string heap)
      : heap_(std::move(heap)), path_(heap_ == kUdmabuf ? "/dev/udmabuf" : cat(kHeapFolder, "/", heap_)) {
    if (heap_ == kNoHeap) return;
    device_.reset(::open(path_.c_str(), (heap_ == kUdmabuf ? O_RDWR : O_RDONLY) | O_CLOEXEC));
    if (!device_ && errno == ENOENT) fail(Code::unsupported, "there is no ", printable(path_));
    if (!device_) fail_errno("user ", ::geteuid(), " cannot open ", printable(path_));
    // A secure heap allocates, but lets no CPU see the bytes.
    const MappedFile probe(allocate(page_size()).get(), 0, page_size(), MappedFile::Access::write);
  }

  [[nodiscard]] Traits traits() const override {
    return {.granule = page_size(),
            .fast_granule = page_size(),
            .divisible = false,
            .read_only_descriptor = false,
            .reusable_after_writer_death = false,
            .foreign = !device_};
  }

  [[nodiscard]] std::unique_ptr<Segment> create(std::uint64_t /*id*/, std::uint64_t size) override {
    if (!device_) fail(Code::unsupported, "the pool has heap = \"none\", so it holds only imported DMA-BUFs");
    Fd buffer = allocate(size);
    // The kernel's own heaps zero what they give out. A vendor's may hold what another pool left there.
    if (heap_ != "system" && heap_ != kUdmabuf && !is_cma(heap_)) {
      const MappedFile mapping(buffer.get(), 0, size, MappedFile::Access::write);
      begin_cpu_access(buffer.get(), true);
      std::memset(mapping.data(), 0, size);
      end_cpu_access(buffer.get(), true);
    }
    return std::make_unique<HeldSegment>(std::move(buffer));
  }

 private:
  [[nodiscard]] Fd allocate(std::uint64_t size) const {
    while (true) {
      Fd buffer = heap_ == kUdmabuf ? from_memfd(size) : from_heap(size);
      if (buffer) return buffer;
      if (errno != EINTR) fail_errno(printable(path_), " cannot allocate ", format_bytes(size));
    }
  }

  [[nodiscard]] Fd from_heap(std::uint64_t size) const {
    dma_heap_allocation_data request{.len = size, .fd_flags = O_RDWR | O_CLOEXEC};
    return Fd(::ioctl(device_.get(), DMA_HEAP_IOCTL_ALLOC, &request) == 0 ? static_cast<int>(request.fd) : -1);
  }

  // The DMA-BUF pins the file's pages, so the file need not be kept.
  [[nodiscard]] Fd from_memfd(std::uint64_t size) const {
    if (std::uint64_t limit = 0; std::ifstream(kUdmabufLimit) >> limit && size > limit * kMiB) {
      fail(Code::unsupported, "udmabuf makes buffers of at most ", limit, " MiB, not ", format_bytes(size), "; raise ",
           kUdmabufLimit);
    }
    const Fd file = sealed_memfd("tensord-dma", size);
    udmabuf_create request{
        .memfd = static_cast<std::uint32_t>(file.get()), .flags = UDMABUF_FLAGS_CLOEXEC, .size = size};
    return Fd(::ioctl(device_.get(), UDMABUF_CREATE, &request));
  }

  std::string heap_;
  std::string path_;
  Fd device_;
};

std::vector<std::string> heaps_best_first() {
  std::vector<std::string> heaps;
  std::error_code missing;
  for (const auto& entry : std::filesystem::directory_iterator(kHeapFolder, missing))
    heaps.push_back(entry.path().filename());
  std::ranges::sort(heaps, {},
                    [](const std::string& heap) { return std::tuple(!is_cma(heap), heap != "system", heap); });
  heaps.emplace_back(kUdmabuf);
  return heaps;
}

class DmaPools final : public PoolKind {
 public:
  [[nodiscard]] Memory memory() const override { return Memory::dma; }
  [[nodiscard]] std::unique_ptr<Provider> provider(const PoolOptions& options) const override {
    return dma_provider(options.heap);
  }

  [[nodiscard]] Survey survey() const override {
    Survey survey;
    for (const std::string& heap : working_dma_heaps()) {
      std::string name = "dma-" + heap;
      std::ranges::replace_if(
          name, [](unsigned char c) { return std::isalnum(c) == 0 && c != '_'; }, '-');
      survey.working.push_back({name, {.heap = heap}});
    }
    return survey;
  }
};

}  // namespace

const PoolKind& dma_pools() {
  static constexpr DmaPools kKind;
  return kKind;
}

std::vector<std::string> working_dma_heaps() {
  std::vector<std::string> working;
  for (const std::string& heap : heaps_best_first()) {
    // Newer kernels offer the default CMA area under its old name too.
    if (is_cma(heap) && !working.empty()) continue;
    try {
      const DmaProvider probe(heap);
      working.push_back(heap);
    } catch (const Error&) {
      continue;
    }
  }
  return working;
}

std::unique_ptr<Provider> dma_provider(const std::string& heap) {
  const std::vector<std::string> candidates = heap.empty() ? heaps_best_first() : std::vector{heap};
  std::string reasons = heap.empty() && candidates.size() == 1 ? cat("there is no heap in ", kHeapFolder, "; ") : "";
  for (const std::string& candidate : candidates) {
    try {
      return std::make_unique<DmaProvider>(candidate);
    } catch (const Error& error) {
      reasons += cat(error.what(), "; ");
    }
  }
  std::string working;
  for (const std::string& other : working_dma_heaps()) working += cat(working.empty() ? "" : ", ", quote(other));
  if (!working.empty()) fail(Code::unsupported, reasons, "these heaps work: ", working);
  fail(Code::unsupported, reasons,
       "dma memory needs a kernel with CONFIG_DMABUF_HEAPS or CONFIG_UDMABUF, and access to its device");
}

}  // namespace tensord::memory
