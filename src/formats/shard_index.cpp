#include "formats/shard_index.hpp"

#include <sys/stat.h>

#include <filesystem>
#include <set>

#include "base/sizes.hpp"
#include "formats/file_names.hpp"
#include "formats/json.hpp"

namespace tensord::formats {
namespace {

namespace fs = std::filesystem;
using Kind = JsonValue::Kind;

constexpr std::size_t kMaxListings = 2'097'152;

std::vector<ShardIndex::Listing> read_listings(const InputFile& file) {
  if (file.size() > kMaxJsonBytes) {
    file.reject("it is JSON of ", format_bytes(file.size()), ", above the limit of 100 MB for an index");
  }
  std::vector<ShardIndex::Listing> listings;
  bool has_map = false;
  std::size_t other_values = 0;
  walk_json(file, "it", decode_json_text(file.read(0, file.size())), [&](JsonPath path, const JsonValue& value) {
    if (path.empty()) return;
    if (path[0] != "weight_map") {
      if (++other_values <= kMaxOtherValues) return;
      file.reject("it has more than ", kMaxOtherValues, " values beside its weight_map; remove them");
    }
    if (path.size() == 1) {
      if (value.kind != Kind::object) file.reject("its weight_map is not an object");
      has_map = true;
      return;
    }
    if (value.kind != Kind::string || value.text.empty()) {
      file.reject("its weight_map gives no file name for tensor ", quote(path[1]));
    }
    if (listings.size() == kMaxListings)
      file.reject("it lists more than ", kMaxListings, " tensors; load its shards under several names");
    listings.push_back({path[1], std::string(value.text)});
  });
  if (!has_map) {
    file.reject("it is JSON without a weight_map, so it is no index of shards; give the model's folder, its ",
                ".safetensors file or its .safetensors.index.json");
  }
  if (listings.empty()) file.reject("its weight_map lists no tensors");
  return listings;
}

// An index comes with a download, and has no business naming files elsewhere on the machine.
std::string checked_name(const InputFile& file, std::string_view shard) {
  const fs::path name = fs::path(shard).lexically_normal();
  if (has_nul(shard) || name.is_absolute() || *name.begin() == "..") {
    file.reject("the shard ", quote(shard), " lies outside the index's folder; move it there and name it from there");
  }
  return name;
}

bool is_missing(const fs::path& path) {
  struct stat status {};
  return ::lstat(path.c_str(), &status) != 0 && errno == ENOENT;
}

// Shards lie beside the index as it was named, which in a Hugging Face cache is a link into a store of blobs. If none
// does, the name may be a link to the index in the model's own folder.
fs::path folder_of_shards(const fs::path& index, const std::set<std::string>& names) {
  constexpr int kMaxLinks = 40;
  std::error_code not_a_link;
  fs::path place = index;
  for (int links = 0; links < kMaxLinks && !not_a_link; ++links) {
    for (const std::string& name : names) {
      if (!is_missing(place.parent_path() / name)) return place.parent_path();
    }
    place = place.parent_path() / fs::read_symlink(place, not_a_link);
  }
  return index.parent_path();
}

}  // namespace

ShardIndex list_shards(const InputFile& file) {
  ShardIndex index{read_listings(file)};
  std::set<std::string_view> spellings;
  std::set<std::string> names;
  for (const ShardIndex::Listing& listing : index.listings) {
    if (spellings.insert(listing.shard).second) names.insert(checked_name(file, listing.shard));
  }

  const fs::path folder = folder_of_shards(file.path(), names);
  for (const std::string& name : names) {
    if (is_missing(index.shard_paths.emplace_back(folder / name))) index.missing.push_back(name);
  }
  return index;
}

ShardIndex read_shard_index(const InputFile& file) {
  ShardIndex index = list_shards(file);
  if (!index.missing.empty()) {
    fail_load(Code::not_found, file.path(), "its shard ", quote(index.missing[0]), " is missing (",
              index.missing.size(), " of ", index.shard_paths.size(),
              " in all); download every shard into the index's folder");
  }
  return index;
}

}  // namespace tensord::formats
