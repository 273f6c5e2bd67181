#include <sys/stat.h>

#include "formats/files.hpp"

namespace tensord::test {
namespace {

namespace fs = std::filesystem;
using formats::Checkpoint;

constexpr std::string_view kIndex = "model.safetensors.index.json";

std::string index_of(const Contents& listings) {
  std::string members;
  for (const auto& [key, shard] : listings)
    members += cat(members.empty() ? "" : ",\n", "\"", key, "\": \"", shard, "\"");
  return cat("{\n\"metadata\": {\"total_size\": 6},\n\"weight_map\": {\n", members, "\n}\n}\n");
}

class Shards : public FileTest {
 protected:
  Shards() {
    dir_.write("m-1.safetensors", safetensors_of({{"z", "one"}}, R"({"format":"pt","part":"1"})"));
    dir_.write("m-2.safetensors", safetensors_of({{"b", "two"}, {"a", "three"}}, R"({"part":"2","by":"x"})"));
    dir_.write(kIndex, index_of({{"a", "m-2.safetensors"}, {"b", "./m-2.safetensors"}, {"z", "m-1.safetensors"}}));
  }

  const Contents all_{{"z", "one"}, {"b", "two"}, {"a", "three"}};
};

class Folder : public FileTest {
 protected:
  // Each file holds its own name.
  std::string folder_with(const std::vector<std::string>& names) {
    const std::string folder = cat("folder", ++folders_);
    for (const std::string& name : names) dir_.write(cat(folder, "/", name), safetensors_of({{"name", name}}));
    return dir_ / folder;
  }
  std::string chosen_from(const std::vector<std::string>& names) { return load(folder_with(names)).at(0).second; }

  int folders_ = 0;
};

TEST_F(Shards, AreReadInNameOrderWithTheirMetaMerged) {
  EXPECT_EQ(load(dir_ / kIndex), all_);
  EXPECT_EQ(Checkpoint(dir_ / kIndex).meta(), (Meta{{"format", "pt"}, {"part", "1"}, {"by", "x"}}));
}

TEST_F(Shards, ATensorThatTheIndexOmitsOrMisplacesIsStillRead) {
  EXPECT_EQ(load(dir_.write("other", index_of({{"a", "m-1.safetensors"}, {"b", "m-2.safetensors"}}))), all_);
}

TEST_F(Shards, AnIndexSavedOnWindowsReadsTheSame) {
  dir_.write("é😀.safetensors", safetensors_of({{"ключ😀", "data"}}));
  const Contents expected{{"ключ😀", "data"}};
  EXPECT_EQ(load(dir_.write("i", "\xef\xbb\xbf{\r\n\"weight_map\": {\"ключ😀\": \"é😀.safetensors\"}}\r\n")), expected);

  const std::u16string marked = u"\ufeff{\r\n\"weight_map\": {\"ключ😀\": \"é😀.safetensors\"}}\r\n";
  for (const std::u16string& text : {marked, marked.substr(1)}) {
    std::string little;
    std::string big;
    for (const char16_t unit : text) {
      little += little_endian(unit, 2);
      big += little_endian(__builtin_bswap16(unit), 2);
    }
    EXPECT_EQ(load(dir_.write("i", little)), expected);
    EXPECT_EQ(load(dir_.write("i", big)), expected);
  }
}

TEST_F(Shards, HundredsNeedFewDescriptors) {
  Contents listings;
  Contents expected;
  for (int shard = 100; shard < 400; ++shard) {
    expected.emplace_back(cat("w", shard), cat(shard));
    listings.emplace_back(cat("w", shard), cat("parts/", shard));
    dir_.write(listings.back().second, safetensors_of({expected.back()}));
  }
  const std::string index = dir_.write(kIndex, index_of(listings));
  const ScopedLimit limit(RLIMIT_NOFILE, std::distance(fs::directory_iterator("/proc/self/fd"), {}) + 16);
  EXPECT_EQ(load(index), expected);
}

TEST_F(Shards, AMissingOrForeignShardIsNamed) {
  const std::string shard = dir_ / "m-2.safetensors";
  fs::remove(shard);
  EXPECT_ERROR(not_found, "its shard 'm-2.safetensors' is missing (1 of 2 in all)", Checkpoint(dir_ / kIndex));
  ASSERT_EQ(::mkfifo(shard.c_str(), 0600), 0);
  EXPECT_ERROR(invalid_argument, "m-2.safetensors': it is a pipe", Checkpoint(dir_ / kIndex));
  fs::remove(shard);
  dir_.write("m-2.safetensors", "version https://git-lfs.github.com/spec/v1\n");
  EXPECT_ERROR(invalid_argument, "m-2.safetensors': it is a Git LFS pointer", Checkpoint(dir_ / kIndex));
  EXPECT_TRUE(refuses(index_of({{"a", "self.json"}}), "it is not safetensors, as a shard", "self.json"));
}

TEST_F(Shards, MustAgreeWithTheIndexAndEachOther) {
  EXPECT_TRUE(refuses(index_of({{"q", "m-1.safetensors"}}), "tensor 'q' in 'm-1.safetensors', but no shard has it"));
  dir_.write("m-3.safetensors", safetensors_of({{"z", "again"}}));
  EXPECT_TRUE(refuses(index_of({{"z", "m-1.safetensors"}, {"y", "m-3.safetensors"}}), "tensor 'z' is in two shards"));
}

TEST_F(Shards, ABadIndexIsRefused) {
  EXPECT_TRUE(refuses(index_of({}), "lists no tensors", kIndex));
  EXPECT_TRUE(refuses(R"({"weight_map": ["a"]})", "weight_map is not an object", kIndex));
  EXPECT_TRUE(refuses(R"({"weight_map": {"a": 1}})", "no file name for tensor 'a'", kIndex));
  EXPECT_TRUE(refuses("{\n\"weight_map\": {\"a\": ", "not valid JSON: parse error at line 2", kIndex));
  EXPECT_TRUE(refuses(index_of({{"a", "x"}, {"a", "y"}}), "the key 'a' twice in 'weight_map'", kIndex));
  EXPECT_TRUE(refuses(index_of({{"z", "x/../../m-1.safetensors"}}), "outside the index's folder", "below/i.json"));
  EXPECT_TRUE(refuses(index_of({{"z", dir_ / "m-1.safetensors"}}), "outside the index's folder", "below/i.json"));
  fs::resize_file(dir_.write(kIndex, "{"), 100'000'001);
  EXPECT_ERROR(invalid_argument, "limit of 100 MB", Checkpoint(dir_ / kIndex));
}

TEST_F(Shards, AreFoundThroughALinkToTheirIndex) {
  const TempDir elsewhere;
  fs::create_symlink(dir_ / kIndex, elsewhere / "current.json");
  EXPECT_EQ(load(elsewhere / "current.json"), all_);
}

TEST_F(Shards, AreFoundInAHuggingFaceCache) {
  fs::create_directories(dir_ / "cache/blobs");
  fs::create_directories(dir_ / "cache/snapshots/new");
  int blobs = 0;
  for (const std::string_view name : {kIndex, {"m-1.safetensors"}, {"m-2.safetensors"}}) {
    fs::rename(dir_ / name, dir_ / cat("cache/blobs/", ++blobs));
    fs::create_symlink(cat("../../blobs/", blobs), dir_ / cat("cache/snapshots/new/", name));
  }
  const Checkpoint checkpoint(dir_ / "cache/blobs/../snapshots/./new/");
  EXPECT_EQ(checkpoint.origin().path(), dir_ / cat("cache/snapshots/new/", kIndex));
  EXPECT_EQ(checkpoint.origin().real_path(), fs::canonical(dir_ / "cache/blobs/1"));
  EXPECT_EQ(load(checkpoint.origin().path()), all_);
  EXPECT_EQ(load(dir_ / "cache"), all_);

  fs::create_directories(dir_ / "cache/snapshots/abandoned");
  EXPECT_ERROR(invalid_argument, "give one of 'abandoned/', 'new/'", Checkpoint(dir_ / "cache"));
  dir_.write("cache/refs/main", "new");
  EXPECT_EQ(load(dir_ / "cache"), all_);
}

TEST_F(Shards, TheFingerprintFollowsTheFilesAndNotTheirPath) {
  const std::string first = Checkpoint(dir_ / kIndex).origin().fingerprint();
  const TempDir elsewhere;
  fs::create_directory_symlink(dir_.path(), elsewhere / "link");
  EXPECT_EQ(Checkpoint(elsewhere / "link").origin().fingerprint(), first);

  // The same size and, as after `cp -p`, the same modification time, within one tick of the clock.
  std::string previous = first;
  for (const std::string_view name : {{"m-2.safetensors"}, {"m-2.safetensors"}, kIndex, kIndex}) {
    const auto modified = fs::last_write_time(dir_ / name);
    dir_.write(name, read_file(dir_ / name));
    fs::last_write_time(dir_ / name, modified);
    const std::string next = Checkpoint(dir_ / kIndex).origin().fingerprint();
    EXPECT_NE(next, std::exchange(previous, next));
  }
}

TEST_F(Shards, ARelativePathOutlastsAChangeOfDirectory) {
  const fs::path before = fs::current_path();
  fs::current_path(dir_.path());
  const Checkpoint checkpoint("./m-1.safetensors");
  fs::current_path(before);
  EXPECT_EQ(checkpoint.origin().path(), fs::canonical(dir_ / "m-1.safetensors"));
  EXPECT_EQ(read_buffer(checkpoint), "one");
}

TEST_F(Shards, AFoldersUsualIndexComesBeforeOtherFiles) {
  dir_.write("consolidated.safetensors", safetensors_of({{"other", "x"}}));
  dir_.write("adapter.safetensors.index.json", "{}");
  EXPECT_EQ(load(dir_.path()), all_);
}

// A folder with shards and their index, and also one file.
class BothForms : public Shards {
 protected:
  BothForms() { dir_.write(kSingle, safetensors_of(single_)); }

  void saved_in_order(const std::vector<std::string_view>& names) {
    auto time = fs::file_time_type::clock::now() - std::chrono::hours(1);
    for (const std::string_view name : names) fs::last_write_time(dir_ / name, time += std::chrono::seconds(1));
  }
  void expect_ambiguous() { EXPECT_ERROR(invalid_argument, "the folder is ambiguous", Checkpoint(dir_.path())); }

  static constexpr std::string_view kSingle = "model.safetensors";
  static constexpr std::string_view kFirst = "m-1.safetensors";
  static constexpr std::string_view kSecond = "m-2.safetensors";
  const Contents single_{{"other", "x"}};
};

TEST_F(BothForms, ShardsThatWereSavedLastAreLoaded) {
  saved_in_order({kSingle, kFirst, kSecond, kIndex});
  EXPECT_EQ(load(dir_.path()), all_);
}

TEST_F(BothForms, OneFileIsLoadedIfItsSaveDeletedTheShards) {
  saved_in_order({kFirst, kSecond, kIndex, kSingle});
  fs::remove(dir_ / kFirst);
  expect_ambiguous();
  fs::remove(dir_ / kSecond);
  EXPECT_EQ(load(dir_.path()), single_);
  saved_in_order({kSingle, kIndex});
  expect_ambiguous();
}

TEST_F(BothForms, AnyOtherHistoryIsRefusedButEitherPathLoads) {
  saved_in_order({kFirst, kSecond, kIndex, kSingle});
  expect_ambiguous();
  saved_in_order({kFirst, kSecond, kSingle, kIndex});
  expect_ambiguous();
  for (const std::string_view name : {kFirst, kSecond, kIndex})
    fs::last_write_time(dir_ / name, fs::last_write_time(dir_ / kSingle));
  expect_ambiguous();
  EXPECT_EQ(load(dir_ / kIndex), all_);
  EXPECT_EQ(load(dir_ / kSingle), single_);
}

TEST_F(BothForms, AnIndexMayListTheOneFile) {
  dir_.write(kIndex, index_of({{"other", std::string(kSingle)}, {"z", std::string(kFirst)}}));
  EXPECT_EQ(load(dir_.path()), (Contents{{"z", "one"}, {"other", "x"}}));
}

TEST_F(BothForms, AVariantsIndexDoesNotHideTheModel) {
  saved_in_order({kSingle, kFirst, kSecond, kIndex});
  fs::rename(dir_ / kIndex, dir_ / "model.fp16.safetensors.index.json");
  expect_ambiguous();
}

TEST_F(BothForms, ASaveThatEndedBeforeItsIndexIsRefused) {
  constexpr std::string_view kShard = "model-00001-of-00002.safetensors";
  fs::remove(dir_ / kIndex);
  fs::rename(dir_ / kFirst, dir_ / kShard);
  saved_in_order({kSingle, kShard});
  expect_ambiguous();
  saved_in_order({kShard, kSingle});
  EXPECT_EQ(load(dir_.path()), single_);
  saved_in_order({kSingle, kShard});
  fs::rename(dir_ / kShard, dir_ / "model-00001-of-00002.fp16.safetensors");
  EXPECT_EQ(load(dir_.path()), single_);
}

std::string members(std::size_t count, std::string_view value) {
  std::string text;
  for (std::size_t number = 0; number < count; ++number)
    text.append(number == 0 ? "\"" : ",\"").append(std::to_string(number)).append("\":").append(value);
  return cat("{", text, "}");
}

TEST_F(Shards, WhatDescribesNoTensorHasALimit) {
  const std::string most = members(262'144, R"("")");
  EXPECT_EQ(Checkpoint(dir_.write("most", safetensors_of({}, most))).meta().size(), 262'144);
  // The damage at the end is never reached.
  const std::string more = members(262'145, R"("")") + "damage";
  EXPECT_TRUE(refuses(safetensors_of({}, more), "more than 262144 entries"));
  EXPECT_TRUE(refuses(safetensors(cat(R"({"w":)", more)), "more than 262144 entries"));
  EXPECT_TRUE(refuses(cat(R"({"metadata":)", more), "more than 262144 values", kIndex));
}

TEST_F(Folder, GivesItsOnlyFileOrTheUsualOne) {
  EXPECT_EQ(chosen_from({"config.json", "weights.safetensors", "._weights.safetensors"}), "weights.safetensors");
  EXPECT_EQ(chosen_from({"model.fp16.safetensors", "model.safetensors", "pytorch_model.bin"}), "model.safetensors");
  EXPECT_EQ(chosen_from({"diffusion_pytorch_model.fp16.safetensors", "diffusion_pytorch_model.safetensors"}),
            "diffusion_pytorch_model.safetensors");
  EXPECT_EQ(chosen_from({"model-00001-of-00001.safetensors"}), "model-00001-of-00001.safetensors");
}

TEST_F(Folder, ThatIsAmbiguousListsTheCandidates) {
  EXPECT_ERROR(invalid_argument, "give one of 'diffusion_pytorch_model.safetensors', 'model.safetensors'",
               chosen_from({"model.safetensors", "diffusion_pytorch_model.safetensors"}));
  EXPECT_ERROR(invalid_argument, "give one of 'a.safetensors', 'b.safetensors'",
               chosen_from({"b.safetensors", "a.safetensors", "config.json"}));
  EXPECT_ERROR(invalid_argument, "give one of 'a.safetensors.index.json', 'b.safetensors.index.json'",
               chosen_from({"a.safetensors.index.json", "b.safetensors.index.json"}));
  EXPECT_ERROR(invalid_argument, "give one of 'model.safetensors.index.fp16.json'",
               chosen_from({"model.safetensors.index.fp16.json", "model.fp16-00001-of-00002.safetensors"}));
}

TEST_F(Folder, DoesNotPassASideFileOffAsAModelOfAnotherFormat) {
  EXPECT_ERROR(invalid_argument, "the model seems to be 'pytorch_model.bin'",
               chosen_from({"pytorch_model.bin", "value_head.safetensors"}));
  EXPECT_EQ(chosen_from({"pytorch_model.bin", "pytorch_model.safetensors"}), "pytorch_model.safetensors");
}

TEST_F(Folder, WithoutAWholeModelSaysWhatItHas) {
  EXPECT_ERROR(not_found, "the folder is empty", Checkpoint(dir_.path()));
  EXPECT_ERROR(not_found, "but no index", chosen_from({"model-00001-of-00002.safetensors"}));
  EXPECT_ERROR(not_found, "only 'pytorch_model.bin'", chosen_from({"config.json", "pytorch_model.bin"}));
  EXPECT_ERROR(not_found, "It holds 'unet/', 'vae/'", chosen_from({"unet/model.safetensors", "vae/model.safetensors"}));
}

}  // namespace
}  // namespace tensord::test
