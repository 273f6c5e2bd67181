#pragma once

#include <map>
#include <string>
#include <vector>

#include "harness.hpp"
#include "host.hpp"

namespace tensord::bench {

struct Target {
  std::string label;
  std::string measured;
  Goal goal;
  double bound;
  std::string floor;
};

// By nearest rank.
double percentile(std::vector<double> samples, double fraction);

struct Samples {
  std::vector<double> runs;
  std::vector<double> passes;  // Timed one by one, where the work is a loop.
  CoreTime cores;              // During all of them.

  [[nodiscard]] double median() const { return percentile(runs, 0.5); }
  [[nodiscard]] double p99() const { return percentile(passes.empty() ? runs : passes, 0.99); }
  // The slowest run over the fastest, without the outer quarter at each end, which cannot move the median.
  [[nodiscard]] double spread() const;
};

// Prints a Markdown table of the goals that have samples_by_name, and writes the same as JSON if there is a file.
void report(const std::vector<Target>& goals, const std::map<std::string, Samples>& samples_by_name,
            const CoreTime& cores, const std::string& json_file);

}  // namespace tensord::bench
