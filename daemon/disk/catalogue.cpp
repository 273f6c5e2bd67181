#include "daemon/disk/catalogue.hpp"

#include <sqlite3.h>
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/at_exit.hpp"
#include "base/fail.hpp"
#include "wire/limits.hpp"

namespace tensord::daemon {
namespace {

constexpr std::int64_t kApplicationId = 0x746E7364;  // "tnsd"
constexpr std::size_t kRowsInPage = 1024;

constexpr const char* kTables = R"(
  CREATE TABLE copies (
    revision INTEGER PRIMARY KEY, owner INTEGER, persistent INTEGER, put_at INTEGER, expires_at INTEGER,
    bundle INTEGER, tensors INTEGER, index_in_buffer INTEGER,
    name BLOB, lengths BLOB, tensor_index BLOB, annotations BLOB, checksum INTEGER);
  CREATE TABLE visit (number INTEGER);
  INSERT INTO visit VALUES (0);)";

// A row's columns, but for the checksum.
struct Columns {
  std::array<std::int64_t, 8> numbers{};
  std::array<std::string_view, 4> blobs;

  [[nodiscard]] std::int64_t checksum() const {
    std::uint64_t sum = XXH3_64bits(numbers.data(), sizeof numbers);
    for (const std::string_view blob : blobs) sum = XXH3_64bits_withSeed(blob.data(), blob.size(), sum);
    return static_cast<std::int64_t>(sum);
  }
};

Columns columns_of(const CatalogueRow& row) {
  const wire::Content& content = row.content;
  const std::string_view lengths(reinterpret_cast<const char*>(row.lengths.data()),
                                 row.lengths.size() * sizeof(std::uint64_t));
  return {{static_cast<std::int64_t>(row.revision), row.owner, row.persistent, row.put_at, row.expires_at,
           content.bundle, static_cast<std::int64_t>(content.tensors), content.index_in_buffer},
          {row.name, lengths, content.index, content.annotations}};
}

CatalogueRow row_of(const Columns& columns) {
  const auto [revision, owner, persistent, put_at, expires_at, bundle, tensors, index_in_buffer] = columns.numbers;
  const auto [name, lengths, index, annotations] = columns.blobs;
  CatalogueRow row{static_cast<std::uint64_t>(revision),
                   std::string(name),
                   static_cast<std::uint32_t>(owner),
                   persistent != 0,
                   put_at,
                   expires_at,
                   std::vector<std::uint64_t>(lengths.size() / sizeof(std::uint64_t)),
                   {bundle != 0, static_cast<std::uint64_t>(tensors), std::string(index), index_in_buffer != 0,
                    std::string(annotations)}};
  lengths.copy(reinterpret_cast<char*>(row.lengths.data()), row.lengths.size() * sizeof(std::uint64_t));
  return row;
}

}  // namespace

class Catalogue::Statement {
 public:
  Statement(const Catalogue& catalogue, const char* text) : catalogue_(catalogue) {
    catalogue.check(sqlite3_prepare_v2(catalogue.database_.get(), text, -1, &statement_, nullptr));
  }
  Statement(const Statement&) = delete;
  Statement& operator=(const Statement&) = delete;
  ~Statement() { sqlite3_finalize(statement_); }

  // Each is for the next parameter.
  void bind(std::int64_t number) { catalogue_.check(sqlite3_bind_int64(statement_, ++bound_, number)); }
  void bind(std::string_view blob) {
    catalogue_.check(sqlite3_bind_blob64(statement_, ++bound_, blob.data(), blob.size(), SQLITE_STATIC));
  }
  // Returns whether there is a row. After the last, it can be bound again.
  bool step() {
    const int result = sqlite3_step(statement_);
    if (result == SQLITE_ROW) return true;
    if (result != SQLITE_DONE) catalogue_.check(result);
    sqlite3_reset(statement_);
    bound_ = 0;
    return false;
  }
  [[nodiscard]] std::int64_t number(int column) const { return sqlite3_column_int64(statement_, column); }
  [[nodiscard]] std::string_view blob(int column) const {
    const auto* bytes = static_cast<const char*>(sqlite3_column_blob(statement_, column));
    return {bytes, static_cast<std::size_t>(sqlite3_column_bytes(statement_, column))};
  }

 private:
  const Catalogue& catalogue_;
  sqlite3_stmt* statement_ = nullptr;
  int bound_ = 0;
};

Catalogue::Catalogue(const std::string& path) : database_(nullptr, sqlite3_close) {
  sqlite3* opened = nullptr;
  const int result = sqlite3_open_v2(path.c_str(), &opened, SQLITE_OPEN_READWRITE | SQLITE_OPEN_NOMUTEX, nullptr);
  database_.reset(opened);
  check(result);
  // With one user, the log needs no shared memory, and so works on any file system.
  run("PRAGMA locking_mode = EXCLUSIVE; PRAGMA temp_store = MEMORY");
  const std::int64_t format = number("PRAGMA user_version");
  const bool is_new = number("SELECT count(*) FROM sqlite_master") == 0;
  if (!is_new && number("PRAGMA application_id") != kApplicationId)
    fail(Code::system, "its catalogue is another program's database; choose another folder");
  if (format > kFormat) {
    fail(Code::system, "its catalogue has format ", format, ", and this daemon reads formats up to ", kFormat,
         "; install the newer tensord again");
  }
  run("PRAGMA journal_mode = WAL; PRAGMA wal_autocheckpoint = 256");
  if (!is_new) return;
  run(cat("PRAGMA synchronous = FULL; BEGIN; PRAGMA application_id = ", kApplicationId,
          "; PRAGMA user_version = ", kFormat, ";", kTables, "COMMIT"));
}

std::uint64_t Catalogue::visit() { return number("SELECT number FROM visit"); }

void Catalogue::set_visit(std::uint64_t visit) {
  run(cat("PRAGMA synchronous = NORMAL; UPDATE visit SET number = ", static_cast<std::int64_t>(visit)));
}

Catalogue::Page Catalogue::page_after(std::uint64_t revision) {
  Statement select(*this, "SELECT * FROM copies WHERE revision > ? ORDER BY revision");
  select.bind(static_cast<std::int64_t>(revision));
  Page page;
  while (page.rows.size() < kRowsInPage && select.step()) {
    Columns columns;
    int column = 0;
    for (std::int64_t& number : columns.numbers) number = select.number(column++);
    for (std::string_view& blob : columns.blobs) blob = select.blob(column++);
    CatalogueRow row = row_of(columns);
    const bool is_sane = !row.lengths.empty() && std::ranges::max(row.lengths) <= kMaxBytes;
    // A damaged revision could be so high that it would end the listing early.
    if (is_sane && columns.checksum() == select.number(column)) {
      page.last = row.revision;
      page.rows.push_back(std::move(row));
    } else {
      page.damaged.push_back(row.revision);
    }
  }
  return page;
}

std::vector<std::uint64_t> Catalogue::revisions() {
  std::vector<std::uint64_t> all;
  for (Statement select(*this, "SELECT revision FROM copies"); select.step();) all.push_back(select.number(0));
  std::ranges::sort(all);
  return all;
}

bool Catalogue::has(std::uint64_t revision, bool persistent) {
  Statement select(*this, "SELECT 1 FROM copies WHERE revision = ? AND persistent >= ?");
  select.bind(static_cast<std::int64_t>(revision));
  select.bind(persistent);
  return select.step();
}

void Catalogue::change(const std::vector<CatalogueRow>& added, const std::vector<std::uint64_t>& erased, bool durable) {
  run(durable ? "PRAGMA synchronous = FULL; BEGIN" : "PRAGMA synchronous = NORMAL; BEGIN");
  AtExit roll_back([this] { sqlite3_exec(database_.get(), "ROLLBACK", nullptr, nullptr, nullptr); });
  Statement erase(*this, "DELETE FROM copies WHERE revision = ?");
  for (const std::uint64_t revision : erased) {
    erase.bind(static_cast<std::int64_t>(revision));
    erase.step();
  }
  Statement insert(*this, "INSERT OR REPLACE INTO copies VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)");
  for (const CatalogueRow& row : added) {
    const Columns columns = columns_of(row);
    for (const std::int64_t number : columns.numbers) insert.bind(number);
    for (const std::string_view blob : columns.blobs) insert.bind(blob);
    insert.bind(columns.checksum());
    insert.step();
  }
  // SQLite syncs only a transaction that writes, and this may repeat one that a daemon was killed in before its sync.
  if (durable) run(cat("PRAGMA user_version = ", kFormat));
  run("COMMIT");
  roll_back.dismiss();
}

void Catalogue::run(const std::string& statements) {
  check(sqlite3_exec(database_.get(), statements.c_str(), nullptr, nullptr, nullptr));
}

std::int64_t Catalogue::number(const char* query) {
  Statement select(*this, query);
  return select.step() ? select.number(0) : 0;
}

void Catalogue::check(int result) const {
  if (result == SQLITE_OK) return;
  const int error = sqlite3_system_errno(database_.get());
  const bool is_damaged = result == SQLITE_CORRUPT || result == SQLITE_NOTADB;
  fail(result == SQLITE_FULL ? Code::out_of_memory : Code::system,
       "cannot use its catalogue: ", sqlite3_errmsg(database_.get()),
       result == SQLITE_IOERR && error != 0 ? cat(" (", describe_errno(error), ")") : "",
       is_damaged ? "; restore the folder from a backup, or empty it to begin anew" : "");
}

}  // namespace tensord::daemon
