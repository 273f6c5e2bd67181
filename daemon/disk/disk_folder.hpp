#pragma once

#include <filesystem>
#include <optional>

#include "daemon/disk/catalogue.hpp"
#include "daemon/disk/value_files.hpp"

namespace tensord::daemon {

// One transaction on a disk.
struct DiskChange {
  std::vector<CatalogueRow> rows;
  std::vector<std::vector<Extent>> values;  // For each row.
  std::vector<std::uint64_t> erased;
  bool durable = true;
};

// A pool's folder, with its catalogue and its values, which it keeps in step: a row's file is written before the row,
// and removed after it. Its methods block, and throw what went wrong. For one thread at a time.
class DiskFolder {
 public:
  using Progress = ValueFiles::Progress;

  // One that is `optional` is made only when something is written.
  DiskFolder(std::filesystem::path path, bool optional) : path_(std::move(path)), optional_(optional) {}

  // Locks it against other daemons. If it is not marked with `visit`, it is marked with `new_visit` instead, and false
  // is returned.
  bool open(std::uint64_t visit, std::uint64_t new_visit);
  [[nodiscard]] std::uint64_t file_system_bytes() const;
  // Null while there is no folder. They can be read on another thread.
  [[nodiscard]] std::shared_ptr<const ValueFiles> files() const { return files_; }

  // It erases the damaged rows.
  Catalogue::Page page_after(std::uint64_t revision);
  // All or nothing. One that has been done already does no harm.
  void apply(const DiskChange& change, const Progress& progress);
  // Whether the last apply() has failed in such a way that a later daemon may find it done.
  [[nodiscard]] bool is_in_doubt() const { return in_doubt_; }
  // Removes the files that a crash has left without a row.
  void remove_strays(const Progress& progress);

 private:
  void open_files();
  void make_files();
  [[nodiscard]] Fd open_own(const char* name, int flags, mode_t mode) const;
  void keep_reserve();
  template <class Write>
  void write_catalogue(const Write& write);

  const std::filesystem::path path_;
  const bool optional_;
  std::uint64_t visit_ = 0;
  Fd folder_;
  Fd lock_;
  Fd catalogue_file_;
  std::optional<Catalogue> catalogue_;
  std::shared_ptr<const ValueFiles> files_;
  bool has_reserve_ = false;
  bool in_doubt_ = false;
};

}  // namespace tensord::daemon
