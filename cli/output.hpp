#pragma once

#include <string_view>

namespace tensord::cli {

// Call it first: it makes every way in which output can fail an error that the functions below see.
void prepare_output();

// To standard output. Throws if it cannot be written, but returns false if the reader has only lost interest, as `head`
// does.
bool print(std::string_view text);

// To standard error, where a failure has nowhere to be reported.
void print_aside(std::string_view text);

// One printable line on standard error.
void print_error(std::string_view message);

}  // namespace tensord::cli
