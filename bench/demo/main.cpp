// scripts/demo: workers share one checkpoint through a private daemon, beside workers that map or read it themselves.

#include <algorithm>
#include <cstdio>

#include "../checkpoint.hpp"
#include "base/sizes.hpp"
#include "base/text.hpp"
#include "base/time.hpp"
#include "formats/checkpoint.hpp"
#include "team.hpp"
#include "tensor/convert.hpp"
#include "workers.hpp"

namespace tensord::bench {
namespace {

using test::Line;

constexpr int kWorkers = 8;

void require(bool condition, const char* otherwise) {
  if (!condition) fail(Code::system, otherwise);
}

// Another dtype than most of the file has. Nothing if it has no floats to convert.
std::optional<DType> other_dtype(const formats::Checkpoint& checkpoint) {
  std::uint64_t floats = 0;
  std::uint64_t float32 = 0;
  for (const auto& [key, layout] : checkpoint.tensors()) {
    if (is_convertible(layout.dtype())) floats += layout.nbytes();
    if (layout.dtype() == DType::float32) float32 += layout.nbytes();
  }
  if (floats == 0) return std::nullopt;
  return 2 * float32 > floats ? DType::bfloat16 : DType::float32;
}

// Prints a table of the ways to get the weights, and leaves them in the daemon. Returns the workers that share them.
Team compare(const test::Daemon& daemon, const std::string& path, std::optional<DType> dtype) {
  const formats::Checkpoint checkpoint(path, dtype);
  Team::print_heading(dtype ? cat("Converted to ", to_string(*dtype)) : "As they are stored");
  std::vector<std::string> checksums;
  const auto show = [&](const char* label, const Team& team) {
    checksums.push_back(team.checksum());
    team.print(label);
  };

  const auto is_swapped = [](const auto& source) { return source.swap_width != 1; };
  if (dtype || std::ranges::any_of(checkpoint.sources(), is_swapped)) {
    std::printf("  %-32s cannot, since the file has other bytes\n", "mapping the file");
  } else {
    show("mapping the file", Team(kWorkers, [&](const Line& parent) { map_the_files(parent, path); }));
  }
  // These need a copy each.
  const std::uint64_t copies = daemon.pool().capacity_bytes / std::max<std::uint64_t>(checkpoint.buffer_size(), 1);
  show(dtype ? "each converting for itself" : "each reading the file",
       Team(static_cast<int>(std::clamp<std::uint64_t>(copies, 1, kWorkers)),
            [&](const Line& parent) { read_for_itself(parent, path, dtype); }));

  const Nanos start = monotonic_now();
  std::ignore = dtype ? daemon.connect().load_as("model", path, *dtype) : daemon.connect().load("model", path);
  const double load_seconds = to_seconds(monotonic_now() - start);
  Team sharing(kWorkers, [&](const Line& parent) { attach(parent, daemon); });
  show("attaching through tensord", sharing);
  std::printf("  %-32s %7s %11.1f ms\n", "after loading it once", "", 1000 * load_seconds);
  require(std::ranges::count(checksums, checksums.front()) == std::ssize(checksums), "the teams' tensors differ");
  return sharing;
}

void show_deaths(const test::Daemon& daemon, Team& sharing) {
  const std::string checksum = sharing.checksum();
  sharing.kill_one();
  const Client client = daemon.connect();
  require(test::eventually([&] { return std::ssize(client.clients("model")) == sharing.size(); }),
          "the dead worker's hold stayed");
  require(sharing.checksum() == checksum, "the survivors' tensors changed");
  std::printf("Killed one worker with SIGKILL: its hold is gone, and the other %d still read the same bytes.\n",
              sharing.size());

  while (sharing.size() > 0) sharing.kill_one();
  client.remove("model");
  require(test::eventually([&] { return daemon.pool().used_bytes == 0; }), "memory leaked");
  std::printf("Killed the rest and removed the name: the pool has %s in use.\n",
              format_bytes(daemon.pool().used_bytes).c_str());
}

void run(std::string path) {
  const test::Daemon daemon("");
  if (path.empty()) {
    path = daemon.folder() / "made-up.safetensors";
    write_checkpoint(path, 256 * kMiB, 64);
    std::printf("No checkpoint was given, so this run wrote one of made-up weights.\n");
  }
  const formats::Checkpoint checkpoint(path);
  std::printf("%s has %zu tensors, and %s.\n", printable(path).c_str(), checkpoint.tensors().size(),
              format_bytes(checkpoint.buffer_size()).c_str());

  std::optional<Team> sharing = compare(daemon, path, std::nullopt);
  std::printf("Workers that can map a file and use it as it is do not need tensord to share it.\n");
  if (const std::optional<DType> dtype = other_dtype(checkpoint)) {
    sharing.reset();
    daemon.connect().remove("model");
    sharing = compare(daemon, path, dtype);
  } else {
    std::printf("\nIt has no floats to convert. Run this without a checkpoint to see what mapping cannot serve.\n");
  }
  std::printf("\nThe time is a worker's until it has read every page, and the memory is the workers' summed PSS.\n");
  std::printf("Every worker checked every tensor, and those of each table agree.\n");
  show_deaths(daemon, *sharing);
}

// For the benchmark: what connecting, attaching and touching every page adds to a new process, page tables included.
void print_private_bytes(const std::string& socket) {
  const auto private_bytes = [] {
    return test::proc_bytes(::getpid(), "status", "RssAnon") + test::proc_bytes(::getpid(), "status", "VmPTE");
  };
  const std::uint64_t before = private_bytes();
  const Bundle model = connect({.socket = socket}).get("model").bundle();
  for (const auto& [key, tensor] : model) {
    for (std::uint64_t at = 0; at < tensor.nbytes(); at += 4 * kKiB)
      static_cast<void>(static_cast<const volatile char*>(tensor.raw_data())[at]);
  }
  std::puts(cat(private_bytes() - before).c_str());
}

}  // namespace
}  // namespace tensord::bench

int main(int argc, char** argv) {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  try {
    if (arguments.size() == 2 && arguments[0] == "--private-bytes") {
      tensord::bench::print_private_bytes(arguments[1]);
    } else if (arguments.size() > 1 || (!arguments.empty() && arguments[0].starts_with("-"))) {
      std::fputs("usage: scripts/demo [CHECKPOINT]\n", stderr);
      return 2;
    } else {
      tensord::bench::run(arguments.empty() ? "" : arguments[0]);
    }
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "demo: %s\n", error.what());
    return 1;
  }
}
