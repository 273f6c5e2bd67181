#pragma once

#include <array>
#include <optional>
#include <span>

#include "base/mapped_file.hpp"
#include "broker/state/snapshot.hpp"
#include "journal/encoding.hpp"

// The journal: the broker's records, in memory that outlives the daemon. This header is its specification.
//
// FILES. There are two. The one with the higher generation is the journal, and the other is where the next compaction
// goes. An empty file has generation 0, and if both do there is no journal. Integers are little-endian.
//
//   offset 0    8 bytes  "tensordj"
//          8    8 bytes  generation; 0 while the file is being filled
//          16   8 bytes  format
//          24   8 bytes  end: the offset after the last entry
//          32   entries, each a 4-byte length, a 4-byte checksum and that many bytes
//
// The first 24 bytes mean the same in every format. The checksum is the low half of the XXH3-64 of the entry's bytes,
// seeded with the entry's offset. An entry is written first and `end` raised afterwards by one store, and a file is
// filled first and given its generation afterwards, so a writer that is killed leaves each whole or absent.
//
// ENTRIES. The first is the list of pools. Each further one is a run of records: one event's, or part of a snapshot.
//
//   number   unsigned LEB128; a signed one is first widened to 64 bits, and a bool or an enum is a number
//   string   its length as a number, and its bytes
//   list     its length, and its items; an optional value is a list of at most one
//   pair     its two halves
//   struct   how many fields follow, and those fields in the order of fields.hpp; the rest keep their defaults
//   record   its number in fields.hpp, and its struct
//   result   0 and a string that holds a tensord.v1.Reply; or 1, 2, 3 or 4 and a Published, Grant, Grants or Found
//
// Times are on CLOCK_MONOTONIC, which is the same for the next daemon.
//
// GROWTH. A later format adds kinds of record, or fields at the end of a struct, and raises kFormat. A daemon reads all
// earlier formats and rewrites the journal in its own before it adds to it. It leaves a later format untouched.
namespace tensord::journal {

inline constexpr std::uint64_t kFormat = 2;

struct Contents {
  std::vector<PoolIdentity> pools;
  broker::State state;
};

class Journal {
 public:
  // Two files that can be mapped and resized: those of the daemon before, or empty ones. It does not change them yet.
  explicit Journal(std::array<Fd, 2> files);

  // Nothing if there is no journal. Throws `unsupported` for a later format and `invalid_argument` for a damaged one.
  // `as_it_grows` is called now and then while the state is built.
  std::optional<Contents> read(std::function<void()> as_it_grows = {});

  // Comes before append(), and again when the pools have changed. `state` is what has been read or appended so far.
  void begin(std::vector<PoolIdentity> pools, const broker::State& state);
  // One event's records, which have led to `state`. Compacts when the journal has outgrown that: at once
  // if it is small, and otherwise in steps. The state must then stay where it is until those are done.
  void append(std::span<const broker::Record> records, const broker::State& state);
  // Each step takes a millisecond or two. append() takes one itself when they fall behind.
  [[nodiscard]] bool has_steps() const { return compaction_ || other().mapping.size() > kKeptBytes; }
  void step();

  [[nodiscard]] std::uint64_t size() const { return current().end; }

 private:
  struct File {
    Fd fd;
    MappedFile mapping;
    std::uint64_t end = 0;

    void resize(std::uint64_t size);
    void add_entry(std::string_view bytes);
  };

  // The snapshot goes into the other file, and then the entries that have been appended since it began.
  struct Compaction {
    std::shared_ptr<broker::Snapshot> snapshot;  // Null once it is written.
    std::uint64_t next_entry = 0;
    std::uint64_t size = 0;
    std::uint64_t weight = 0;
  };

  // A file that is not in use keeps this much, so that a small journal takes no page faults.
  static constexpr std::uint64_t kKeptBytes = 512 * 1024;

  [[nodiscard]] const File& current() const { return files_.at(current_); }
  [[nodiscard]] const File& other() const { return files_.at(1 - current_); }
  void begin_compaction(const broker::State& state);
  void write_some_of_snapshot(Compaction& compaction);
  void copy_some_entries(Compaction& compaction);
  void compact(const broker::State& state);

  std::array<File, 2> files_;
  std::size_t current_ = 0;
  // Those of the current file, if it is in this format and can be added to.
  std::optional<std::vector<PoolIdentity>> pools_;
  Bytes entry_;
  std::optional<Compaction> compaction_;
  std::uint64_t appended_since_step_ = 0;
  // The size of the last snapshot, and a measure of the state that it was of.
  std::uint64_t snapshot_size_ = 0;
  std::uint64_t snapshot_weight_ = 1;
};

}  // namespace tensord::journal
