#pragma once

#include <cassert>
#include <mutex>
#include <utility>

// Lock rules as types. Each kind of mutex is a type of its own, and a function says by its parameters what it needs:
//
//   Held<Mutex>               The caller has the lock, and keeps it throughout.
//   std::unique_lock<Mutex>&  The caller has the lock, but the function may let go of it, so anything may change.
//   neither                   It needs no lock, or takes it itself.
//
// They prove the kind of mutex, not which object's it is.
namespace tensord::detail {

// Proof that the caller holds a mutex. It is empty, so passing it costs nothing. Never store one.
template <class Mutex>
class Held {
 public:
  Held([[maybe_unused]] const std::unique_lock<Mutex>& lock) { assert(lock.owns_lock()); }
  Held(const std::lock_guard<Mutex>& /*lock*/) {}
};

// A value that can be reached only by showing its lock, as in `value(lock)`.
template <class Value, class Proof>
class Guarded {
 public:
  Guarded() = default;
  template <class... Arguments>
  explicit Guarded(std::in_place_t /*tag*/, Arguments&&... arguments) : value_(std::forward<Arguments>(arguments)...) {}
  Guarded(const Guarded&) = delete;
  Guarded& operator=(const Guarded&) = delete;

  Value& operator()(const Proof& /*lock*/) { return value_; }
  const Value& operator()(const Proof& /*lock*/) const { return value_; }
  // Only for a thread that has the last reference to the owner.
  Value& without_lock() { return value_; }

 private:
  Value value_{};
};

// Lets go of a lock for a scope.
template <class AnyLock>
class Unlocked {
 public:
  explicit Unlocked(AnyLock& lock) : lock_(lock) { lock_.unlock(); }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked() { lock_.lock(); }

 private:
  AnyLock& lock_;
};

}  // namespace tensord::detail
