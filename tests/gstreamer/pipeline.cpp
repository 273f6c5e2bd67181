#include "gstreamer/pipeline.hpp"

namespace tensord::test {
namespace {

constexpr GstClockTime kPatience = 60 * GST_SECOND;

void load_plugin() {
  if (gst_is_initialized() != FALSE) return;
  // The user's own list of plug-ins stays as it is.
  g_setenv("GST_REGISTRY_1_0", PLUGIN ".registry", TRUE);
  gst_init(nullptr, nullptr);
  g_log_set_always_fatal(GLogLevelFlags(G_LOG_LEVEL_CRITICAL | G_LOG_LEVEL_WARNING));
  GError* error = nullptr;
  GstPlugin* plugin = gst_plugin_load_file(PLUGIN, &error);
  if (plugin == nullptr) fail(Code::system, error->message);
  gst_object_unref(plugin);
}

}  // namespace

Pipeline::Pipeline(const std::string& description, GstState state) {
  GError* error = nullptr;
  pipeline_ = gst_parse_launch(description.c_str(), &error);
  if (error != nullptr) fail(Code::system, error->message, "; is gstreamer1.0-plugins-base installed?");
  set_state(state);
}

Pipeline::~Pipeline() {
  set_state(GST_STATE_NULL);
  gst_object_unref(pipeline_);
}

void Pipeline::set_state(GstState state) const { gst_element_set_state(pipeline_, state); }

void Pipeline::await_state(GstState state) const {
  GstState reached = GST_STATE_VOID_PENDING;
  gst_element_get_state(pipeline_, &reached, nullptr, kPatience);
  EXPECT_EQ(reached, state);
}

GstElement* Pipeline::element(const char* name) const {
  GstElement* found = gst_bin_get_by_name(GST_BIN(pipeline_), name);
  if (found == nullptr) fail(Code::not_found, "the pipeline has no element ", name);
  gst_object_unref(found);
  return found;
}

guint64 Pipeline::figure(const char* name, const char* property) const {
  guint64 value = 0;
  g_object_get(element(name), property, &value, nullptr);
  return value;
}

void Pipeline::push(GstBuffer* buffer) const {
  EXPECT_EQ(gst_app_src_push_buffer(GST_APP_SRC(element("in")), buffer), GST_FLOW_OK);
}

Sample Pipeline::pull() const {
  GstSample* sample = gst_app_sink_try_pull_sample(GST_APP_SINK(element("out")), kPatience);
  // An appsink keeps the last sample, and so its buffer, to fill it again.
  if (sample != nullptr) {
    GstSample* copy = gst_sample_new(gst_sample_get_buffer(sample), gst_sample_get_caps(sample), nullptr, nullptr);
    gst_sample_unref(sample);
    return {copy, [](GstSample* pulled) { gst_sample_unref(pulled); }};
  }
  if (const std::string end = outcome(); end != "EOS") fail(Code::system, end);
  return nullptr;
}

std::string Pipeline::outcome(GstMessageType types) const {
  GstMessage* message = gst_bus_timed_pop_filtered(GST_ELEMENT_BUS(pipeline_), kPatience,
                                                   GstMessageType(types | GST_MESSAGE_ERROR | GST_MESSAGE_EOS));
  if (message == nullptr) return "nothing has happened";
  GError* error = nullptr;
  if (GST_MESSAGE_TYPE(message) == GST_MESSAGE_ERROR) gst_message_parse_error(message, &error, nullptr);
  if (GST_MESSAGE_TYPE(message) == GST_MESSAGE_WARNING) gst_message_parse_warning(message, &error, nullptr);
  std::string text = error != nullptr ? error->message : "EOS";
  g_clear_error(&error);
  gst_message_unref(message);
  return text;
}

std::string bytes_of(GstBuffer* buffer) {
  std::string bytes(gst_buffer_get_size(buffer), '\0');
  if (!bytes.empty()) gst_buffer_extract(buffer, 0, bytes.data(), bytes.size());
  return bytes;
}

std::string bytes_of(const Tensor& contiguous) {
  const ReadGuard guard = contiguous.read();
  return {static_cast<const char*>(guard.raw_data()), contiguous.nbytes()};
}

std::string caps_of(const Sample& sample) {
  const std::unique_ptr<gchar, void (*)(void*)> text(gst_caps_to_string(gst_sample_get_caps(sample.get())), g_free);
  return text.get();
}

GstBuffer* buffer_with(std::string_view bytes, GstClockTime pts) {
  GstBuffer* buffer = bytes.empty() ? gst_buffer_new() : gst_buffer_new_memdup(bytes.data(), bytes.size());
  GST_BUFFER_PTS(buffer) = pts;
  return buffer;
}

WithDaemon::WithDaemon(const std::string& config) : daemon(config) {
  g_setenv("TENSORD_SOCKET", daemon.socket().c_str(), TRUE);
  load_plugin();
}

bool WithDaemon::await_ends(std::size_t senders, std::size_t receivers) const {
  return eventually([&] {
    const std::vector<ChannelInfo> channels = client.channels();
    const ChannelInfo channel = channels.empty() ? ChannelInfo() : channels.front();
    return channel.senders.size() == senders && channel.receivers.size() == receivers;
  });
}

bool WithDaemon::await_queued(std::uint64_t messages) const {
  return eventually([&] { return client.channels().at(0).receivers.at(0).queued == messages; });
}

}  // namespace tensord::test
