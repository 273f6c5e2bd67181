#pragma once

#include <gst/gst.h>
#include <tensord/error.hpp>

#include <memory>
#include <string>

// What the plug-in needs to use GLib's objects from C++.
namespace tensord::gst {

struct Release {
  void operator()(GstBuffer* buffer) const { gst_buffer_unref(buffer); }
  void operator()(GstCaps* caps) const { gst_caps_unref(caps); }
  void operator()(GstAllocator* allocator) const { gst_object_unref(allocator); }
  void operator()(GstBufferPool* pool) const { gst_object_unref(pool); }
  void operator()(GstElement* element) const { gst_object_unref(element); }
  void operator()(gchar* text) const { g_free(text); }
};

template <class T>
using Owned = std::unique_ptr<T, Release>;

inline constexpr auto kPlainMemory = GstMemoryFlags(0);

inline std::string text_of(const GstCaps* caps) { return Owned<gchar>(gst_caps_to_string(caps)).get(); }

inline std::string string_in(const GValue* value) {
  const char* text = g_value_get_string(value);
  return text != nullptr ? text : "";
}

// What GST_DEBUG=tensord:4 shows.
inline GstDebugCategory* plugin_log() {
  static GstDebugCategory* const category = [] {
    GstDebugCategory* made = nullptr;
    GST_DEBUG_CATEGORY_INIT(made, "tensord", 0, "tensordsink and tensordsrc");
    return made;
  }();
  return category;
}

// For data that cannot be passed on as what it claims to be.
[[noreturn]] inline void refuse(const std::string& why) { throw Error(Code::invalid_argument, why); }

}  // namespace tensord::gst
