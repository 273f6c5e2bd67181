#pragma once

#include "label.hpp"

namespace tensord::gst {

// Moves the times of a sender's pipeline into a receiver's. The first buffer of a run is due when it arrives, or when
// the run before it ends if that is later, and the others keep their distance from it.
class Timeline {
 public:
  // `now` is the receiver's running time. Returns whether the buffer starts a run.
  bool stamp(GstBuffer* buffer, const Label& label, GstClockTime now);
  // The next buffer starts a run. That is due at once if the receiver's running time has been `rewound`.
  void restart(bool rewound);

 private:
  std::optional<std::string> run_;
  // From the sender's running time to the receiver's, modulo 2^64.
  GstClockTime offset_ = 0;
  GstClockTime end_ = 0;
};

}  // namespace tensord::gst
