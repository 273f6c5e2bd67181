#pragma once

#include <tensord/channel.hpp>
#include <tensord/info.hpp>
#include <tensord/options.hpp>
#include <tensord/watch.hpp>

#include <variant>

#include "cli/metrics.hpp"

namespace tensord::cli {

struct TensorInfo {
  std::string key;  // Empty for a tensor that is not in a bundle.
  DType dtype = DType::uint8;
  std::vector<std::int64_t> shape;
  std::uint64_t nbytes = 0;
};

// The sum of one process's clients.
struct ProcessInfo {
  std::int32_t pid = 0;
  std::uint32_t uid = 0;
  std::string command;
  std::uint64_t clients = 0;
  std::uint64_t buffers = 0;
  std::uint64_t held_bytes = 0;
  std::uint64_t cached_bytes = 0;
  double age = 0;
};

// JSON has the first, and a table the second.
struct Clients {
  std::vector<ClientInfo> records;
  std::vector<ProcessInfo> processes;
};

struct Shown {
  NameDetails info;
  Meta meta;
  std::vector<TensorInfo> entries;
  Clients holders;
};

// A value that was moved between a file and a name.
struct Transfer {
  enum class Direction { stored, saved };

  Direction direction = Direction::stored;
  std::string name;
  std::string file;
  std::uint64_t revision = 0;
  std::uint64_t tensors = 0;
  std::uint64_t nbytes = 0;
};

struct Removed {
  std::vector<std::string> names;
};

struct Trimmed {
  std::uint64_t bytes = 0;
};

struct Stopped {
  std::int32_t pid = 0;
};

struct Traffic {
  std::vector<ChannelDetails> channels;
  std::map<std::uint64_t, double> rates;        // Messages per second, by end.
  std::map<std::int32_t, std::string> scripts;  // By pid, for a table. Empty where it is not known.
};

struct Overview {
  Status status;
  std::vector<PoolInfo> pools;
  Clients clients;
  std::vector<NameDetails> names;
  Traffic traffic;
};

struct Finding {
  // `absent`: something optional is not there.
  enum class Verdict { ok, absent, warning, failed };

  std::string check;
  Verdict verdict = Verdict::ok;
  std::string what;
  std::string cure;
};

std::string to_string(Finding::Verdict verdict);
// The user's name, or else the number.
std::string user_name(std::uint32_t uid);

// What a verb has to say, before it is put into words or JSON.
using Report =
    std::variant<Status, std::vector<PoolInfo>, std::vector<NameDetails>, Shown, Clients, std::vector<HoldingInfo>,
                 Transfer, Removed, Trimmed, Stopped, Traffic, Overview, Metrics, std::vector<Finding>>;

// For people (text.cpp) and for programs (json.cpp).
std::string to_text(const Report& report);
std::string to_json(const Report& report);
// One line.
std::string to_text(const NameEvent& event);
std::string to_json(const NameEvent& event);
// With its lists cut to fit this many rows.
std::string to_text(const Overview& overview, std::size_t rows);

}  // namespace tensord::cli
