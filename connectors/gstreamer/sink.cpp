// tensordsink: sends each buffer as a message on a channel.

#include <gst/allocators/gstdmabuf.h>
#include <gst/base/gstbasesink.h>

#include <algorithm>
#include <mutex>
#include <tuple>

#include "allocator.hpp"
#include "elements.hpp"
#include "label.hpp"
#include "packer.hpp"

namespace tensord::gst {
namespace {

enum SinkProperty : guint { kPool = EndSettings::kFirstOwn, kMinReceivers, kMaxHeld, kSinkCopied };

struct SinkSettings : EndSettings {
  std::string pool;
  guint min_receivers = 0;
  guint max_held = 0;

  // Beyond what a receiver holds, one is being sent and one is on its way back. V4L2 has 32 buffers at most.
  [[nodiscard]] unsigned most_imports() const { return max_held == 0 ? 4 : std::min(max_held + 2, 16U); }
};

// Why the sink cannot take such buffers, or null. Other kinds of memory map to a handle, or to tiles.
const char* fault_of(const GstStructure* fields, const GstCapsFeatures* features) {
  const bool is_plain = features == nullptr || gst_caps_features_is_any(features) != FALSE ||
                        gst_caps_features_is_equal(features, GST_CAPS_FEATURES_MEMORY_SYSTEM_MEMORY) != FALSE ||
                        (gst_caps_features_get_size(features) == 1 &&
                         gst_caps_features_contains(features, GST_CAPS_FEATURE_MEMORY_DMABUF) != FALSE);
  if (!is_plain || g_strcmp0(gst_structure_get_string(fields, "format"), "DMA_DRM") == 0)
    return "bring the buffers into system memory first, as gldownload does";
  if (g_strcmp0(gst_structure_get_string(fields, "layout"), "non-interleaved") == 0)
    return "interleave the samples first, with audioconvert";
  return nullptr;
}

// Those of upstream's caps that the sink takes, with the formats that can be images first.
GstCaps* acceptable_caps(GstCaps* offered) {
  if (offered == nullptr || gst_caps_is_any(offered) != FALSE) return gst_caps_new_any();
  GstCaps* rest = gst_caps_copy(offered);
  gst_caps_filter_and_map_in_place(
      rest,
      [](GstCapsFeatures* features, GstStructure* fields, gpointer) -> gboolean {
        return fault_of(fields, features) == nullptr ? TRUE : FALSE;
      },
      nullptr);
  return gst_caps_merge(gst_caps_intersect_full(rest, image_caps().get(), GST_CAPS_INTERSECT_FIRST), rest);
}

// The sink from when it leaves the state READY until it returns there. It belongs to the streaming thread.
class Sending {
 public:
  Sending(GstBaseSink* sink, SinkSettings settings)
      : sink_(sink),
        settings_(std::move(settings)),
        client_(shared_client(settings_.socket)),
        allocator_(new_allocator(GST_ELEMENT(sink), client_, settings_.pool)),
        packer_(client_, settings_.pool, settings_.most_imports()) {
    require_pool();
    join();
  }

  void set_caps(const GstCaps* caps) {
    if (const char* fault = fault_of(gst_caps_get_structure(caps, 0), gst_caps_get_features(caps, 0)))
      refuse("buffers with the caps " + text_of(caps) + " cannot be sent; " + fault);
    const Owned<GstCaps> plain(gst_caps_copy(caps));
    gst_caps_set_features(plain.get(), 0, nullptr);
    packer_.set_caps(plain.get());
    caps_ = text_of(plain.get());
  }

  void propose_allocation(GstQuery* query) const {
    GstCaps* caps = nullptr;
    gboolean needs_pool = FALSE;
    gst_query_parse_allocation(query, &caps, &needs_pool);
    gst_query_add_allocation_param(query, allocator_.get(), nullptr);
    const std::optional<GstVideoInfo> video = raw_video_in(caps);
    if (!video) return;
    const auto pool = needs_pool != FALSE ? new_frame_pool(allocator_.get(), caps, video->size) : nullptr;
    // A device that keeps to its own buffers makes this many more of them.
    gst_query_add_allocation_pool(query, pool.get(), video->size, settings_.most_imports(), 0);
    if (fourcc_of(*video) != 0) gst_query_add_allocation_meta(query, GST_VIDEO_META_API_TYPE, nullptr);
  }

  GstFlowReturn send(GstBuffer* buffer, const std::function<GstFlowReturn()>& check, std::atomic<guint64>& copied) {
    SendOptions options{.meta = label_of(buffer).to_meta()};
    Tensor tensor = packer_.share(buffer);
    const auto rejoin = [&] {
      join();
      packer_.forget_imports();
    };
    return Wait{GST_ELEMENT(sink_), check, rejoin}.until([&](Seconds timeout) {
      // Sending needs no daemon, and so would not notice a full stop. An empty batch does, and asks the daemon nothing.
      std::ignore = client_->contains_many({});
      if (!sender_) join();
      if (!tensor) {
        tensor = packer_.copy(buffer, timeout);
        ++copied;
      }
      options.timeout = timeout;
      options.placement = {.pool = settings_.pool, .timeout = timeout};
      sender_->send(tensor, options);
      return true;
    });
  }

  // That is how receivers learn of the end of the stream. Another buffer joins the channel again.
  void leave() { sender_.reset(); }
  void end_run() { run_.clear(); }

 private:
  void require_pool() const {
    if (settings_.pool.empty()) return;
    const std::vector<PoolInfo> pools = client_->pools();
    const auto pool = std::ranges::find(pools, settings_.pool, &PoolInfo::name);
    if (pool == pools.end() || pool->memory == Memory::cuda)
      throw Error(Code::not_found, "the property pool names no pool of shm or dma memory; tensorctl pools lists them");
  }

  void join() {
    const auto max_held = settings_.max_held != 0 ? std::optional(settings_.max_held) : std::nullopt;
    sender_ = client_->sender(settings_.channel, {settings_.min_receivers, max_held, settings_.spin});
  }

  Label label_of(GstBuffer* buffer) {
    // After a pause, the running time has fallen behind that of the receivers.
    const GstClockTime base_time = gst_element_get_base_time(GST_ELEMENT(sink_));
    if (std::exchange(base_time_, base_time) != base_time || run_.empty()) run_ = std::to_string(g_random_int());
    Label label{caps_, GST_BUFFER_PTS(buffer),  GST_BUFFER_DTS(buffer), GST_BUFFER_DURATION(buffer), 0,
                run_,  GST_BUFFER_FLAGS(buffer)};
    const GstClockTime time = GST_CLOCK_TIME_IS_VALID(label.pts) ? label.pts : label.dts;
    if (sink_->segment.format == GST_FORMAT_TIME && GST_CLOCK_TIME_IS_VALID(time)) {
      GstClockTime distance = 0;
      const int sign = gst_segment_to_running_time_full(&sink_->segment, GST_FORMAT_TIME, time, &distance);
      if (sign != 0) label.shift = static_cast<GstClockTimeDiff>((sign > 0 ? distance : -distance) - time);
    }
    return label;
  }

  GstBaseSink* const sink_;
  const SinkSettings settings_;
  const std::shared_ptr<const Client> client_;
  const Owned<GstAllocator> allocator_;
  Packer packer_;
  std::optional<Sender> sender_;
  std::string caps_;
  std::string run_;
  GstClockTime base_time_ = GST_CLOCK_TIME_NONE;
};

struct SinkState {
  std::mutex mutex;  // For the settings.
  SinkSettings settings;
  std::optional<Sending> sending;  // It is there while the pad is active.
  std::atomic<bool> interrupted = false;
  std::atomic<guint64> copied = 0;
};

struct GstTensordSink {
  GstBaseSink parent;
  SinkState* state;
};
struct GstTensordSinkClass {
  GstBaseSinkClass parent;
};
G_DEFINE_TYPE(GstTensordSink, gst_tensord_sink, GST_TYPE_BASE_SINK)

SinkState& sink_state(void* sink) { return *static_cast<GstTensordSink*>(sink)->state; }

void set_sink_property(GObject* sink, guint property, const GValue* value, GParamSpec* /*spec*/) {
  const std::lock_guard lock(sink_state(sink).mutex);
  SinkSettings& settings = sink_state(sink).settings;
  settings.set(property, value);
  if (property == kPool) settings.pool = string_in(value);
  if (property == kMinReceivers) settings.min_receivers = g_value_get_uint(value);
  if (property == kMaxHeld) settings.max_held = g_value_get_uint(value);
}

void get_sink_property(GObject* sink, guint property, GValue* value, GParamSpec* /*spec*/) {
  const std::lock_guard lock(sink_state(sink).mutex);
  const SinkSettings& settings = sink_state(sink).settings;
  settings.get(property, value);
  if (property == kPool) g_value_set_string(value, settings.pool.c_str());
  if (property == kMinReceivers) g_value_set_uint(value, settings.min_receivers);
  if (property == kMaxHeld) g_value_set_uint(value, settings.max_held);
  if (property == kSinkCopied) g_value_set_uint64(value, sink_state(sink).copied);
}

GstStateChangeReturn change_sink_state(GstElement* sink, GstStateChange change) {
  SinkState& state = sink_state(sink);
  const auto start = [&] {
    std::unique_lock lock(state.mutex);
    SinkSettings settings = state.settings;
    lock.unlock();
    settings.require_channel();
    state.copied = 0;
    state.sending.emplace(GST_BASE_SINK(sink), std::move(settings));
  };
  const bool starts = change == GST_STATE_CHANGE_READY_TO_PAUSED;
  if (starts && !reporting_errors(sink, start)) return GST_STATE_CHANGE_FAILURE;
  const GstStateChangeReturn result = GST_ELEMENT_CLASS(gst_tensord_sink_parent_class)->change_state(sink, change);
  if (result == GST_STATE_CHANGE_FAILURE ? starts : change == GST_STATE_CHANGE_PAUSED_TO_READY) state.sending.reset();
  return result;
}

GstFlowReturn render_buffer(GstBaseSink* sink, GstBuffer* buffer) {
  SinkState& state = sink_state(sink);
  // A pause interrupts too, and the buffer is then sent once it is over.
  const auto check = [&] { return state.interrupted ? gst_base_sink_wait_preroll(sink) : GST_FLOW_OK; };
  GstFlowReturn flow = GST_FLOW_ERROR;
  reporting_errors(GST_ELEMENT(sink), [&] { flow = state.sending->send(buffer, check, state.copied); });
  return flow;
}

gboolean handle_sink_event(GstBaseSink* sink, GstEvent* event) {
  if (GST_EVENT_TYPE(event) == GST_EVENT_EOS) sink_state(sink).sending->leave();
  // A flush can also come while the pad is inactive.
  if (GST_EVENT_TYPE(event) == GST_EVENT_FLUSH_STOP && sink_state(sink).sending) sink_state(sink).sending->end_run();
  return GST_BASE_SINK_CLASS(gst_tensord_sink_parent_class)->event(sink, event);
}

void install_sink_properties(GObjectClass* type) {
  type->set_property = set_sink_property;
  type->get_property = get_sink_property;
  EndSettings::install(type);
  g_object_class_install_property(
      type, kPool,
      g_param_spec_string("pool", "Pool", "The pool that all buffers are sent in, or empty for the usual ones", "",
                          kSetting));
  g_object_class_install_property(
      type, kMinReceivers,
      g_param_spec_uint("min-receivers", "Minimum receivers", "Sending waits until there are this many receivers", 0,
                        G_MAXUINT, 0, kSetting));
  g_object_class_install_property(
      type, kMaxHeld,
      g_param_spec_uint("max-held", "Maximum held",
                        "A receiver that has this many buffers queued or kept counts as full (0 for no limit)", 0,
                        kMostMessages, 0, kSetting));
  g_object_class_install_property(
      type, kSinkCopied,
      g_param_spec_uint64("copied", "Copied", "How many buffers had to be copied", 0, G_MAXUINT64, 0, kFigure));
}

void gst_tensord_sink_class_init(GstTensordSinkClass* type) {
  install_sink_properties(G_OBJECT_CLASS(type));
  G_OBJECT_CLASS(type)->finalize = [](GObject* sink) {
    delete &sink_state(sink);
    G_OBJECT_CLASS(gst_tensord_sink_parent_class)->finalize(sink);
  };

  GstElementClass* element = GST_ELEMENT_CLASS(type);
  gst_element_class_set_static_metadata(element, "tensord sink", "Sink", "Sends buffers on a channel of tensord",
                                        "The tensord project");
  gst_element_class_add_pad_template(element, gst_pad_template_new("sink", GST_PAD_SINK, GST_PAD_ALWAYS, GST_CAPS_ANY));
  element->change_state = change_sink_state;

  GstBaseSinkClass* base = GST_BASE_SINK_CLASS(type);
  base->render = render_buffer;
  base->event = handle_sink_event;
  base->get_caps = [](GstBaseSink* /*sink*/, GstCaps* offered) { return acceptable_caps(offered); };
  base->set_caps = [](GstBaseSink* sink, GstCaps* caps) -> gboolean {
    return reporting_errors(GST_ELEMENT(sink), [&] { sink_state(sink).sending->set_caps(caps); }) ? TRUE : FALSE;
  };
  base->propose_allocation = [](GstBaseSink* sink, GstQuery* query) -> gboolean {
    return reporting_errors(GST_ELEMENT(sink), [&] { sink_state(sink).sending->propose_allocation(query); }) ? TRUE
                                                                                                             : FALSE;
  };
  base->unlock = [](GstBaseSink* sink) -> gboolean {
    sink_state(sink).interrupted = true;
    return TRUE;
  };
  base->unlock_stop = [](GstBaseSink* sink) -> gboolean {
    sink_state(sink).interrupted = false;
    return TRUE;
  };
}

void gst_tensord_sink_init(GstTensordSink* sink) {
  sink->state = new SinkState;
  // It would keep a buffer from its device or its pool.
  gst_base_sink_set_last_sample_enabled(&sink->parent, FALSE);
}

}  // namespace

GType sink_type() { return gst_tensord_sink_get_type(); }

}  // namespace tensord::gst
