#include "threads/fork_exclusion.hpp"

#include <pthread.h>

#include <mutex>
#include <vector>

#include "threads/locks.hpp"

namespace tensord::detail {
namespace {

// It is never destroyed, because tensors may be released after static destructors have run.
struct Registry {
  // Not std::recursive_mutex, which the child could not unlock: its thread has another id.
  std::mutex mutex;
  Guarded<std::vector<ForkListener*>, ForkExclusion> listeners;
};

thread_local unsigned exclusions = 0;

Registry& registry();

void begin_exclusion() {
  if (exclusions++ == 0) registry().mutex.lock();
}

void end_exclusion() {
  assert(exclusions > 0);
  if (--exclusions == 0) registry().mutex.unlock();
}

void tell_before_fork() {
  // This one lasts until after the fork.
  begin_exclusion();
  const ForkExclusion no_fork;
  for (ForkListener* listener : registry().listeners(no_fork)) listener->before_fork();
}

void tell_parent() {
  const ForkExclusion no_fork;
  for (ForkListener* listener : registry().listeners(no_fork)) listener->after_fork_in_parent();
  end_exclusion();
}

void tell_child() {
  const ForkExclusion no_fork;
  ++fork_depth;
  // A copy, because a listener may stop listening.
  for (ForkListener* listener : std::vector(registry().listeners(no_fork))) listener->after_fork_in_child();
  end_exclusion();
}

Registry& registry() {
  static auto* const instance = [] {
    ::pthread_atfork(tell_before_fork, tell_parent, tell_child);
    return new Registry;
  }();
  return *instance;
}

// A fork in the middle of that initialisation would leave the child waiting for it.
[[maybe_unused]] const Registry& registered_at_load = registry();

}  // namespace

ForkExclusion::ForkExclusion() { begin_exclusion(); }
ForkExclusion::~ForkExclusion() { end_exclusion(); }

void ForkListener::start_listening(const ForkExclusion& no_fork) { registry().listeners(no_fork).push_back(this); }
void ForkListener::stop_listening(const ForkExclusion& no_fork) { std::erase(registry().listeners(no_fork), this); }

}  // namespace tensord::detail
