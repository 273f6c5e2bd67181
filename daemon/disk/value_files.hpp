#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "base/fd.hpp"
#include "memory/provider.hpp"

namespace tensord::daemon {

// One buffer of a value, in memory.
struct Extent {
  std::shared_ptr<const memory::Segment> segment;
  std::uint64_t offset = 0;
  std::uint64_t length = 0;
};

// The folder with the bytes of a disk's values, a file for each revision, as docs/reference/disk-format.md specifies.
// Any thread may call it. Its methods block, call `progress` now and then, and throw what the system says.
class ValueFiles {
 public:
  using Progress = std::function<void()>;

  explicit ValueFiles(Fd folder) : folder_(std::move(folder)) {}

  // It is durable only after sync() and sync_folder().
  void write(std::uint64_t revision, const std::vector<Extent>& parts, const Progress& progress) const;
  // Returns false if the file is missing, or is not what was written.
  [[nodiscard]] bool read(std::uint64_t revision, const std::vector<Extent>& parts, const Progress& progress) const;
  void sync(std::uint64_t revision) const;
  void sync_folder() const;
  void remove(std::uint64_t revision) const;
  // Those that have a file, in order.
  [[nodiscard]] std::vector<std::uint64_t> list(const Progress& progress) const;

 private:
  [[nodiscard]] Fd open(std::uint64_t revision, int flags) const;

  Fd folder_;
};

}  // namespace tensord::daemon
