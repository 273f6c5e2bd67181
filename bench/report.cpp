// From the samples to a table and to JSON.

#include "report.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <nlohmann/json.hpp>

#include "base/fail.hpp"
#include "base/sizes.hpp"

namespace tensord::bench {
namespace {

std::string number(double value, const char* unit) {
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), value >= 1000 ? "%.0f%s" : "%.3g%s", value, unit);
  return text.data();
}

std::string duration(double seconds) {
  return seconds < 1e-6   ? number(seconds * 1e9, " ns")
         : seconds < 1e-3 ? number(seconds * 1e6, " us")
                          : number(seconds * 1e3, " ms");
}

std::string size(double bytes) { return format_bytes(static_cast<std::uint64_t>(std::max(bytes, 0.0))); }

// bench/python/harness.py has the same limits.
constexpr double kWidestSpread = 1.5;
constexpr double kMostStolen = 0.1;

// Why the run cannot decide a target. Empty if it can.
std::string doubt_about(const Target& target, const std::map<std::string, Samples>& samples_by_name) {
  if (target.goal == Goal::floor_only || target.goal == Goal::memory_at_most || target.goal == Goal::bytes_at_most)
    return "";
  // A count that must be 0 is not a time.
  if (target.bound == 0) return "";
  double stolen = samples_by_name.at(target.measured).cores.stolen_share();
  if (!target.floor.empty()) {
    const Samples& floor = samples_by_name.at(target.floor);
    if (floor.spread() > kWidestSpread) return cat("the floor varied by ", number(floor.spread(), "x"));
    stolen = std::max(stolen, floor.cores.stolen_share());
  }
  return stolen > kMostStolen ? cat("the host took ", number(100 * stolen, "%")) : "";
}

nlohmann::json row_of(const Target& target, const std::map<std::string, Samples>& samples_by_name) {
  const Samples& ours = samples_by_name.at(target.measured);
  const double measured = ours.median();
  nlohmann::json row{{"work", target.label}, {"median", measured}, {"p99", ours.p99()}};
  const auto finish = [&](const std::array<std::string, 4>& cells, bool met) {
    row["cells"] = cells;
    row["verdict"] = met ? "met" : "**missed**";
    return row;
  };
  if (target.goal == Goal::count_at_most) {
    return finish({number(measured, ""), "", "", cat("at most ", number(target.bound, ""))}, measured <= target.bound);
  }
  if (target.goal == Goal::bytes_at_most) {
    return finish({size(measured), "", "", cat("under ", size(target.bound))}, measured <= target.bound);
  }

  const Samples& theirs = samples_by_name.at(target.floor);
  const std::string peer = target.floor.substr(target.floor.find('/') + 1);
  const bool memory = target.goal == Goal::memory_at_most;
  row.update({{"unit", memory ? "bytes" : "seconds"},
              {"peer", peer},
              {"peer_median", theirs.median()},
              {"peer_p99", theirs.p99()}});
  const auto show = [&](const Samples& samples) {
    return memory ? size(samples.median()) : cat(duration(samples.median()), " (", duration(samples.p99()), ")");
  };
  const bool speed = target.goal == Goal::speed_at_least;
  const double ratio = speed ? theirs.median() / measured : measured / theirs.median();
  if (target.goal == Goal::floor_only) {
    row.update(
        {{"cells", {show(ours), cat(show(theirs), " ", peer), number(ratio, "x the time"), ""}}, {"verdict", ""}});
    return row;
  }
  return finish({show(ours), cat(show(theirs), " ", peer),
                 number(ratio, speed    ? "x the speed"
                               : memory ? "x the memory"
                                        : "x the time"),
                 cat(speed ? "at least " : "at most ", number(target.bound, "x"))},
                speed ? ratio >= target.bound : ratio <= target.bound);
}

}  // namespace

double percentile(std::vector<double> samples, double fraction) {
  std::sort(samples.begin(), samples.end());
  const auto rank = static_cast<std::size_t>(std::ceil(fraction * static_cast<double>(samples.size())));
  return samples.at(std::max<std::size_t>(rank, 1) - 1);
}

double Samples::spread() const {
  std::vector<double> sorted = runs;
  std::sort(sorted.begin(), sorted.end());
  const std::size_t outer = sorted.size() / 4;
  return sorted.at(sorted.size() - 1 - outer) / sorted.at(outer);
}

void report(const std::vector<Target>& goals, const std::map<std::string, Samples>& samples_by_name,
            const CoreTime& cores, const std::string& json_file) {
  nlohmann::json rows = nlohmann::json::array();
  std::printf("| work | tensord (p99) | floor or peer (p99) | ratio | target | |\n|---|---|---|---|---|---|\n");
  for (const Target& target : goals) {
    if (!samples_by_name.contains(target.measured) ||
        (!target.floor.empty() && !samples_by_name.contains(target.floor)))
      continue;
    const bool repeated = !rows.empty() && rows.back()["work"] == target.label;
    nlohmann::json row = row_of(target, samples_by_name);
    const std::string doubt = doubt_about(target, samples_by_name);
    if (!doubt.empty()) row.update({{"verdict", "unstable: " + doubt}, {"unstable", doubt}});
    std::string line = repeated ? "the same" : target.label;
    for (const nlohmann::json& cell : row["cells"]) line += cat(" | ", cell.get<std::string>());
    std::printf("| %s | %s |\n", line.c_str(), row["verdict"].get<std::string>().c_str());
    row.erase("cells");
    if (target.goal != Goal::floor_only && doubt.empty()) row["met"] = row["verdict"] == "met";
    row.erase("verdict");
    rows.push_back(std::move(row));
  }
  std::printf("\nThe host took %.1f%% of the time in which the cores had work.\n", 100 * cores.stolen_share());
  if (!json_file.empty() && !(std::ofstream(json_file) << rows.dump(1) << "\n")) fail_errno("cannot write ", json_file);
}

}  // namespace tensord::bench
