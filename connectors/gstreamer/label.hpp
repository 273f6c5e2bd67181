#pragma once

#include <tensord/options.hpp>

#include "glib.hpp"

namespace tensord::gst {

// What a message's meta says about its buffer. docs/guides/gstreamer.md specifies the keys, all of which are optional.
struct Label {
  std::string caps{};
  GstClockTime pts = GST_CLOCK_TIME_NONE;
  GstClockTime dts = GST_CLOCK_TIME_NONE;
  GstClockTime duration = GST_CLOCK_TIME_NONE;
  // What to add to a timestamp to get the sender's running time.
  GstClockTimeDiff shift = 0;
  // The running times of buffers can be compared only if this is the same.
  std::string run{};
  guint flags = 0;

  // Throws for a later version of the keys, and for a number that is none.
  static Label from(const Meta& meta);
  [[nodiscard]] Meta to_meta() const;
};

}  // namespace tensord::gst
