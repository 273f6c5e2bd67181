#include "journal/journal.hpp"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/mman.h>

#include <cstring>
#include <fstream>
#include <random>

#include "base/sizes.hpp"
#include "journal/fields.hpp"
#include "support/expect.hpp"
#include "support/temp_dir.hpp"

namespace tensord::test {
namespace {

using namespace broker;
using journal::Journal;
using journal::PoolIdentity;

const std::vector<PoolIdentity> kPools{{"default", Memory::shm}, {"frames", Memory::dma}};
constexpr std::size_t kGenerationAt = 8;
constexpr std::size_t kFormatAt = 16;
constexpr std::size_t kEndAt = 24;

std::uint64_t word_at(const std::string& file, std::size_t offset) {
  std::uint64_t word = 0;
  if (offset + sizeof word <= file.size()) std::memcpy(&word, &file[offset], sizeof word);
  return word;
}
std::string with_word(std::string file, std::size_t offset, std::uint64_t word) {
  std::memcpy(&file.at(offset), &word, sizeof word);
  return file;
}

// The two files, which outlive each Journal as they do in the store.
class Files {
 public:
  explicit Files(const std::string& first = "", const std::string& second = "") {
    for (const std::string* bytes : {&first, &second}) {
      files_.emplace_back(::memfd_create("journal", MFD_CLOEXEC));
      EXPECT_EQ(::write(files_.back().get(), bytes->data(), bytes->size()), static_cast<ssize_t>(bytes->size()));
    }
  }

  [[nodiscard]] Journal open() const { return Journal({reopen(files_[0].get(), true), reopen(files_[1].get(), true)}); }
  [[nodiscard]] State state() const { return open().read().value().state; }
  [[nodiscard]] std::string bytes(std::size_t file) const {
    return read_file(cat("/proc/self/fd/", files_[file].get()));
  }
  // Of the one in use, up to its end.
  [[nodiscard]] std::string journal() const {
    const std::string file = bytes(word_at(bytes(1), kGenerationAt) > word_at(bytes(0), kGenerationAt) ? 1 : 0);
    return file.substr(0, word_at(file, kEndAt));
  }

 private:
  std::vector<Fd> files_;
};

// A journal and the state that it is of.
struct Writer {
  Writer() { journal.begin(kPools, state); }

  void event(const std::vector<Record>& records) {
    for (const Record& record : records) state.apply(record);
    journal.append(records, state);
    journal.step();
  }

  Files files;
  Journal journal = files.open();
  State state{kPools.size()};
};

Name name_of(BufferId buffer, std::uint64_t revision, std::size_t bytes = 4) {
  return {{{{buffer}}, {.tensors = 1, .index = std::string(bytes, 'i')}, 1000}, revision, 7};
}

std::vector<std::vector<Record>> story() {
  const shared::HoldId hold = shared::kSlots;
  const wire::Grant grant{.hold = hold, .buffer = 3, .segment = 2, .length = 100, .size = 256, .writable = true};
  return {{ClientAdded{1, {1000, {100, 27}, 4242, "python"}, "sixteen bytes or more", 1, 5}},
          {SegmentAdded{2, 0, 2 * kMiB}},
          {SegmentCommitted{2}, BufferAdded{3, 2, 0, 256, 100, 1000, 0}, HoldAdded{1, hold, {3, true}},
           AnswerKept{1, 1, grant}},
          {AnswerForgotten{1, 1}, HoldChanged{1, hold, false}, NameSet{"model", name_of(3, 1)},
           AnswerKept{1, 2, wire::Published{1}}},
          {TicketAdded{"an unguessable ticket", {name_of(3, 0).value, kNever, 2, 1, kSecond}},
           AnswerKept{1, 3, wire::Done{}}},
          {MakerElected{"next", 1}, AnswerKept{1, 4, wire::Elected{"next"}}}};
}

Writer& tell_story(Writer& writer) {
  for (const std::vector<Record>& event : story()) writer.event(event);
  return writer;
}

TEST(Journal, EmptyFilesAreNoJournal) { EXPECT_FALSE(Files().open().read()); }

TEST(Journal, NextDaemonReadsTheSameStateAndGoesOn) {
  Writer writer;
  Journal next = tell_story(writer).files.open();
  journal::Contents contents = next.read().value();
  EXPECT_EQ(contents.pools, kPools);
  EXPECT_TRUE(contents.state == writer.state);

  next.begin(kPools, contents.state);
  const std::vector<Record> event{NameRemoved{"model"}};
  contents.state.apply(event[0]);
  next.append(event, contents.state);
  EXPECT_TRUE(writer.files.state() == contents.state);
}

TEST(Journal, NamesAreSortedByKeyUseAndExpiryAsIfTheyHadComeOneByOne) {
  Writer writer;
  tell_story(writer);
  std::mt19937 random(1);  // NOLINT(cert-*)
  // Keys that end, and differ, on both sides of each eighth byte, and times that are often the same.
  const auto key = [&] {
    std::string letters(random() % 20, 'k');
    for (int more = 0; more < 6; ++more) letters += std::array{"", "k", "l", "é"}.at(random() % 4);
    return letters + "k";
  };
  for (std::uint64_t revision = 2; revision < 30'000; ++revision) {
    Name name = name_of(3, revision);
    name.value.owner += random() % 2;
    name.evictable = random() % 2 == 0;
    name.persistent = !name.evictable && random() % 2 == 0;
    name.used = random() % 100;
    if (random() % 2 == 0) name.expiry = random() % 100;
    const std::string chosen = key();
    std::vector<Record> event{NameSet{chosen, name}};
    if (name.may_leave_memory() && random() % 2 == 0) event.emplace_back(NameUsed{chosen, random() % 100});
    if (random() % 20 == 0) event.emplace_back(NameRemoved{chosen});
    writer.event(event);
  }
  ASSERT_GT(writer.state.names.size(), 5000);
  EXPECT_TRUE(writer.files.state() == writer.state);
}

TEST(Journal, EventIsThereWholeOrNotAtAllWhereverItsWriterIsKilled) {
  Writer writer;
  for (const std::vector<Record>& event : story()) {
    const State before = writer.state;
    const std::size_t end = writer.files.journal().size();
    writer.event(event);
    const std::string after = writer.files.journal();
    for (std::size_t written = end; written <= after.size(); ++written) {
      ASSERT_TRUE(Files(with_word(after.substr(0, written), kEndAt, end)).state() == before) << written;
    }
    EXPECT_TRUE(Files(after).state() == writer.state);
  }
}

TEST(Journal, CompactionThatWasCutShortIsIgnored) {
  Writer writer;
  const std::string old = tell_story(writer).files.journal();
  writer.journal.begin({kPools[1], kPools[0]}, writer.state);
  const std::string unfinished = with_word(writer.files.journal(), kGenerationAt, 0);
  for (const std::size_t written : {std::size_t{4}, unfinished.size() / 2, unfinished.size()}) {
    EXPECT_EQ(Files(unfinished.substr(0, written), old).open().read().value().pools, kPools);
  }
  EXPECT_EQ(writer.files.open().read().value().pools.at(0), kPools[1]);
  EXPECT_TRUE(writer.files.state() == writer.state);
}

TEST(Journal, SizeFollowsTheLiveState) {
  Writer writer;
  tell_story(writer);
  std::uint64_t largest = 0;
  for (std::uint64_t revision = 2; revision < 3000; ++revision) {
    writer.event({NameSet{"model", name_of(3, revision, kKiB)}});
    largest = std::max(largest, writer.journal.size());
  }
  EXPECT_LT(largest, 300 * kKiB);

  constexpr int kMany = 200;
  for (int name = 0; name < kMany; ++name) writer.event({NameSet{cat(name), name_of(3, 3000, 32 * kKiB)}});
  EXPECT_GT(writer.journal.size(), 6 * kMiB);
  EXPECT_TRUE(writer.files.state() == writer.state);
  for (int name = 0; name < kMany; ++name) writer.event({NameRemoved{cat(name)}});
  while (writer.journal.has_steps()) writer.journal.step();
  EXPECT_LT(writer.journal.size(), 300 * kKiB);
  EXPECT_LE(writer.files.bytes(0).size() + writer.files.bytes(1).size(), kMiB);
  EXPECT_TRUE(writer.files.state() == writer.state);
}

TEST(Journal, NewerFormatIsRefusedAndLeftAsItIs) {
  Writer writer;
  const std::string newer = with_word(tell_story(writer).files.journal(), kFormatAt, journal::kFormat + 1);
  const Files files(newer);
  EXPECT_ERROR(unsupported, cat("format ", journal::kFormat + 1), files.open().read());
  EXPECT_EQ(files.bytes(0), newer);
  EXPECT_EQ(files.bytes(1), "");
}

TEST(Journal, ALargeStateIsCompactedInStepsWhileItChangesAndIsWholeAfterEach) {
  constexpr BufferId kValues = 6000;
  const auto hold_of = [](BufferId number) { return shared::kSlots + number; };
  Writer writer;
  writer.event({ClientAdded{1, {}, "sixteen bytes or more", 1, 5}, SegmentAdded{2, 0, kGiB}, SegmentCommitted{2}});
  std::vector<BufferId> buffers(kValues);
  BufferId last = 2;
  std::size_t compactions = 0;
  std::mt19937 random(1);
  for (BufferId turn = 0; compactions < 2; ++turn) {
    const BufferId number = turn < kValues ? turn : random() % kValues;
    const std::string name = cat(number);
    std::vector<Record> event;
    if (const BufferId old = std::exchange(buffers[number], ++last); old != 0)
      event = {NameRemoved{name}, TicketRemoved{name}, HoldDropped{1, hold_of(number)}, BufferFreed{old}};
    event.insert(event.end(), {BufferAdded{last, 2, 256 * number, 256, 1, 0, static_cast<std::uint32_t>(number)},
                               HoldAdded{1, hold_of(number), {last}}, NameSet{name, name_of(last, last, 100)},
                               TicketAdded{name, {name_of(last, 0).value, kNever, 1}}});
    const std::uint64_t before = writer.journal.size();
    const bool had_steps = writer.journal.has_steps();
    writer.event(event);
    if (writer.journal.size() >= before || turn < kValues) continue;
    ++compactions;
    ASSERT_TRUE(had_steps && writer.files.state() == writer.state) << turn;
  }
}

TEST(Journal, AnyDamagedByteOfAnEntryAndAnyCutAreNoticed) {
  Writer writer;
  const std::string whole = tell_story(writer).files.journal();
  for (std::size_t at = kEndAt + 8; at < whole.size(); ++at) {
    std::string damaged = whole;
    damaged[at] = static_cast<char>(damaged[at] ^ (1 << at % 8));
    EXPECT_ERROR(invalid_argument, "checksum", Files(damaged).open().read()) << at;
    EXPECT_ERROR(invalid_argument, "cut short", Files(whole.substr(0, at)).open().read()) << at;
  }
}

Record decode(std::string_view bytes) { return journal::decode_record(bytes); }

TEST(Encoding, MissingFieldsKeepTheirDefaultsAndUnknownOnesAreRefused) {
  using namespace std::string_view_literals;
  const Name name = std::get<NameSet>(decode("\x12\x02\x01n\x02\x00\x09"sv)).entry;
  EXPECT_EQ(name, Name{.revision = 9});
  EXPECT_ERROR(unsupported, "field of a later format", decode("\x13\x7f\x01n"));
  EXPECT_ERROR(unsupported, "record of a later format", decode("\xff\x7f\x01"));
}

TEST(Encoding, RandomBytesAreARecordOrAnError) {
  std::mt19937 random(1);  // NOLINT(cert-*)
  int decoded = 0;
  for (int round = 0; round < 5000; ++round) {
    std::string bytes(random() % 24, '\0');
    for (char& byte : bytes) byte = static_cast<char>(random() % (random() % 4 == 0 ? 256 : 6));
    try {
      decode(bytes);
      ++decoded;
    } catch (const Error& error) {
      EXPECT_TRUE(error.code() == Code::invalid_argument || error.code() == Code::unsupported);
    }
  }
  EXPECT_GT(decoded, 100);
}

// Calls `visit` with each number and string in a record, and its path by the names in fields.hpp.
template <class T, class Visit>
void for_each_leaf(T& value, const std::string& path, const Visit& visit) {
  if constexpr (requires { journal::Fields<T>::kCount; }) {
    journal::Fields<T>::visit(
        value, [&](const char* name, auto& field) { for_each_leaf(field, cat(path, ".", name), visit); });
  } else if constexpr (std::is_same_v<T, wire::Result>) {
    if (!std::holds_alternative<wire::Found>(value)) value = wire::Found{};
    for_each_leaf(std::get<wire::Found>(value), path, visit);
  } else if constexpr (requires { value.second; }) {
    for_each_leaf(value.first, path + ".first", visit);
    for_each_leaf(value.second, path + ".second", visit);
  } else if constexpr (requires { value.has_value(); }) {
    for_each_leaf(value ? *value : value.emplace(), path, visit);
  } else if constexpr (requires { value.emplace_back(); }) {
    for_each_leaf(value.empty() ? value.emplace_back() : value.front(), path, visit);
  } else {
    visit(path, value);
  }
}

template <class Visit>
void for_each_leaf(Record& record, const Visit& visit) {
  std::visit([&]<class T>(T& chosen) { for_each_leaf(chosen, cat(journal::Kind<T>::kName), visit); }, record);
}

// Writes one record of each kind, no two neighbouring fields alike, and a line for each of its fields.
template <class... Kinds>
void write_samples(const std::variant<Kinds...>* /*record*/, const std::string& stem) {
  journal::Bytes bytes;
  std::ofstream lines(stem + ".txt");
  std::uint64_t count = 0;
  for (Record record : {Record(Kinds{})...}) {
    for_each_leaf(record, [&]<class T>(const std::string& path, T& leaf) {
      if constexpr (std::is_same_v<T, std::string>) {
        lines << path << " " << (leaf = cat("text", ++count)) << "\n";
      } else {
        leaf = static_cast<T>(sizeof(T) == 1 ? ++count % 2 : ++count);
        lines << path << " " << static_cast<std::uint64_t>(leaf) << "\n";
      }
    });
    journal::encode(record, bytes);
  }
  std::ofstream(stem + ".records", std::ios::binary) << bytes.view();
}

// A released format's files never change. `WRITE_JOURNAL_SAMPLES=1 journal_test` writes those of the present format.
TEST(StoredJournal, OfEachFormatStillOpensAndMeansTheSame) {
  Writer writer;
  tell_story(writer);
  const auto stem_of = [](std::uint64_t format) { return cat(JOURNAL_SAMPLES, "/format", format); };
  if (std::getenv("WRITE_JOURNAL_SAMPLES") != nullptr) {
    std::ofstream(stem_of(journal::kFormat) + ".journal", std::ios::binary) << writer.files.journal();
    write_samples(static_cast<Record*>(nullptr), stem_of(journal::kFormat));
  }

  for (std::uint64_t format = 1; format <= journal::kFormat; ++format) {
    const journal::Contents contents = Files(read_file(stem_of(format) + ".journal")).open().read().value();
    EXPECT_EQ(contents.pools, kPools);
    EXPECT_TRUE(contents.state == writer.state);

    std::set<std::string> decoded;
    const std::string records = read_file(stem_of(format) + ".records");
    for (std::string_view rest = records; !rest.empty();) {
      Record record = journal::decode_record(rest);
      for_each_leaf(record, [&]<class T>(const std::string& path, const T& leaf) {
        if constexpr (std::is_same_v<T, std::string>) {
          decoded.insert(cat(path, " ", leaf));
        } else {
          decoded.insert(cat(path, " ", static_cast<std::uint64_t>(leaf)));
        }
      });
    }
    std::ifstream lines(stem_of(format) + ".txt");
    std::size_t checked = 0;
    for (std::string line; std::getline(lines, line); ++checked) EXPECT_TRUE(decoded.contains(line)) << line;
    EXPECT_GT(checked, 100U);
  }
}

TEST(StoredJournal, OfThePresentFormatHasEveryRecordAndField) {
  const auto paths_in = [](const std::string& stem) {
    std::set<std::string> paths;
    std::ifstream lines(stem + ".txt");
    for (std::string path, value; lines >> path >> value;) paths.insert(path);
    return paths;
  };
  const TempDir folder;
  write_samples(static_cast<Record*>(nullptr), folder / "today");
  EXPECT_EQ(paths_in(folder / "today"), paths_in(cat(JOURNAL_SAMPLES, "/format", journal::kFormat)))
      << "a released format needs a higher journal::kFormat, and samples of its own";
}

// The samples have only a Found, and a Done and an Elected for all that are kept as a Reply.
TEST(StoredJournal, ResultsKeepTheirNumbers) {
  const auto kept = [](const std::string& result) {
    return std::get<AnswerKept>(decode("\x1d\x03\x01\x01" + result)).result;
  };
  EXPECT_EQ(std::get<wire::Published>(kept("\x01\x01\x07")).revision, 7);
  EXPECT_EQ(std::get<wire::Grant>(kept("\x02\x01\x07")).hold, 7);
  EXPECT_EQ(std::get<wire::Grants>(kept("\x03\x01\x01\x01\x07")).grants.at(0).hold, 7);
}

}  // namespace
}  // namespace tensord::test
