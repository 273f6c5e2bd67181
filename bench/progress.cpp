#include "progress.hpp"

#include <unistd.h>

#include <cstdio>
#include <utility>

#include "base/fail.hpp"

namespace tensord::bench {
namespace {

constexpr const char* kClearLine = "\r\x1b[K";

bool on_terminal() { return ::isatty(STDERR_FILENO) != 0; }

}  // namespace

void Progress::begin(const std::string& name, std::int64_t iterations) {
  // Within its first run, Google Benchmark tries longer and longer loops.
  if (const std::int64_t before = std::exchange(iterations_[name], iterations); before != 0 && before < iterations)
    return;
  const std::string line = cat((monotonic_now() - start_) / kSecond, " s, run ", ++begun_,
                               expected_ != 0 ? cat(" of ", expected_) : "", ": ", name);
  std::fputs((on_terminal() ? kClearLine + line.substr(0, 79) : line + "\n").c_str(), stderr);
}

void Progress::finish() const {
  if (begun_ != 0 && on_terminal()) std::fputs(kClearLine, stderr);
}

}  // namespace tensord::bench
