#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>

#include "base/time.hpp"

namespace tensord::bench {

// Says on standard error which measurement is running. Nothing runs beside that, which could disturb it.
class Progress {
 public:
  // 0 if the number of runs is not known.
  void expect(std::size_t runs) { expected_ = runs; }
  void begin(const std::string& name, std::int64_t iterations);
  void finish() const;

 private:
  const Nanos start_ = monotonic_now();
  std::size_t expected_ = 0;
  std::size_t begun_ = 0;
  std::map<std::string, std::int64_t> iterations_;
};

}  // namespace tensord::bench
