#pragma once

#include <string>
#include <vector>

#include "formats/input_file.hpp"

namespace tensord::formats {

// A *.safetensors.index.json, whose "weight_map" gives the file of each tensor.
struct ShardIndex {
  struct Listing {
    std::string key;
    std::string shard;
  };

  std::vector<Listing> listings;
  std::vector<std::string> shard_paths;  // In the order of their names.
  std::vector<std::string> missing;      // The names of those that do not exist, even as a link.
};

ShardIndex list_shards(const InputFile& file);
// The same, but fails if a shard is missing.
ShardIndex read_shard_index(const InputFile& file);

}  // namespace tensord::formats
