#pragma once

#include <tensord/options.hpp>

#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

namespace tensord::cli {

enum class Verb { status, pools, ls, watch, show, clients, channels, top, put, get, rm, trim, metrics, doctor, stop };

// What the user asked for. A member that the verb does not take is empty.
struct Arguments {
  Verb verb = Verb::status;
  std::string socket;
  bool json = false;
  std::string name;
  std::vector<std::string> names;
  std::string prefix;
  std::string file;
  std::string pool;
  std::optional<DType> dtype;
  std::int32_t pid = 0;
  Seconds timeout{0};
  Seconds ttl = kForever;
  bool evictable = false;
  bool persist = false;
  bool force = false;
  std::string shell;
  Seconds interval{1};
};

// The answer to --help, --version or the verb `completion`.
struct Notice {
  std::string text;
};

struct UsageError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// `words` are those after the program's name. Throws UsageError.
std::variant<Arguments, Notice> parse_arguments(std::vector<std::string> words);

}  // namespace tensord::cli
