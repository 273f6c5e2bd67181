#include "elements.hpp"

namespace {

gboolean register_elements(GstPlugin* plugin) {
  return static_cast<gboolean>(
      gst_element_register(plugin, "tensordsink", GST_RANK_NONE, tensord::gst::sink_type()) != FALSE &&
      gst_element_register(plugin, "tensordsrc", GST_RANK_NONE, tensord::gst::source_type()) != FALSE);
}

}  // namespace

#define PACKAGE "tensord"
GST_PLUGIN_DEFINE(GST_VERSION_MAJOR, GST_VERSION_MINOR, tensord, "Shares buffers between processes through tensord",
                  register_elements, PLUGIN_VERSION, "Apache 2.0", "tensord", "The tensord project")
