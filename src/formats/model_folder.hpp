#pragma once

#include <string>

namespace tensord::formats {

// The path of the index or the safetensors file that stands for a model's folder. It fails where that is not clear.
std::string find_entry_file(const std::string& folder);

// The index that stands for the same model as this safetensors file, or the reverse.
std::string other_form_of(const std::string& entry_file);

}  // namespace tensord::formats
