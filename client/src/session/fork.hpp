#pragma once

#include <atomic>
#include <cstdint>

#include "base/fd.hpp"

namespace tensord::detail {

class Session;

// While one exists, no other thread forks or has one. It guards what a child must find whole. Never wait under it.
class ForkExclusion {
 public:
  ForkExclusion();
  ForkExclusion(const ForkExclusion&) = delete;
  ForkExclusion& operator=(const ForkExclusion&) = delete;
  ~ForkExclusion();
};

// Both need a ForkExclusion.
void enrol_for_forks(Session* session);
void withdraw_from_forks(Session* session);

// How many forks lie between the first process and this one. What was made under another count is the parent's.
inline std::atomic<std::uint32_t> fork_depth = 0;

// A lifeline that has no session yet. If another thread forks meanwhile, the child closes its copy, which would
// otherwise keep the parent's holds alive.
class NewLifeline {
 public:
  NewLifeline();
  NewLifeline(const NewLifeline&) = delete;
  NewLifeline& operator=(const NewLifeline&) = delete;
  ~NewLifeline();

  [[nodiscard]] int daemon_end() const { return daemon_end_.get(); }
  // Needs a ForkExclusion.
  Fd take() { return std::move(own_end_); }
  void close();

 private:
  Fd own_end_;
  Fd daemon_end_;
};

}  // namespace tensord::detail
