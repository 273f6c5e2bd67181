// What this machine can do for a daemon, found out by the daemon's own code.

#include <fstream>

#include "base/fail.hpp"
#include "base/mapped_file.hpp"
#include "base/sizes.hpp"
#include "cli/doctor.hpp"
#include "memory/cuda/cuda_provider.hpp"
#include "memory/dma/dma_provider.hpp"
#include "memory/shm/shm_provider.hpp"

namespace tensord::cli {
namespace {

using Verdict = Finding::Verdict;

// The word in brackets, as in "always [never] deny". Empty if the kernel has no such file.
std::string chosen_in(const char* path) {
  std::ifstream file(path);
  for (std::string word; file >> word;) {
    if (word.starts_with('[')) return word.substr(1, word.size() - 2);
  }
  return "";
}

}  // namespace

Finding check_huge_pages() {
  constexpr const char* kSetting = "/sys/kernel/mm/transparent_hugepage/shmem_enabled";
  const int error = memory::try_huge_page();
  if (error == 0)
    return {"huge_pages", Verdict::ok, cat("large buffers get ", format_bytes(huge_page_size()), " pages")};
  const std::string setting = chosen_in(kSetting);
  return {"huge_pages", Verdict::warning,
          cat("large buffers get small pages, so touching one for the first time is about ten times slower: ",
              describe_errno(error)),
          setting == "deny"                   ? cat("write never or advise to ", kSetting)
          : error == EPERM || error == ENOSYS ? "let the sandbox allow madvise with MADV_COLLAPSE, if it can"
          : error != EINVAL                   ? "free some memory, or write 1 to /proc/sys/vm/compact_memory"
          : setting.empty()                   ? "use a kernel with CONFIG_TRANSPARENT_HUGEPAGE, 6.1 or later"
                            : "use Linux 6.1 or later, and do not start the daemon under PR_SET_THP_DISABLE"};
}

Finding check_holes() {
  if (can_punch_holes()) return {"holes", Verdict::ok, "memory that a pool gives up returns to the system at once"};
  return {
      "holes", Verdict::warning,
      "the kernel punches no holes, so memory that a pool gives up returns only when each client has unmapped it, and "
      "counts as reserved until then",
      "let the sandbox allow fallocate, if it can; otherwise leave room above the pools' capacity"};
}

Finding check_heaps() {
  try {
    static_cast<void>(memory::dma_provider(""));
  } catch (const Error& error) {
    return {"heaps", Verdict::absent, error.what(),
            "only dma pools need one; it is the daemon's user that must be able to open it"};
  }
  std::string list;
  for (const std::string& heap : memory::working_dma_heaps()) list += cat(list.empty() ? "" : ", ", heap);
  return {"heaps", Verdict::ok, cat("dma pools can use ", list)};
}

Finding check_gpus() {
  std::string list;
  try {
    for (const memory::DeviceInfo& gpu : memory::cuda::visible_gpus()) {
      list += cat(list.empty() ? "" : ", ", "cuda:", gpu.ordinal, " (", format_bytes(gpu.bytes), ")");
      static_cast<void>(memory::cuda_provider(gpu));
    }
  } catch (const Error& error) {
    if (!list.empty()) {
      return {"gpus", Verdict::warning, error.what(),
              "update the driver, or hide that GPU from the daemon with CUDA_VISIBLE_DEVICES"};
    }
    return {"gpus", Verdict::absent, error.what(),
            "only cuda pools need one, with NVIDIA's driver, and access to /dev/nvidia* for daemon and clients"};
  }
  return {"gpus", Verdict::ok, cat("cuda pools can use ", list)};
}

}  // namespace tensord::cli
