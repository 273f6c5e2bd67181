#include "journal/journal.hpp"

#include <sys/stat.h>
#include <xxhash.h>

#include <bit>
#include <cstring>

#include "base/fail.hpp"
#include "base/sizes.hpp"
#include "broker/state/replay.hpp"
#include "shared/ledger.hpp"

namespace tensord::journal {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::array<char, 8> kMagic{'t', 'e', 'n', 's', 'o', 'r', 'd', 'j'};

struct Header {
  std::array<char, 8> magic;
  std::atomic<std::uint64_t> generation;
  std::uint64_t format;
  std::atomic<std::uint64_t> end;
};

struct EntryHeader {
  std::uint32_t length;
  std::uint32_t checksum;
};

// A journal may be this much more than twice its snapshot.
constexpr std::uint64_t kSlack = 256 * kKiB;
// A state up to this weight is compacted at once.
constexpr std::uint64_t kLightState = kMiB;
// What one step copies, and what it gives back of the file that is not in use.
constexpr std::uint64_t kCopiedAtOnce = 256 * kKiB;
constexpr std::uint64_t kFreedAtOnce = 4 * kMiB;
constexpr std::uint64_t kSnapshotEntryBytes = 64 * kKiB;

Header& header_of(const MappedFile& file) { return *reinterpret_cast<Header*>(file.data()); }
std::uint64_t generation_of(const MappedFile& file) { return file.size() == 0 ? 0 : header_of(file).generation.load(); }

std::uint32_t checksum(std::string_view bytes, std::uint64_t offset) {
  return static_cast<std::uint32_t>(XXH3_64bits_withSeed(bytes.data(), bytes.size(), offset));
}

std::uint64_t size_of(const Fd& file) {
  struct stat status {};
  if (::fstat(file.get(), &status) != 0) fail_errno("cannot look at the journal");
  return status.st_size;
}

// Takes the entry at `offset` of the file's bytes.
std::string_view next_entry(std::string_view file, std::uint64_t& offset) {
  EntryHeader header{};
  const std::string_view rest = file.substr(offset);
  if (rest.size() >= sizeof header) {
    std::memcpy(&header, rest.data(), sizeof header);
    const std::string_view bytes = rest.substr(sizeof header, header.length);
    if (bytes.size() == header.length && checksum(bytes, offset) == header.checksum) {
      offset += sizeof header + bytes.size();
      return bytes;
    }
  }
  fail(Code::invalid_argument, "the entry at byte ", offset, " does not match its checksum");
}

// Roughly proportional to the size of the state's snapshot, and quick.
std::uint64_t weight_of(const broker::State& state) {
  std::uint64_t weight = 1 + 64 * state.buffers.size() + 256 * state.clients.size();
  for (const auto& [user, bytes] : state.stored_bytes) weight += bytes;
  return weight;
}

}  // namespace

void Journal::File::resize(std::uint64_t size) {
  if (::ftruncate(fd.get(), static_cast<off_t>(size)) != 0) fail_errno("cannot resize the journal");
  if (mapping.size() != 0) return mapping.resize(size);
  mapping = MappedFile(fd.get(), 0, size, MappedFile::Access::write);
}

void Journal::File::add_entry(std::string_view bytes) {
  const EntryHeader header{static_cast<std::uint32_t>(bytes.size()), checksum(bytes, end)};
  const std::uint64_t new_end = end + sizeof header + bytes.size();
  if (new_end > mapping.size()) resize(std::bit_ceil(new_end));
  std::memcpy(mapping.data() + end, &header, sizeof header);
  std::memcpy(mapping.data() + end + sizeof header, bytes.data(), bytes.size());
  end = new_end;
  header_of(mapping).end.store(end, std::memory_order_release);
}

Journal::Journal(std::array<Fd, 2> files) : files_{{{std::move(files[0])}, {std::move(files[1])}}} {
  for (File& file : files_) {
    const std::uint64_t size = size_of(file.fd);
    if (size != 0) file.mapping = MappedFile(file.fd.get(), 0, size, MappedFile::Access::write);
  }
  current_ = generation_of(files_[1].mapping) > generation_of(files_[0].mapping) ? 1 : 0;
}

std::optional<Contents> Journal::read(std::function<void()> as_it_grows) {
  File& file = files_.at(current_);
  if (generation_of(file.mapping) == 0) return std::nullopt;
  const Header& header = header_of(file.mapping);
  if (header.magic != kMagic) fail(Code::invalid_argument, "it does not begin like a journal");
  if (header.format > kFormat) {
    fail(Code::unsupported, "it has format ", header.format, ", and this daemon reads formats up to ", kFormat);
  }
  file.end = header.end;
  if (file.end < sizeof header || file.end > size_of(file.fd)) fail(Code::invalid_argument, "it is cut short");

  const std::string_view bytes(reinterpret_cast<const char*>(file.mapping.data()), file.end);
  std::uint64_t offset = sizeof header;
  std::string_view entry = next_entry(bytes, offset);
  std::vector<PoolIdentity> pools = decode_pools(entry);
  if (pools.size() > shared::kMaxPools) fail(Code::invalid_argument, "it lists too many pools");
  broker::Replay replay(pools.size(), std::move(as_it_grows));
  while (offset < file.end) {
    const std::uint64_t start = offset;
    try {
      for (entry = next_entry(bytes, offset); !entry.empty();) replay.apply(decode_record(entry));
    } catch (const std::out_of_range&) {
      fail(Code::invalid_argument, "the entry at byte ", start, " does not fit those before it");
    }
  }

  broker::State state = std::move(replay).finish();
  if (header.format == kFormat) pools_ = pools;
  // The snapshot's size is not recorded, and the journal was at most about twice that.
  snapshot_size_ = file.end / 2;
  snapshot_weight_ = weight_of(state);
  return Contents{std::move(pools), std::move(state)};
}

void Journal::begin(std::vector<PoolIdentity> pools, const broker::State& state) {
  if (pools_ == pools) return;
  pools_ = std::move(pools);
  compact(state);
}

void Journal::append(std::span<const broker::Record> records, const broker::State& state) {
  entry_.clear();
  for (const broker::Record& record : records) encode(record, entry_);
  const std::uint64_t bytes = entry_.view().size();
  const std::uint64_t new_end = current().end + bytes;
  const auto outgrown = [&] {
    const double shrunk_to =
        std::min(1.0, static_cast<double>(weight_of(state)) / static_cast<double>(snapshot_weight_));
    return static_cast<double>(new_end - kSlack) > 2 * shrunk_to * static_cast<double>(snapshot_size_);
  };
  const bool is_due = !compaction_ && new_end > kSlack && outgrown();
  // A snapshot has the event in it.
  if (bytes > UINT32_MAX || (is_due && weight_of(state) <= kLightState)) return compact(state);
  files_.at(current_).add_entry(entry_.view());
  if (bytes > kKeptBytes) entry_ = {};
  if (is_due) begin_compaction(state);
  if ((appended_since_step_ += bytes) > kCopiedAtOnce / 2) step();
}

void Journal::step() {
  appended_since_step_ = 0;
  File& unused = files_.at(1 - current_);
  if (compaction_)
    return compaction_->snapshot ? write_some_of_snapshot(*compaction_) : copy_some_entries(*compaction_);
  if (unused.mapping.size() <= kKeptBytes) return;
  // What lies beyond its end has no pages, and so costs nothing.
  unused.end = std::min(unused.end != 0 ? unused.end : UINT64_MAX, unused.mapping.size());
  unused.end = std::max(unused.end, kKeptBytes + kFreedAtOnce) - kFreedAtOnce;
  unused.resize(round_up(unused.end, page_size()));
}

void Journal::begin_compaction(const broker::State& state) {
  File& next = files_.at(1 - current_);
  if (next.mapping.size() < kKeptBytes || size_of(next.fd) != next.mapping.size()) next.resize(kKeptBytes);
  Header& begun = header_of(next.mapping);
  begun.generation = 0;
  begun.magic = kMagic;
  begun.format = kFormat;
  next.end = sizeof(Header);
  entry_.clear();
  encode(pools_.value(), entry_);  // NOLINT(bugprone-unchecked-optional-access)
  next.add_entry(entry_.view());
  compaction_ = {.snapshot = broker::Snapshot::begin(state), .next_entry = current().end, .weight = weight_of(state)};
}

void Journal::write_some_of_snapshot(Compaction& compaction) {
  File& next = files_.at(1 - current_);
  const auto end_entry = [&] {
    if (!entry_.view().empty()) next.add_entry(entry_.view());
    entry_.clear();
  };
  entry_.clear();
  const bool is_last = compaction.snapshot->emit_some([&](const broker::Record& record) {
    encode(record, entry_);
    if (entry_.view().size() >= kSnapshotEntryBytes) end_entry();
  });
  end_entry();
  compaction.size = next.end;
  if (is_last) compaction.snapshot.reset();
}

void Journal::copy_some_entries(Compaction& compaction) {
  File& next = files_.at(1 - current_);
  const std::string_view entries(reinterpret_cast<const char*>(current().mapping.data()), current().end);
  const std::uint64_t limit = std::min(compaction.next_entry + kCopiedAtOnce, current().end);
  while (compaction.next_entry < limit) next.add_entry(next_entry(entries, compaction.next_entry));
  if (compaction.next_entry < current().end) return;

  header_of(next.mapping).generation = generation_of(current().mapping) + 1;
  current_ = 1 - current_;
  snapshot_size_ = compaction.size;
  snapshot_weight_ = compaction.weight;
  compaction_.reset();
}

void Journal::compact(const broker::State& state) {
  begin_compaction(state);
  while (compaction_) step();
  step();
}

}  // namespace tensord::journal
