#pragma once

#include <tensord/dtype.hpp>

#include <cstdint>
#include <optional>
#include <string>

#include "formats/input_file.hpp"

namespace tensord::formats {

// Where a value was read from and as which dtype, in the three texts that are published with it. They tell a later load
// whether the name has its files, an earlier state of them, or something else.
class Origin {
 public:
  Origin() = default;
  // `entry` is the index or the single file, and `dtype` what the load asked for.
  Origin(const InputFile& entry, bool from_folder, std::optional<DType> dtype);

  // Each file that is read is added.
  void add(const FileStamp& stamp);
  // Says that some tensor is not as its file has it.
  void note_conversion() { is_converted_ = true; }

  // That of the entry, absolute and lexically normal. With a dtype it ends as in " as float32".
  [[nodiscard]] std::string path() const { return path_ + as_dtype_; }
  // The same with symbolic links resolved.
  [[nodiscard]] std::string real_path() const { return real_path_ + as_dtype_; }
  // Equal for the same values from these same files, unchanged, by whatever path or mount they are reached.
  [[nodiscard]] std::string fingerprint() const { return std::to_string(hash_) + (is_converted_ ? as_dtype_ : ""); }
  // Whether an earlier origin with these two paths lay in the same place, and had the same dtype. A folder's model
  // stays in its place when it is saved again with or without shards.
  [[nodiscard]] bool is_in_place_of(const std::string& path, const std::string& real_path) const;

 private:
  std::string path_;
  std::string real_path_;
  std::string as_dtype_;
  bool from_folder_ = false;
  bool is_converted_ = false;
  // FNV-1a. Unlike std::hash, it is the same in every build, as fingerprints from different processes must be.
  std::uint64_t hash_ = 0xcbf29ce484222325;
};

}  // namespace tensord::formats
