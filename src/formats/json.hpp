#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "formats/input_file.hpp"

namespace tensord::formats {

// The limit that safetensors sets for a header. It serves for an index too.
inline constexpr std::uint64_t kMaxJsonBytes = 100'000'000;
// Values in a header or an index that describe no tensor, such as metadata. Millions fit in the limit above.
inline constexpr std::size_t kMaxOtherValues = 262'144;

struct JsonValue {
  // `count` is an integer from 0 to 2^64 - 1, and `number` any other.
  enum class Kind { object, array, string, count, number, boolean, null };

  Kind kind;
  std::string_view text;  // Of a string or a `number`.
  std::uint64_t count = 0;
};

// The keys that lead to a value. An array adds an empty one.
using JsonPath = std::span<const std::string>;

// Calls `visit` for each value in turn, for an object or array before what it holds. No tree is built. Bad syntax or
// UTF-8, a repeated key and deep nesting reject `file`, of which `what` ("its header") is `text`.
void walk_json(const InputFile& file, std::string_view what, std::string_view text,
               const std::function<void(JsonPath, const JsonValue&)>& visit);

// A JSON file's bytes as UTF-8 with no byte order mark, from that or from the UTF-16 that Windows tools write.
std::string decode_json_text(std::string_view bytes);

// UTF-8 text as a JSON string, with its quotes.
std::string json_string(std::string_view text);

}  // namespace tensord::formats
