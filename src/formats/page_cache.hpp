#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "formats/input_file.hpp"

namespace tensord::formats {

// For each of these rising offsets in the file, whether it is known not to be in the page cache. The cache is left as
// it was. Nobody else may read from `file` meanwhile.
std::vector<bool> find_uncached(const InputFile& file, std::span<const std::uint64_t> offsets);

}  // namespace tensord::formats
