#include "team.hpp"

#include <algorithm>
#include <cstdio>

#include "base/fail.hpp"
#include "base/sizes.hpp"

namespace tensord::bench {

Team::Team(int size, const std::function<void(const test::Line&)>& work) {
  for (int index = 0; index < size; ++index) milliseconds_.push_back(std::stod(workers_.emplace_back(work).receive()));
  std::sort(milliseconds_.begin(), milliseconds_.end());
}

std::string Team::checksum() const {
  for (const test::Process& worker : workers_) worker.send();
  std::string first = workers_.front().receive();
  for (std::size_t index = 1; index < workers_.size(); ++index) {
    if (workers_[index].receive() != first) fail(Code::system, "worker ", index + 1, " has other bytes than the first");
  }
  return first;
}

void Team::print_heading(const std::string& title) {
  std::printf("\n%-34s %7s %14s %15s\n", title.c_str(), "workers", "time for each", "memory for all");
}

void Team::print(const char* label) const {
  std::uint64_t bytes = 0;
  for (const test::Process& worker : workers_) bytes += test::proc_bytes(worker.pid(), "smaps_rollup", "Pss");
  std::printf("  %-32s %7d %11.1f ms %15s\n", label, size(), milliseconds_[milliseconds_.size() / 2],
              format_bytes(bytes).c_str());
}

}  // namespace tensord::bench
