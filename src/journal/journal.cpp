#include "journal/journal.hpp"

#include <sys/stat.h>
#include <xxhash.h>

#include <bit>
#include <cstring>

#include "base/fail.hpp"
#include "base/sizes.hpp"
#include "broker/state/snapshot.hpp"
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
// A file that is not in use keeps this much, so that a small journal takes no page faults.
constexpr std::uint64_t kKeptBytes = 2 * kSlack;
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

std::optional<Contents> Journal::read() {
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
  broker::State state(pools.size());
  while (offset < file.end) {
    const std::uint64_t start = offset;
    try {
      for (entry = next_entry(bytes, offset); !entry.empty();) state.apply(decode_record(entry));
    } catch (const std::out_of_range&) {
      fail(Code::invalid_argument, "the entry at byte ", start, " does not fit those before it");
    }
  }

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
  // A snapshot has the event in it.
  if (bytes > UINT32_MAX || (new_end > kSlack && outgrown())) return compact(state);
  files_.at(current_).add_entry(entry_.view());
  if (bytes > kKeptBytes) entry_ = {};
}

void Journal::compact(const broker::State& state) {
  File& old = files_.at(current_);
  File& next = files_.at(1 - current_);
  if (size_of(next.fd) != kKeptBytes) next.resize(kKeptBytes);
  Header& begun = header_of(next.mapping);
  begun.generation = 0;
  begun.magic = kMagic;
  begun.format = kFormat;
  next.end = sizeof(Header);

  const auto end_entry = [&] {
    next.add_entry(entry_.view());
    entry_.clear();
  };
  entry_.clear();
  encode(pools_.value(), entry_);  // NOLINT(bugprone-unchecked-optional-access)
  end_entry();
  broker::snapshot(state, [&](const broker::Record& record) {
    encode(record, entry_);
    if (entry_.view().size() >= kSnapshotEntryBytes) end_entry();
  });
  end_entry();

  header_of(next.mapping).generation = generation_of(old.mapping) + 1;
  current_ = 1 - current_;
  snapshot_size_ = next.end;
  snapshot_weight_ = weight_of(state);
  if (old.mapping.size() > kKeptBytes) old.resize(kKeptBytes);
}

}  // namespace tensord::journal
