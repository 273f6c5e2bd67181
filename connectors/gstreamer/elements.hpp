#pragma once

#include <tensord/channel.hpp>

#include "glib.hpp"

// The two elements, and the properties that both have.
namespace tensord::gst {

GType sink_type();
GType source_type();

// An element reads these properties when it leaves the state READY.
inline constexpr auto kSetting = GParamFlags(G_PARAM_READWRITE | G_PARAM_STATIC_STRINGS | int{GST_PARAM_MUTABLE_READY});
inline constexpr auto kFigure = GParamFlags(G_PARAM_READABLE | G_PARAM_STATIC_STRINGS);
inline constexpr guint kMostMessages = 4096;

// Each element's own properties are numbered from kFirstOwn.
struct EndSettings {
  enum Property : guint { kChannel = 1, kSocket, kSpin, kFirstOwn };

  std::string channel;
  std::string socket;
  Seconds spin = SenderOptions{}.spin;

  static void install(GObjectClass* type) {
    g_object_class_install_property(type, kChannel,
                                    g_param_spec_string("channel", "Channel", "The channel's name", "", kSetting));
    g_object_class_install_property(
        type, kSocket,
        g_param_spec_string("socket", "Socket", "The daemon's socket, or empty to find it as any client does", "",
                            kSetting));
    g_object_class_install_property(
        type, kSpin,
        g_param_spec_double("spin", "Spin", "How many seconds a wait may poll before it sleeps", 0, 1,
                            SenderOptions{}.spin.count(), kSetting));
  }
  void set(guint property, const GValue* value) {
    if (property == kChannel) channel = string_in(value);
    if (property == kSocket) socket = string_in(value);
    if (property == kSpin) spin = Seconds(g_value_get_double(value));
  }
  void get(guint property, GValue* value) const {
    if (property == kChannel) g_value_set_string(value, channel.c_str());
    if (property == kSocket) g_value_set_string(value, socket.c_str());
    if (property == kSpin) g_value_set_double(value, spin.count());
  }
  void require_channel() const {
    if (channel.empty()) throw Error(Code::not_found, "no channel is named; set the property, as in channel=camera");
  }
};

}  // namespace tensord::gst
