#include "label.hpp"

#include <charconv>

namespace tensord::gst {
namespace {

constexpr std::string_view kVersion = "1";
// The others describe a GstBuffer as an object of its process.
constexpr guint kFlagsOfData = ~guint{(GST_MINI_OBJECT_FLAG_LAST - 1) | GST_BUFFER_FLAG_TAG_MEMORY};

std::string text_in(const Meta& meta, const std::string& key) {
  const auto found = meta.find(key);
  return found != meta.end() ? found->second : "";
}

std::optional<std::int64_t> number_in(const Meta& meta, const std::string& key, std::int64_t least, std::int64_t most) {
  const auto found = meta.find(key);
  if (found == meta.end()) return {};
  const std::string& text = found->second;
  std::int64_t number = 0;
  const auto [end, failure] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (failure != std::errc() || end != text.data() + text.size() || number < least || number > most) {
    refuse("the meta " + key + " must be a whole number from " + std::to_string(least) + " to " + std::to_string(most));
  }
  return number;
}

GstClockTime time_in(const Meta& meta, const std::string& key) {
  const auto number = number_in(meta, key, 0, G_MAXINT64);
  return number ? static_cast<GstClockTime>(*number) : GST_CLOCK_TIME_NONE;
}

}  // namespace

Label Label::from(const Meta& meta) {
  if (meta.contains("gst.version") && meta.at("gst.version") != kVersion)
    refuse("the meta gst.version is not 1, which is all that this plug-in knows; upgrade it");
  return {.caps = text_in(meta, "gst.caps"),
          .pts = time_in(meta, "gst.pts"),
          .dts = time_in(meta, "gst.dts"),
          .duration = time_in(meta, "gst.duration"),
          .shift = number_in(meta, "gst.shift", G_MININT64, G_MAXINT64).value_or(0),
          .run = text_in(meta, "gst.run"),
          .flags = static_cast<guint>(number_in(meta, "gst.flags", 0, G_MAXUINT).value_or(0)) & kFlagsOfData};
}

Meta Label::to_meta() const {
  Meta meta{{"gst.version", std::string(kVersion)}, {"gst.run", run}};
  if (!caps.empty()) meta["gst.caps"] = caps;
  if (pts <= G_MAXINT64) meta["gst.pts"] = std::to_string(pts);
  if (dts <= G_MAXINT64) meta["gst.dts"] = std::to_string(dts);
  if (duration <= G_MAXINT64) meta["gst.duration"] = std::to_string(duration);
  if (shift != 0) meta["gst.shift"] = std::to_string(shift);
  if ((flags & kFlagsOfData) != 0) meta["gst.flags"] = std::to_string(flags & kFlagsOfData);
  return meta;
}

}  // namespace tensord::gst
