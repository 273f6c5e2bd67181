#pragma once

#include <memory>
#include <string>
#include <vector>

#include "wire/messages.hpp"

struct sqlite3;

namespace tensord::daemon {

// What a catalogue says of one value. Times are nanoseconds since 1970.
struct CatalogueRow {
  std::uint64_t revision = 0;
  std::string name;
  std::uint32_t owner = 0;
  bool persistent = false;
  std::int64_t put_at = 0;
  std::int64_t expires_at = 0;  // 0 for never.
  std::vector<std::uint64_t> lengths;
  wire::Content content;
};

// The SQLite database that lists a disk's values, as docs/reference/disk-format.md specifies. Its methods block, and
// throw `out_of_memory` if the file system is full. For one thread at a time.
class Catalogue {
 public:
  static constexpr int kFormat = 1;

  struct Page {
    std::vector<CatalogueRow> rows;
    std::vector<std::uint64_t> damaged;  // The revisions of the rows that are not what was written.
    std::uint64_t last = 0;              // 0 if there was no further row.
  };

  // The file must exist. An empty one becomes a catalogue.
  explicit Catalogue(const std::string& path);

  // See DiskVisited.
  [[nodiscard]] std::uint64_t visit();
  void set_visit(std::uint64_t visit);

  // In the order of their revisions.
  [[nodiscard]] Page page_after(std::uint64_t revision);
  [[nodiscard]] std::vector<std::uint64_t> revisions();
  // Whether it has a row for this, and a persistent one if that is asked for.
  [[nodiscard]] bool has(std::uint64_t revision, bool persistent);

  // All or nothing. Unless `durable`, a power cut may undo it.
  void change(const std::vector<CatalogueRow>& added, const std::vector<std::uint64_t>& erased, bool durable);

 private:
  class Statement;

  void run(const std::string& statements);
  [[nodiscard]] std::int64_t number(const char* query);
  void check(int result) const;

  std::unique_ptr<sqlite3, int (*)(sqlite3*)> database_;
};

}  // namespace tensord::daemon
