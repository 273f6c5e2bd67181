#pragma once

#include <tensord/dtype.hpp>

#include <optional>
#include <string>

#include "support/daemon.hpp"

// The ways in which a worker can come by its weights. Each sends how many milliseconds it took to get them and to read
// every page, and then a checksum of all keys, dtypes, shapes and bytes whenever it is asked.
namespace tensord::bench {

void attach(const test::Line& parent, const test::Daemon& daemon);
void map_the_files(const test::Line& parent, const std::string& path);
void read_for_itself(const test::Line& parent, const std::string& path, std::optional<DType> dtype);

}  // namespace tensord::bench
