#include <csignal>

#include "gstreamer/pipeline.hpp"

namespace tensord::test {
namespace {

class Source : public WithDaemon {
 protected:
  static std::string to_app(const std::string& properties = "") {
    return "tensordsrc name=src channel=c " + properties + " ! appsink name=out sync=false";
  }
  [[nodiscard]] Tensor tensor_of(std::string_view text) const {
    return client.tensor(text.data(), {std::ssize(text)}, DType::uint8);
  }
  static GstBuffer* buffer_in(const Sample& sample) { return gst_sample_get_buffer(sample.get()); }

  Sender tx = client.sender("c", {.min_receivers = 1});
};

TEST_F(Source, WrapsTheSendersOwnBytesAndNeverWritesThem) {
  const Pipeline pipeline(to_app());
  const Tensor frame = tensor_of("original");
  char* senders = static_cast<char*>(frame.mutable_raw_data());
  tx.send(frame.view({2, 4}));
  const Sample sample = pipeline.pull();
  senders[0] = 'O';
  EXPECT_EQ(bytes_of(sample), "Original");

  GstBuffer* writable = gst_buffer_copy(buffer_in(sample));
  gst_buffer_fill(writable, 0, "replaced", 8);
  EXPECT_EQ(bytes_of(writable), "replaced");
  EXPECT_EQ(bytes_of(frame), "Original");
  gst_buffer_unref(writable);
}

TEST_F(Source, ABufferOutlivesItsPipelineAndItsSenderAndThenGoes) {
  Sample sample;
  {
    const Pipeline pipeline(to_app());
    tx.send(tensor_of("kept"));
    sample = pipeline.pull();
  }
  client.close();
  EXPECT_EQ(bytes_of(sample), "kept");
  EXPECT_EQ(daemon.pool().buffers, 1U);
  sample.reset();
  EXPECT_TRUE(eventually([&] { return daemon.pool().buffers == 0; }));
}

TEST_F(Source, CopiesRowsOnlyForAnElementThatCannotFollowTheirPitch) {
  const Tensor tight = tensor_of("abcdef").view({2, 3});
  {
    const Pipeline pipeline(to_app());
    tx.send(tight);
    EXPECT_EQ(bytes_of(pipeline.pull()), std::string("abc\0def\0", 8));
    EXPECT_EQ(pipeline.figure("src", "copied"), 1U);
  }
  const Pipeline pipeline(
      "tensordsrc name=src channel=c ! videoconvert ! video/x-raw,format=GRAY16_BE ! appsink name=out");
  tx.send(tight);
  const std::string wide = bytes_of(pipeline.pull());
  EXPECT_EQ((std::string{wide.at(0), wide.at(2), wide.at(4), wide.at(8), wide.at(10), wide.at(12)}), "abcdef");
  EXPECT_EQ(pipeline.figure("src", "copied"), 0U);
}

TEST_F(Source, AFrameIsSentOnWithoutACopy) {
  const Receiver onward = client.receiver("onward");
  const Pipeline pipeline("tensordsrc name=src channel=c ! tensordsink name=sink channel=onward");
  const Tensor frame = client.empty_image({parse_fourcc("Y16"), 5, 3});
  auto* senders = frame.mutable_data<std::uint16_t>();
  tx.send(frame);
  const Tensor received = onward.recv(kPatient).tensor();
  senders[32] = 1234;
  EXPECT_EQ(*received.select(0, 1).data<std::uint16_t>(), 1234);
  EXPECT_EQ(received.image(), frame.image());
}

TEST_F(Source, CapsChangeInMidStream) {
  const Pipeline pipeline(to_app());
  const Pipeline sender("appsrc name=in ! tensordsink channel=c sync=false");
  const std::vector<std::pair<std::string, std::string>> stream{
      {"video/x-raw, format=(string)GRAY8, width=(int)4, height=(int)2, framerate=(fraction)25/1", "12345678"},
      {"video/x-raw, format=(string)RGBA, width=(int)1, height=(int)1, framerate=(fraction)30/1", "rgba"},
      {"video/x-h264, codec_data=(buffer)" + std::string(2000, 'a'), "a frame"},
      {"text/x-raw", ""}};
  for (const auto& [text, bytes] : stream) {
    GstCaps* caps = gst_caps_from_string(text.c_str());
    gst_app_src_set_caps(GST_APP_SRC(sender.element("in")), caps);
    gst_caps_unref(caps);
    sender.push(buffer_with(bytes));
  }
  for (const auto& [text, bytes] : stream) {
    const Sample sample = pipeline.pull();
    EXPECT_EQ(caps_of(sample), text);
    EXPECT_EQ(bytes_of(sample), bytes);
  }
}

TEST_F(Source, TimestampsKeepTheirDistancesAndNeverGoBackForANewSender) {
  const Pipeline moved(to_app());
  const Pipeline kept(to_app("keep-timestamps=true"));
  constexpr GstClockTime kStart = 3600 * GST_SECOND;
  std::vector<GstClockTime> times;
  for (int run = 0; run < 2; ++run) {
    const Pipeline sender("appsrc name=in format=time caps=video/x-h264 ! tensordsink channel=c sync=false");
    for (const GstClockTime seconds : {0, 100}) {
      GstBuffer* buffer = buffer_with("frame", kStart + seconds * GST_SECOND);
      GST_BUFFER_DTS(buffer) = GST_BUFFER_PTS(buffer) - 7;
      GST_BUFFER_DURATION(buffer) = GST_SECOND;
      if (seconds != 0) GST_BUFFER_FLAG_SET(buffer, GST_BUFFER_FLAG_DELTA_UNIT);
      sender.push(buffer);
      EXPECT_EQ(GST_BUFFER_PTS(buffer_in(kept.pull())), kStart + seconds * GST_SECOND);
      const Sample sample = moved.pull();
      times.push_back(GST_BUFFER_PTS(buffer_in(sample)));
      EXPECT_EQ(GST_BUFFER_DTS(buffer_in(sample)), times.back() - 7);
      EXPECT_EQ(GST_BUFFER_DURATION(buffer_in(sample)), GST_SECOND);
      EXPECT_EQ(GST_BUFFER_FLAGS(buffer_in(sample)) & (GST_BUFFER_FLAG_DELTA_UNIT | GST_BUFFER_FLAG_DISCONT),
                seconds != 0 ? GST_BUFFER_FLAG_DELTA_UNIT : GST_BUFFER_FLAG_DISCONT);
    }
  }
  EXPECT_LT(times[0], 60 * GST_SECOND);
  EXPECT_EQ(times[1] - times[0], 100 * GST_SECOND);
  EXPECT_EQ(times[2] - times[1], GST_SECOND + 7);
  EXPECT_EQ(times[3] - times[2], 100 * GST_SECOND);
}

// Programs read and write these keys themselves, so they never change.
TEST_F(Source, TheFirstVersionsMetaMeansTheSameToBothElements) {
  Meta meta{{"gst.version", "1"},   {"gst.caps", "video/x-h264"}, {"gst.pts", "900"}, {"gst.dts", "800"},
            {"gst.duration", "40"}, {"gst.shift", "-500"},        {"gst.run", "any"}, {"gst.flags", "8192"}};
  const Pipeline player(to_app("keep-timestamps=true"));
  tx.send(tensor_of("frame"), {.meta = meta, .timeout = kPatient});
  const Sample sample = player.pull();
  const GstBuffer* buffer = buffer_in(sample);
  EXPECT_EQ(caps_of(sample), "video/x-h264");
  EXPECT_EQ(GST_BUFFER_PTS(buffer), 900);
  EXPECT_EQ(GST_BUFFER_DTS(buffer), 800);
  EXPECT_EQ(GST_BUFFER_DURATION(buffer), 40);
  EXPECT_TRUE(GST_BUFFER_FLAG_IS_SET(buffer, GST_BUFFER_FLAG_DELTA_UNIT));

  const Receiver rx = client.receiver("out");
  const Pipeline recorder("appsrc name=in format=time caps=video/x-h264 ! tensordsink channel=out sync=false");
  recorder.push(gst_buffer_copy(buffer));
  Meta written = rx.recv(kPatient).meta();
  EXPECT_EQ(written.erase("gst.run"), 1);
  // A buffer that follows a gap has DISCONT, and the sink's segment starts at 0.
  meta["gst.flags"] = "8256";
  meta.erase("gst.run");
  meta.erase("gst.shift");
  EXPECT_EQ(written, meta);
}

TEST_F(Source, AMessageWithoutATimeGetsThatOfItsArrival) {
  const Pipeline pipeline(to_app());
  tx.send(tensor_of("first"));
  EXPECT_TRUE(pipeline.pull());
  pipeline.await_state(GST_STATE_PLAYING);
  tx.send(tensor_of("timed"), {.meta = {{"gst.pts", "0"}, {"gst.run", "another sender's"}}});
  EXPECT_TRUE(pipeline.pull());
  const GstClockTime before = gst_element_get_current_running_time(pipeline.element("src"));
  tx.send(tensor_of("second"));
  const GstClockTime arrival = GST_BUFFER_PTS(buffer_in(pipeline.pull()));
  EXPECT_GE(arrival, before);
  EXPECT_LE(arrival, gst_element_get_current_running_time(pipeline.element("src")));
}

TEST_F(Source, AFlushEndsItsWaitAndTheStreamGoesOnFromTheRunningTime) {
  const Pipeline pipeline(to_app());
  for (const char* time : {"0", "900000000000"}) {
    tx.send(tensor_of("before"), {.meta = {{"gst.pts", time}}});
    EXPECT_EQ(bytes_of(pipeline.pull()), "before");
  }
  EXPECT_TRUE(gst_element_send_event(pipeline.element("src"), gst_event_new_flush_start()));
  EXPECT_TRUE(gst_element_send_event(pipeline.element("src"), gst_event_new_flush_stop(TRUE)));
  tx.send(tensor_of("after"), {.meta = {{"gst.pts", "901000000000"}}});
  const Sample sample = pipeline.pull();
  EXPECT_EQ(bytes_of(sample), "after");
  EXPECT_LT(GST_BUFFER_PTS(buffer_in(sample)), 60 * GST_SECOND);
}

TEST_F(Source, AnApplicationCanEndTheStreamAndStartItAgain) {
  const Pipeline pipeline(to_app());
  for (const char* text : {"first", "second"}) {
    pipeline.set_state(GST_STATE_PLAYING);
    tx.send(tensor_of(text));
    pipeline.await_state(GST_STATE_PLAYING);
    // An appsink remembers the earlier end until it has a buffer.
    ASSERT_TRUE(eventually([&] { return gst_app_sink_is_eos(GST_APP_SINK(pipeline.element("out"))) == FALSE; }));
    EXPECT_EQ(bytes_of(pipeline.pull()), text);
    gst_element_send_event(pipeline.element("src"), gst_event_new_eos());
    EXPECT_EQ(pipeline.pull(), nullptr);
    pipeline.set_state(GST_STATE_READY);
    EXPECT_TRUE(await_ends(1, 0));
  }
}

TEST_F(Source, LatestDropsCountsAndMarksTheGap) {
  const Pipeline pipeline(to_app("policy=latest depth=2 until-closed=true"), GST_STATE_PAUSED);
  for (const char* text : {"0", "1", "2", "3", "4"}) tx.send(tensor_of(text));
  tx.close();
  pipeline.set_state(GST_STATE_PLAYING);
  EXPECT_EQ(bytes_of(pipeline.pull()), "3");
  EXPECT_FALSE(GST_BUFFER_IS_DISCONT(buffer_in(pipeline.pull())));
  EXPECT_EQ(pipeline.pull(), nullptr);
  EXPECT_EQ(pipeline.figure("src", "dropped"), 3U);

  tx = client.sender("c");
  const Pipeline other(to_app("policy=latest"));
  tx.send(tensor_of("first"));
  EXPECT_EQ(bytes_of(other.pull()), "first");
  other.await_state(GST_STATE_PLAYING);
  other.set_state(GST_STATE_PAUSED);
  for (const char* text : {"0", "1", "2", "3", "last"}) tx.send(tensor_of(text));
  other.set_state(GST_STATE_PLAYING);
  bool marked = false;
  for (Sample sample; !sample || bytes_of(sample) != "last";) {
    sample = other.pull();
    marked = marked || GST_BUFFER_IS_DISCONT(buffer_in(sample));
  }
  EXPECT_TRUE(marked);
}

TEST_F(Source, RefusesWhatItCannotPassOnRightly) {
  const auto outcome = [&](const Value& value, Meta meta = {}, const std::string& description = to_app()) {
    const Pipeline pipeline(description);
    tx.send(value, {.meta = std::move(meta)});
    return pipeline.outcome();
  };
  const Tensor rgb = client.zeros({2, 4, 3}, DType::uint8);
  const Tensor bytes = client.zeros({24}, DType::uint8);
  EXPECT_TRUE(contains(outcome(Bundle{{"frame", rgb}}), "bundle"));
  EXPECT_TRUE(contains(outcome(client.zeros({2, 4, 3}, DType::float32)), "float32 tensor of shape (2, 4, 3)"));
  EXPECT_TRUE(contains(outcome(rgb, {{"gst.version", "2"}}), "upgrade"));
  EXPECT_TRUE(contains(outcome(rgb, {{"gst.pts", "1.5"}}), "gst.pts must be a whole number"));
  EXPECT_TRUE(contains(outcome(rgb, {{"gst.caps", "video/x-raw,width=[1,9]"}}), "one value for each field"));
  EXPECT_TRUE(contains(outcome(rgb, {{"gst.caps", "\x1b["}}), "\\033["));
  EXPECT_TRUE(contains(outcome(bytes, {{"gst.caps", "video/x-raw,format=RGB"}}), "a width and a height"));
  for (const char* fields : {"width=8,height=1", "format=Y444", "format=RGBA", "format=GRAY8,width=12"})
    EXPECT_TRUE(contains(outcome(rgb, {{"gst.caps", cat("video/x-raw,", fields)}}), "does not match")) << fields;
  EXPECT_TRUE(
      contains(outcome(bytes, {{"gst.caps", "video/x-raw,format=RGB,width=400,height=200"}}), "does not match"));
  EXPECT_TRUE(contains(outcome(bytes.as_image({parse_fourcc("NV12"), 4, 2, {}, 1})), "with a modifier"));
  EXPECT_TRUE(contains(outcome(bytes.as_image({parse_fourcc("YU24"), 4, 4, {{0, 4}, {8, 4}, {16, 4}}})), "do not fit"));
  EXPECT_TRUE(contains(outcome(rgb, {}, "tensordsrc channel=c ! video/x-raw,format=NV12 ! fakesink"), "videoconvert"));
}

class BothEnds : public WithDaemon {
 protected:
  [[nodiscard]] bool passes(const std::string& text) const {
    sender.push(buffer_with(text));
    return bytes_of(receiver.pull()) == text;
  }

  const Pipeline receiver{"tensordsrc channel=c ! appsink name=out sync=false"};
  const Pipeline sender{"appsrc name=in ! tensordsink channel=c min-receivers=1 sync=false"};
};

TEST_F(BothEnds, GoOnThroughACrashOfTheDaemon) {
  EXPECT_TRUE(passes("before"));
  daemon.crash();
  EXPECT_TRUE(passes(std::string(100000, 'x')));
}

TEST_F(BothEnds, GoOnThroughADaemonThatHangs) {
  EXPECT_TRUE(passes("before"));
  daemon.process().stop();
  sender.push(buffer_with(std::string(100000, 'x')));
  EXPECT_TRUE(contains(sender.outcome(GST_MESSAGE_WARNING), "does not answer"));
  daemon.process().signal(SIGCONT);
  EXPECT_EQ(bytes_of(receiver.pull()), std::string(100000, 'x'));
}

class AFullStop : public WithDaemon {
 protected:
  void restart() {
    daemon.kill();
    daemon.start();
  }
};

TEST_F(AFullStop, IsNoticedByASinkThatNeverWaits) {
  const Pipeline pipeline("videotestsrc is-live=true ! tensordsink channel=c");
  const Receiver before = client.receiver("c", {.policy = Policy::latest});
  // By then it has all the buffers that it will ever need.
  while (before.recv(kPatient).sequence() < 5) continue;
  restart();
  EXPECT_TRUE(daemon.connect().receiver("c").recv(kPatient));
}

TEST_F(AFullStop, IsNotTheEndOfASourcesStream) {
  // The second finds that the first has already renewed their client.
  const Pipeline first("tensordsrc channel=c until-closed=true ! appsink name=out");
  const Pipeline second("tensordsrc channel=c until-closed=true ! appsink name=out", GST_STATE_PAUSED);
  restart();
  EXPECT_TRUE(await_ends(0, 1));
  second.set_state(GST_STATE_PLAYING);
  client.sender("c", {.min_receivers = 2}).send(client.tensor("after", {5}, DType::uint8), {.timeout = kPatient});
  EXPECT_EQ(bytes_of(first.pull()), "after");
  EXPECT_EQ(bytes_of(second.pull()), "after");
}

}  // namespace
}  // namespace tensord::test
