// tensordsrc: makes a buffer of each message on a channel.

#include <gst/base/gstpushsrc.h>

#include <array>
#include <atomic>
#include <mutex>
#include <tuple>

#include "connection.hpp"
#include "elements.hpp"
#include "timeline.hpp"
#include "unpacker.hpp"

namespace tensord::gst {
namespace {

enum SourceProperty : guint {
  kPolicy = EndSettings::kFirstOwn,
  kDepth,
  kUntilClosed,
  kCaps,
  kKeepTimestamps,
  kSourceCopied,
  kDropped
};

struct SourceSettings : EndSettings {
  Policy policy = Policy::block;
  guint depth = 0;
  bool until_closed = false;
  std::string caps;
  bool keep_timestamps = false;
};

// What other threads read and write while the source streams.
struct SourceSignals {
  std::atomic<bool> interrupted = false;
  std::atomic<bool> rewound = false;
  std::atomic<guint64> copied = 0;
  std::atomic<guint64> dropped = 0;
};

// The source from when it leaves the state READY until it returns there. It belongs to the streaming thread.
class Receiving {
 public:
  Receiving(GstBaseSrc* source, SourceSettings settings, SourceSignals& signals)
      : source_(source), settings_(std::move(settings)), signals_(signals), client_(shared_client(settings_.socket)) {
    join();
  }

  GstFlowReturn create(GstBuffer** result) {
    Message message;
    if (const GstFlowReturn flow = receive(message); flow != GST_FLOW_OK) return flow;
    if (message.value().is_bundle()) refuse("a message is a bundle, and a buffer can only be made of one tensor");
    const Tensor tensor = message.tensor();
    const Label label = Label::from(message.meta());

    const bool changed = unpacker_.describe(tensor, label.caps.empty() ? settings_.caps : label.caps);
    if ((changed || gst_pad_needs_reconfigure(source_->srcpad) != FALSE) && gst_base_src_negotiate(source_) == FALSE) {
      if (signals_.interrupted || GST_PAD_IS_FLUSHING(source_->srcpad)) return GST_FLOW_FLUSHING;
      refuse("the next element does not take the channel's caps, so put a converter such as videoconvert before it: " +
             text_of(unpacker_.caps()));
    }
    auto [buffer, copied] = unpacker_.unpack(tensor, any_layout_);
    if (copied) ++signals_.copied;

    GST_BUFFER_FLAG_SET(buffer.get(), label.flags);
    const bool starts_run = stamp(buffer.get(), label);
    if (std::exchange(next_sequence_, message.sequence() + 1) != message.sequence() || starts_run)
      GST_BUFFER_FLAG_SET(buffer.get(), GST_BUFFER_FLAG_DISCONT);
    *result = buffer.release();
    return GST_FLOW_OK;
  }

  // The caps are the sender's, so there is nothing to agree on before its first message.
  bool negotiate() {
    GstCaps* caps = unpacker_.caps();
    return caps == nullptr || (gst_pad_peer_query_accept_caps(source_->srcpad, caps) != FALSE &&
                               gst_base_src_set_caps(source_, caps) != FALSE);
  }

  void decide_allocation(GstQuery* query) {
    any_layout_ = gst_query_find_allocation_meta(query, GST_VIDEO_META_API_TYPE, nullptr) != FALSE;
    // The base class would fill a pool that is never used.
    while (gst_query_get_n_allocation_pools(query) > 0) gst_query_remove_nth_allocation_pool(query, 0);
  }

 private:
  void join() {
    const auto depth = settings_.depth != 0 ? std::optional(settings_.depth) : std::nullopt;
    receiver_ = client_->receiver(settings_.channel, {settings_.policy, depth, settings_.until_closed, settings_.spin});
    dropped_before_ = signals_.dropped;
  }

  GstFlowReturn receive(Message& message) {
    const auto check = [&] { return signals_.interrupted ? GST_FLOW_FLUSHING : GST_FLOW_OK; };
    const GstFlowReturn flow = Wait{GST_ELEMENT(source_), check, [&] { join(); }}.until([&](Seconds timeout) {
      try {
        message = receiver_.try_recv(timeout);
      } catch (const Error& error) {
        if (error.code() != Code::closed || !settings_.until_closed) throw;
        // This throws again unless the receiver itself is open, and so it is the senders that have gone.
        std::ignore = receiver_.fd();
        return true;
      }
      signals_.dropped = dropped_before_ + receiver_.dropped();
      return static_cast<bool>(message);
    });
    return flow == GST_FLOW_OK && !message ? GST_FLOW_EOS : flow;
  }

  // Returns whether the buffer starts a run.
  bool stamp(GstBuffer* buffer, const Label& label) {
    // After a pause, the running time has fallen behind that of the sender.
    const GstClockTime base_time = gst_element_get_base_time(GST_ELEMENT(source_));
    const bool rewound = signals_.rewound.exchange(false);
    if (std::exchange(base_time_, base_time) != base_time || rewound) timeline_.restart(rewound);
    const GstClockTime now = gst_element_get_current_running_time(GST_ELEMENT(source_));
    const bool starts_run = timeline_.stamp(buffer, label, GST_CLOCK_TIME_IS_VALID(now) ? now : 0);

    GST_BUFFER_DURATION(buffer) = label.duration;
    if (settings_.keep_timestamps) {
      GST_BUFFER_PTS(buffer) = label.pts;
      GST_BUFFER_DTS(buffer) = label.dts;
    }
    return starts_run;
  }

  GstBaseSrc* const source_;
  const SourceSettings settings_;
  SourceSignals& signals_;
  const std::shared_ptr<const Client> client_;
  Receiver receiver_;
  Unpacker unpacker_;
  Timeline timeline_;
  bool any_layout_ = false;
  std::uint64_t next_sequence_ = 0;
  guint64 dropped_before_ = 0;
  GstClockTime base_time_ = GST_CLOCK_TIME_NONE;
};

struct SourceState {
  std::mutex mutex;  // For the settings.
  SourceSettings settings;
  SourceSignals signals;
  std::optional<Receiving> receiving;  // It is there while the pad is active.
};

struct GstTensordSrc {
  GstPushSrc parent;
  SourceState* state;
};
struct GstTensordSrcClass {
  GstPushSrcClass parent;
};
G_DEFINE_TYPE(GstTensordSrc, gst_tensord_src, GST_TYPE_PUSH_SRC)

SourceState& source_state(void* source) { return *static_cast<GstTensordSrc*>(source)->state; }

GType policy_type() {
  static constexpr std::array<GEnumValue, 3> kValues{
      {{static_cast<gint>(Policy::block), "The sender waits, and nothing is lost", "block"},
       {static_cast<gint>(Policy::latest), "The oldest buffer is dropped", "latest"},
       {}}};
  static const GType type = g_enum_register_static("GstTensordPolicy", kValues.data());
  return type;
}

void set_source_property(GObject* source, guint property, const GValue* value, GParamSpec* /*spec*/) {
  const std::lock_guard lock(source_state(source).mutex);
  SourceSettings& settings = source_state(source).settings;
  settings.set(property, value);
  if (property == kPolicy) settings.policy = static_cast<Policy>(g_value_get_enum(value));
  if (property == kDepth) settings.depth = g_value_get_uint(value);
  if (property == kUntilClosed) settings.until_closed = g_value_get_boolean(value) != FALSE;
  if (property == kKeepTimestamps) settings.keep_timestamps = g_value_get_boolean(value) != FALSE;
  if (property == kCaps) {
    const GstCaps* caps = gst_value_get_caps(value);
    settings.caps = caps != nullptr ? text_of(caps) : "";
  }
}

void get_source_property(GObject* source, guint property, GValue* value, GParamSpec* /*spec*/) {
  const std::lock_guard lock(source_state(source).mutex);
  const SourceSettings& settings = source_state(source).settings;
  settings.get(property, value);
  if (property == kPolicy) g_value_set_enum(value, static_cast<gint>(settings.policy));
  if (property == kDepth) g_value_set_uint(value, settings.depth);
  if (property == kUntilClosed) g_value_set_boolean(value, settings.until_closed ? TRUE : FALSE);
  if (property == kKeepTimestamps) g_value_set_boolean(value, settings.keep_timestamps ? TRUE : FALSE);
  if (property == kCaps && !settings.caps.empty())
    g_value_take_boxed(value, gst_caps_from_string(settings.caps.c_str()));
  if (property == kSourceCopied) g_value_set_uint64(value, source_state(source).signals.copied);
  if (property == kDropped) g_value_set_uint64(value, source_state(source).signals.dropped);
}

gboolean start_source(GstBaseSrc* source) {
  SourceState& state = source_state(source);
  const auto start = [&] {
    std::unique_lock lock(state.mutex);
    SourceSettings settings = state.settings;
    lock.unlock();
    settings.require_channel();
    state.signals.copied = state.signals.dropped = 0;
    state.receiving.emplace(source, std::move(settings), state.signals);
  };
  return reporting_errors(GST_ELEMENT(source), start) ? TRUE : FALSE;
}

GstFlowReturn create_buffer(GstPushSrc* source, GstBuffer** buffer) {
  GstFlowReturn flow = GST_FLOW_ERROR;
  reporting_errors(GST_ELEMENT(source), [&] { flow = source_state(source).receiving->create(buffer); });
  return flow;
}

void install_source_properties(GObjectClass* type) {
  type->set_property = set_source_property;
  type->get_property = get_source_property;
  EndSettings::install(type);
  g_object_class_install_property(type, kPolicy,
                                  g_param_spec_enum("policy", "Policy", "What happens when the queue is full",
                                                    policy_type(), static_cast<gint>(Policy::block), kSetting));
  g_object_class_install_property(
      type, kDepth,
      g_param_spec_uint("depth", "Depth", "How many buffers the queue holds (0 for 8, or for 1 with the policy latest)",
                        0, kMostMessages, 0, kSetting));
  g_object_class_install_property(
      type, kUntilClosed,
      g_param_spec_boolean("until-closed", "Until closed",
                           "End the stream when the senders have gone, instead of waiting for new ones", FALSE,
                           kSetting));
  g_object_class_install_property(
      type, kCaps,
      g_param_spec_boxed("caps", "Caps",
                         "The caps of messages that have none; a frame's size and format may be left out",
                         GST_TYPE_CAPS, kSetting));
  g_object_class_install_property(
      type, kKeepTimestamps,
      g_param_spec_boolean("keep-timestamps", "Keep timestamps",
                           "Keep the sender's timestamps, instead of moving them to this pipeline's running time",
                           FALSE, kSetting));
  g_object_class_install_property(
      type, kSourceCopied,
      g_param_spec_uint64("copied", "Copied", "How many buffers had to be copied", 0, G_MAXUINT64, 0, kFigure));
  g_object_class_install_property(
      type, kDropped,
      g_param_spec_uint64("dropped", "Dropped", "How many messages were missed", 0, G_MAXUINT64, 0, kFigure));
}

void gst_tensord_src_class_init(GstTensordSrcClass* type) {
  install_source_properties(G_OBJECT_CLASS(type));
  G_OBJECT_CLASS(type)->finalize = [](GObject* source) {
    delete &source_state(source);
    G_OBJECT_CLASS(gst_tensord_src_parent_class)->finalize(source);
  };

  GstElementClass* element = GST_ELEMENT_CLASS(type);
  gst_element_class_set_static_metadata(element, "tensord source", "Source",
                                        "Receives buffers from a channel of tensord", "The tensord project");
  gst_element_class_add_pad_template(element, gst_pad_template_new("src", GST_PAD_SRC, GST_PAD_ALWAYS, GST_CAPS_ANY));

  GST_PUSH_SRC_CLASS(type)->create = create_buffer;
  GstBaseSrcClass* base = GST_BASE_SRC_CLASS(type);
  base->start = start_source;
  base->stop = [](GstBaseSrc* source) -> gboolean {
    source_state(source).receiving.reset();
    return TRUE;
  };
  base->negotiate = [](GstBaseSrc* source) -> gboolean {
    return source_state(source).receiving->negotiate() ? TRUE : FALSE;
  };
  base->decide_allocation = [](GstBaseSrc* source, GstQuery* query) -> gboolean {
    source_state(source).receiving->decide_allocation(query);
    return TRUE;
  };
  base->unlock = [](GstBaseSrc* source) -> gboolean {
    source_state(source).signals.interrupted = true;
    return TRUE;
  };
  base->unlock_stop = [](GstBaseSrc* source) -> gboolean {
    // It follows a flush, which has discarded all that was due later.
    source_state(source).signals.rewound = true;
    source_state(source).signals.interrupted = false;
    return TRUE;
  };
}

void gst_tensord_src_init(GstTensordSrc* source) {
  source->state = new SourceState;
  gst_base_src_set_live(GST_BASE_SRC(source), TRUE);
  gst_base_src_set_format(GST_BASE_SRC(source), GST_FORMAT_TIME);
}

}  // namespace

GType source_type() { return gst_tensord_src_get_type(); }

}  // namespace tensord::gst
