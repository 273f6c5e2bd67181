#pragma once

#include <gst/app/app.h>
#include <gst/base/gstbasesink.h>
#include <gst/video/video.h>

#include <memory>

#include "support/daemon.hpp"
#include "support/expect.hpp"

namespace tensord::test {

using Sample = std::shared_ptr<GstSample>;

// A real pipeline in this process, written as for gst-launch-1.0. An appsrc must be named "in", and an appsink "out".
class Pipeline {
 public:
  explicit Pipeline(const std::string& description, GstState state = GST_STATE_PLAYING);
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;
  ~Pipeline();

  // It does not wait for the sinks to have their first buffers.
  void set_state(GstState state) const;
  void await_state(GstState state) const;
  // Valid as long as the pipeline.
  [[nodiscard]] GstElement* element(const char* name) const;
  [[nodiscard]] guint64 figure(const char* name, const char* property) const;

  // Takes the buffer over.
  void push(GstBuffer* buffer) const;
  // Null at the end of the stream. Throws after an error.
  [[nodiscard]] Sample pull() const;
  // Waits for the end of the stream, which gives "EOS", or for a message of these types, which gives its text.
  [[nodiscard]] std::string outcome(GstMessageType types = GST_MESSAGE_ERROR) const;

 private:
  GstElement* pipeline_ = nullptr;
};

std::string bytes_of(GstBuffer* buffer);
inline std::string bytes_of(const Sample& sample) { return bytes_of(gst_sample_get_buffer(sample.get())); }
std::string bytes_of(const Tensor& contiguous);
std::string caps_of(const Sample& sample);
GstBuffer* buffer_with(std::string_view bytes, GstClockTime pts = GST_CLOCK_TIME_NONE);

// A daemon that the pipelines of this process find.
class WithDaemon : public testing::Test {
 protected:
  explicit WithDaemon(const std::string& config = "[pool.default]\ncapacity = '64MiB'\n");

  // How many of each the channel "c" has.
  [[nodiscard]] bool await_ends(std::size_t senders, std::size_t receivers) const;
  [[nodiscard]] bool await_queued(std::uint64_t messages) const;

  Daemon daemon;
  Client client = daemon.connect();
};

}  // namespace tensord::test
