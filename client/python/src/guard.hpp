#pragma once

#include "bindings.hpp"

namespace tensord::python {

// tensord.Guard. It takes the lock when a `with` enters it, so that one that is never entered blocks nobody.
class PyGuard {
 public:
  PyGuard(Tensor tensor, bool exclusive, Seconds timeout, bool allow_torn)
      : tensor_(std::move(tensor)), exclusive_(exclusive), allow_torn_(allow_torn), timeout_(timeout) {}

  nb::object enter();
  void exit(bool failing);
  [[nodiscard]] bool torn() const { return torn_; }

 private:
  Tensor tensor_;
  bool exclusive_;
  bool allow_torn_;
  Seconds timeout_;
  bool on_device_ = false;
  bool torn_ = false;
  std::optional<ReadGuard> reading_;
  std::optional<WriteGuard> writing_;
};

}  // namespace tensord::python
