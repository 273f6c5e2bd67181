#include "timeline.hpp"

#include <algorithm>

namespace tensord::gst {

bool Timeline::stamp(GstBuffer* buffer, const Label& label, GstClockTime now) {
  // A missing time is the largest number.
  const GstClockTime earliest = std::min(label.pts, label.dts);
  if (!GST_CLOCK_TIME_IS_VALID(earliest)) {
    // Amid timed buffers of its own run it continues one of them, as a part of a frame does.
    if (run_ != label.run) GST_BUFFER_PTS(buffer) = now;
    return false;
  }
  const bool starts = run_ != label.run;
  if (starts) {
    run_ = label.run;
    offset_ = std::max(now, end_) - (earliest + label.shift);
  }
  const auto moved = [&](GstClockTime time) {
    if (!GST_CLOCK_TIME_IS_VALID(time)) return GST_CLOCK_TIME_NONE;
    return static_cast<GstClockTime>(std::max<gint64>(static_cast<gint64>(time + label.shift + offset_), 0));
  };
  GST_BUFFER_PTS(buffer) = moved(label.pts);
  GST_BUFFER_DTS(buffer) = moved(label.dts);
  const GstClockTime shown = moved(GST_CLOCK_TIME_IS_VALID(label.pts) ? label.pts : label.dts);
  end_ = std::max(end_, shown + (GST_CLOCK_TIME_IS_VALID(label.duration) ? label.duration : 1));
  return starts;
}

void Timeline::restart(bool rewound) {
  run_.reset();
  if (rewound) end_ = 0;
}

}  // namespace tensord::gst
