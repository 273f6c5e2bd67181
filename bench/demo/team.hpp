#pragma once

#include <functional>
#include <string>
#include <vector>

#include "support/daemon.hpp"

namespace tensord::bench {

// Processes that all get their weights in one of the ways of workers.hpp.
class Team {
 public:
  // One after the other, so that each has the machine to itself while it is timed.
  Team(int size, const std::function<void(const test::Line&)>& work);

  // What they all agree on.
  [[nodiscard]] std::string checksum() const;
  static void print_heading(const std::string& title);
  void print(const char* label) const;
  void kill_one() { workers_.pop_back(); }
  [[nodiscard]] int size() const { return static_cast<int>(workers_.size()); }

 private:
  std::vector<test::Process> workers_;
  std::vector<double> milliseconds_;
};

}  // namespace tensord::bench
