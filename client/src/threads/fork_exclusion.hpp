#pragma once

#include <atomic>
#include <cstdint>

namespace tensord::detail {

// While one exists, no other thread forks or has one. It guards what a child must find whole. Never wait under it.
class ForkExclusion {
 public:
  ForkExclusion();
  ForkExclusion(const ForkExclusion&) = delete;
  ForkExclusion& operator=(const ForkExclusion&) = delete;
  ~ForkExclusion();
};

// What must act when the process forks. The thread that forks makes these calls, under one ForkExclusion.
class ForkListener {
 public:
  ForkListener(const ForkListener&) = delete;
  ForkListener& operator=(const ForkListener&) = delete;

  virtual void before_fork() noexcept {}
  virtual void after_fork_in_parent() noexcept {}
  virtual void after_fork_in_child() noexcept = 0;

 protected:
  ForkListener() = default;
  ~ForkListener() = default;

  void start_listening(const ForkExclusion& no_fork);
  // A derived class calls it first in its destructor. It may be called more than once.
  void stop_listening(const ForkExclusion& no_fork);
};

// How many forks lie between the first process and this one. What was made under another count is the parent's.
inline std::atomic<std::uint32_t> fork_depth = 0;

}  // namespace tensord::detail
