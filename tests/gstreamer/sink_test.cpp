#include <set>

#include "gstreamer/pipeline.hpp"

namespace tensord::test {
namespace {

const std::string kTiny = "video/x-raw,format=GRAY8,width=4,height=2,framerate=25/1";
const std::string kAppToSink =
    "appsrc name=in format=time caps=" + kTiny + " ! tensordsink name=sink channel=c sync=false";

class Sink : public WithDaemon {
 protected:
  using WithDaemon::WithDaemon;

  // The allocator that the sink offers upstream.
  static GstAllocator* offered_by(const Pipeline& pipeline) {
    GstCaps* caps = gst_caps_from_string(kTiny.c_str());
    GstQuery* query = gst_query_new_allocation(caps, FALSE);
    EXPECT_TRUE(gst_pad_query(GST_BASE_SINK_PAD(pipeline.element("sink")), query));
    GstAllocator* allocator = nullptr;
    gst_query_parse_nth_allocation_param(query, 0, &allocator, nullptr);
    gst_query_unref(query);
    gst_caps_unref(caps);
    gst_object_unref(allocator);
    return allocator;
  }

  Receiver rx = client.receiver("c", {.depth = 2, .until_closed = true});
};

TEST_F(Sink, FramesAreMadeInThePoolAndNeverWrittenAgain) {
  const std::string source =
      "videotestsrc pattern=ball num-buffers=30 ! video/x-raw,format=I420 ! videoconvert ! video/x-raw,format=RGB";
  const Pipeline expected(source + " ! appsink name=out sync=false");
  const Pipeline pipeline(source + " ! queue ! tensordsink name=sink channel=c sync=false");
  std::vector<Tensor> frames;
  for (int index = 0; index < 30; ++index) frames.push_back(rx.recv(kPatient).tensor());
  EXPECT_EQ(pipeline.outcome(), "EOS");
  for (const Tensor& frame : frames) EXPECT_TRUE(bytes_of(frame) == bytes_of(expected.pull()));
  EXPECT_EQ(pipeline.figure("sink", "copied"), 0U);
}

TEST_F(Sink, ReusesMemoryThatTheReceiversHaveLetGoOfAndKeepsNoneAfterwards) {
  {
    const Pipeline pipeline("videotestsrc num-buffers=200 ! " + kTiny + " ! tensordsink channel=c sync=false");
    std::set<const void*> places;
    for (int index = 0; index < 200; ++index) places.insert(rx.recv(kPatient).tensor().raw_data());
    EXPECT_LT(places.size(), 50U);
  }
  EXPECT_TRUE(eventually([&] { return daemon.pool().used_bytes == 0; }));
}

TEST_F(Sink, AnAllocatorThatUpstreamKeepsHoldsNoClientAndStillGivesMemory) {
  const std::size_t clients = client.clients().size();
  GstAllocator* allocator = nullptr;
  {
    const Pipeline pipeline(kAppToSink);
    allocator = GST_ALLOCATOR(gst_object_ref(offered_by(pipeline)));
    EXPECT_EQ(client.clients().size(), clients + 1);
  }
  EXPECT_TRUE(eventually([&] { return client.clients().size() == clients; }));
  GstBuffer* buffer = gst_buffer_new_allocate(allocator, 8, nullptr);
  gst_buffer_fill(buffer, 0, "ordinary", 8);
  EXPECT_EQ(bytes_of(buffer), "ordinary");
  gst_buffer_unref(buffer);
  gst_object_unref(allocator);
}

TEST_F(Sink, WritingABufferThatWasSentWritesACopy) {
  const Pipeline pipeline(kAppToSink);
  GstBuffer* buffer = gst_buffer_new_allocate(offered_by(pipeline), 8, nullptr);
  gst_buffer_fill(buffer, 0, "original", 8);
  pipeline.push(gst_buffer_ref(buffer));
  const Tensor received = rx.recv(kPatient).tensor();
  ASSERT_TRUE(eventually([&] { return gst_buffer_is_writable(buffer) != FALSE; }));
  gst_buffer_fill(buffer, 0, "replaced", 8);
  EXPECT_EQ(bytes_of(buffer), "replaced");
  EXPECT_EQ(bytes_of(received), "original");
  EXPECT_EQ(pipeline.figure("sink", "copied"), 0U);
  gst_buffer_unref(buffer);
}

TEST_F(Sink, CopiesABufferThatIsStillMappedForWriting) {
  const Pipeline pipeline(kAppToSink);
  GstBuffer* buffer = gst_buffer_new_allocate(offered_by(pipeline), 8, nullptr);
  GstMapInfo map;
  ASSERT_TRUE(gst_buffer_map(buffer, &map, GST_MAP_READWRITE));
  std::copy_n("original", 8, map.data);
  pipeline.push(gst_buffer_ref(buffer));
  const Tensor received = rx.recv(kPatient).tensor();
  std::copy_n("replaced", 8, map.data);
  EXPECT_EQ(bytes_of(received), "original");
  gst_buffer_unmap(buffer, &map);
  gst_buffer_unref(buffer);
}

TEST_F(Sink, HonoursAlignmentAndPrefixAndSendsAPartOfItsMemoryAsItIs) {
  const Pipeline pipeline(kAppToSink);
  GstAllocationParams params{GST_MEMORY_FLAG_ZERO_PREFIXED, 4095, 16, 3};
  GstBuffer* whole = gst_buffer_new_allocate(offered_by(pipeline), 12, &params);
  gst_buffer_fill(whole, 0, "..original..", 12);
  GstMapInfo map;
  ASSERT_TRUE(gst_buffer_map(whole, &map, GST_MAP_READ));
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(map.data) % 4096, 16U);
  EXPECT_EQ(std::string(map.data - 16, map.data), std::string(16, '\0'));
  gst_buffer_unmap(whole, &map);
  pipeline.push(gst_buffer_copy_region(whole, GST_BUFFER_COPY_MEMORY, 2, 8));
  EXPECT_EQ(bytes_of(rx.recv(kPatient).tensor()), "original");
  EXPECT_EQ(pipeline.figure("sink", "copied"), 0U);
  gst_buffer_unref(whole);
}

TEST_F(Sink, FollowsTheLayoutOfAVideoMetaWithAndWithoutACopy) {
  const Pipeline pipeline(kAppToSink);
  for (GstAllocator* allocator : {offered_by(pipeline), static_cast<GstAllocator*>(nullptr)}) {
    GstBuffer* buffer = gst_buffer_new_allocate(allocator, 13, nullptr);
    gst_buffer_fill(buffer, 0, "..orig...inal", 13);
    std::array<gsize, 4> offsets{2};
    std::array<gint, 4> strides{7};
    gst_buffer_add_video_meta_full(buffer, GST_VIDEO_FRAME_FLAG_NONE, GST_VIDEO_FORMAT_GRAY8, 4, 2, 1, offsets.data(),
                                   strides.data());
    pipeline.push(buffer);
    const Tensor frame = rx.recv(kPatient).tensor();
    EXPECT_EQ(bytes_of(frame.select(0, 0)) + bytes_of(frame.select(0, 1)), "original");
    EXPECT_EQ(frame.strides()[0], allocator != nullptr ? 7 : 4);
  }
  EXPECT_EQ(pipeline.figure("sink", "copied"), 1U);
}

TEST_F(Sink, APauseWhileItWaitsForRoomLosesNothing) {
  const Pipeline pipeline(kAppToSink);
  for (char index = '0'; index < '5'; ++index) pipeline.push(buffer_with(std::string(8, index)));
  ASSERT_TRUE(await_queued(2));
  pipeline.set_state(GST_STATE_PAUSED);
  pipeline.await_state(GST_STATE_PAUSED);
  pipeline.set_state(GST_STATE_PLAYING);
  for (char index = '0'; index < '5'; ++index) EXPECT_EQ(bytes_of(rx.recv(kPatient).tensor()), std::string(8, index));
}

TEST_F(Sink, AFlushingSeekEndsTheWaitForRoomAndStartsANewRun) {
  const Pipeline pipeline("videotestsrc ! " + kTiny + " ! tensordsink name=sink channel=c sync=false");
  ASSERT_TRUE(await_queued(2));
  ASSERT_TRUE(
      gst_element_seek_simple(pipeline.element("sink"), GST_FORMAT_TIME, GST_SEEK_FLAG_FLUSH, 100 * GST_SECOND));
  const Meta before = rx.recv(kPatient).meta();
  EXPECT_EQ(before.at("gst.pts"), "0");
  EXPECT_EQ(rx.recv(kPatient).meta().at("gst.pts"), "40000000");
  const Meta after = rx.recv(kPatient).meta();
  EXPECT_EQ(after.at("gst.pts"), "100000000000");
  EXPECT_EQ(after.at("gst.shift"), "-100000000000");
  EXPECT_NE(after.at("gst.run"), before.at("gst.run"));
}

TEST_F(Sink, LeavesTheChannelAtTheEndOfTheStreamAndJoinsAgainAfterASeek) {
  const Pipeline pipeline("filesrc location=" + daemon.folder().write("file", "contents") +
                          " ! tensordsink name=sink channel=c");
  EXPECT_EQ(pipeline.outcome(), "EOS");
  EXPECT_EQ(bytes_of(rx.recv(kPatient).tensor()), "contents");
  EXPECT_ERROR(closed, "have gone", rx.recv(kPatient));

  rx = client.receiver("c");
  ASSERT_TRUE(gst_element_seek_simple(pipeline.element("sink"), GST_FORMAT_BYTES, GST_SEEK_FLAG_FLUSH, 3));
  EXPECT_EQ(bytes_of(rx.recv(kPatient).tensor()), "tents");
}

TEST_F(Sink, WaitsForItsReceiversAndCanBeStoppedAndStartedMeanwhile) {
  const Pipeline pipeline("videotestsrc ! " + kTiny + " ! tensordsink channel=c min-receivers=2 sync=false");
  pipeline.await_state(GST_STATE_PLAYING);
  pipeline.set_state(GST_STATE_READY);
  EXPECT_TRUE(await_ends(0, 1));
  pipeline.set_state(GST_STATE_PLAYING);
  pipeline.await_state(GST_STATE_PLAYING);
  EXPECT_EQ(client.receiver("c").recv(kPatient).meta().at("gst.pts"), "0");
}

TEST_F(Sink, MaxHeldCountsWhatAReceiverKeeps) {
  rx = client.receiver("c", {.policy = Policy::latest, .depth = 8});
  const Pipeline pipeline("videotestsrc num-buffers=10 ! " + kTiny + " ! tensordsink channel=c max-held=3 sync=false");
  EXPECT_EQ(pipeline.outcome(), "EOS");
  EXPECT_EQ(rx.recv(kPatient).sequence(), 7U);
}

TEST_F(Sink, PrefersAFormatThatCanBeAnImage) {
  const Pipeline pipeline("videotestsrc ! tensordsink channel=c");
  EXPECT_TRUE(rx.recv(kPatient).tensor().image());
}

TEST_F(Sink, NamesWhatIsWrong) {
  const auto outcome = [](const std::string& description) { return Pipeline(description).outcome(); };
  EXPECT_TRUE(contains(outcome("videotestsrc ! tensordsink"), "channel=camera"));
  EXPECT_TRUE(contains(outcome("videotestsrc ! tensordsink channel=c pool=other"), "tensorctl pools"));
  EXPECT_TRUE(contains(outcome("videotestsrc ! tensordsink channel=c socket=" + daemon.folder() / "none"), "none"));
  EXPECT_TRUE(contains(
      outcome("videotestsrc pattern=black ! video/x-raw,format=RGBA,width=4200,height=4200 ! tensordsink channel=c"),
      "can never fit"));
  const Pipeline pipeline(kAppToSink);
  pipeline.push(buffer_with("short"));
  EXPECT_TRUE(contains(pipeline.outcome(), "5 bytes is too small"));
}

TEST_F(Sink, RefusesBuffersWhoseBytesAreNotTheirData) {
  for (const char* caps : {"video/x-raw(memory:NVMM),format=NV12,width=4,height=2",
                           "audio/x-raw,format=S16LE,rate=8000,channels=2,layout=non-interleaved"}) {
    const Pipeline pipeline(cat("appsrc name=in caps=\"", caps, "\" ! tensordsink channel=c"));
    gst_app_src_push_buffer(GST_APP_SRC(pipeline.element("in")), buffer_with("twelve bytes"));
    EXPECT_NE(pipeline.outcome(), "nothing has happened");
  }
  EXPECT_ERROR(closed, "have gone", rx.recv(kPatient));
}

class SinkInASmallPool : public Sink {
 protected:
  SinkInASmallPool() : Sink("[pool.other]\n[pool.small]\ncapacity = '8MiB'\n") {}

  // The pool has room for three of its frames.
  const std::string description =
      "videotestsrc pattern=black num-buffers=20 ! video/x-raw,format=GRAY8,width=2048,height=1100 ! queue ! "
      "tensordsink name=sink channel=c pool=small sync=false";
};

TEST_F(SinkInASmallPool, WaitsForRoomAndSaysWhoFillsIt) {
  const Pipeline pipeline(description);
  std::vector<Message> kept;
  for (int index = 0; index < 3; ++index) kept.push_back(rx.recv(kPatient));
  EXPECT_TRUE(contains(pipeline.outcome(GST_MESSAGE_WARNING), "has no room"));
  kept.clear();
  for (int index = 3; index < 20; ++index) EXPECT_EQ(rx.recv(kPatient).tensor().pool(), "small");
  EXPECT_EQ(pipeline.outcome(), "EOS");
  EXPECT_EQ(pipeline.figure("sink", "copied"), 0U);
}

TEST_F(SinkInASmallPool, CanBeStoppedWhileUpstreamWaitsForRoom) {
  const Pipeline pipeline(description);
  const std::array kept{rx.recv(kPatient), rx.recv(kPatient), rx.recv(kPatient)};
  pipeline.set_state(GST_STATE_NULL);
  EXPECT_ERROR(closed, "have gone", rx.recv(kPatient));
}

}  // namespace
}  // namespace tensord::test
