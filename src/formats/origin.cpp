#include "formats/origin.hpp"

#include <filesystem>

#include "formats/model_folder.hpp"

namespace tensord::formats {

Origin::Origin(const InputFile& entry, bool from_folder, std::optional<DType> dtype)
    : path_(std::filesystem::path(entry.path()).lexically_normal()),
      as_dtype_(dtype ? cat(" as ", to_string(*dtype)) : ""),
      from_folder_(from_folder) {
  std::error_code nameless;  // As a memfd below /proc/self/fd is.
  real_path_ = std::filesystem::canonical(entry.path(), nameless);
  if (nameless) real_path_ = path_;
}

void Origin::add(const FileStamp& stamp) {
  for (const std::uint64_t field : {stamp.inode, stamp.size, stamp.modified_ns, stamp.changed_ns}) {
    for (unsigned shift = 0; shift < 64; shift += 8) hash_ = (hash_ ^ (field >> shift & 0xff)) * 0x100000001b3;
  }
}

bool Origin::is_in_place_of(const std::string& path, const std::string& real_path) const {
  if (path == path_ + as_dtype_ || real_path == real_path_ + as_dtype_) return true;
  return from_folder_ &&
         (path == other_form_of(path_) + as_dtype_ || real_path == other_form_of(real_path_) + as_dtype_);
}

}  // namespace tensord::formats
