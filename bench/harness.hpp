#pragma once

#include <benchmark/benchmark.h>

#include <functional>
#include <string>

#include "base/time.hpp"

// Measurements are Google Benchmark's, repeated in random order. Targets compare their medians.
namespace tensord::bench {

inline constexpr const char* kConfig = "[pool.default]\ncapacity = '4GiB'\n";

// A loop of passes: first Google Benchmark's, timed as a whole, and then some that are timed one by one for the tail.
class State {
 public:
  State(benchmark::State& whole, std::vector<double>& passes) : whole_(whole), passes_(passes) {}

  class Iterator {
   public:
    explicit Iterator(State& state) : state_(state) {}
    int operator*() const { return 0; }
    void operator++() {}
    bool operator!=(std::nullptr_t) { return (state_.last_ == 0 && state_.whole_.KeepRunning()) || state_.time_pass(); }

   private:
    State& state_;
  };

  Iterator begin() { return Iterator(*this); }
  static std::nullptr_t end() { return nullptr; }

 private:
  bool time_pass();

  benchmark::State& whole_;
  std::vector<double>& passes_;
  Nanos last_ = 0;
  Nanos stop_ = 0;
  std::size_t left_ = 2000;
};

using Body = std::function<void(State&)>;

// Times each pass of the body's `for (auto _ : state)` loop.
void measure(const std::string& name, const Body& body);
// A quantity that does its own set-up and measuring: seconds, bytes or a count.
void count(const std::string& name, const std::function<double()>& quantity);

enum class Goal {
  times_at_most,   // measured / floor
  floor_only,      // The same with no bound, to explain another row.
  speed_at_least,  // floor / measured
  memory_at_most,  // measured / floor, in bytes
  count_at_most,   // It has no floor.
  bytes_at_most,
};

void target(const std::string& label, const std::string& measured, Goal goal, double bound,
            const std::string& floor = "");

template <class Work>
double seconds_for(Work work) {
  const Nanos start = monotonic_now();
  work();
  return to_seconds(monotonic_now() - start);
}

// The median of three times, after one that is left out. That one fills the CPU's caches and, in a virtual machine,
// gets back from the host the free pages that it had taken; either would favour whatever was measured second.
double settled(const std::function<double()>& once);

// Keeps the calling thread, and whatever it starts, on the nth of the cores that the benchmark may use.
class Pin {
 public:
  explicit Pin(int nth);
  Pin(const Pin&) = delete;
  Pin& operator=(const Pin&) = delete;
  ~Pin();
};

// Each of these registers one subject's measurements and targets.
void add_storage();
void add_requests();
void add_channels();
void add_scaling();
void add_weights();
void add_daemon();
void add_restart();
void add_pauses();
void add_disk();
void add_dma();
void add_gpu();

}  // namespace tensord::bench
