// The kernel's vivid camera and its DMA heap, which scripts/test-vm has.

#include <gst/allocators/gstdmabuf.h>
#include <sys/stat.h>

#include <set>

#include "gstreamer/pipeline.hpp"

namespace tensord::test {
namespace {

constexpr int kFrames = 16;

ino_t inode_behind(int descriptor) {
  struct stat file {};
  EXPECT_EQ(::fstat(descriptor, &file), 0);
  return file.st_ino;
}

// 0 if the buffer is no DMA-BUF.
ino_t inode_behind(const Sample& sample) {
  GstMemory* memory = gst_buffer_peek_memory(gst_sample_get_buffer(sample.get()), 0);
  return gst_is_dmabuf_memory(memory) != FALSE ? inode_behind(gst_dmabuf_memory_get_fd(memory)) : 0;
}

// Each frame of the camera shows a count, so no two are alike.
class Devices : public WithDaemon {
 protected:
  explicit Devices(const std::string& pools = "[pool.frames]\nmemory = 'dma'\nheap = 'system'\n")
      : WithDaemon("[pool.default]\ncapacity = '64MiB'\n" + pools) {}

  static std::string camera(const std::string& mode, const std::string& sink = "", const std::string& format = "NV12") {
    return cat("v4l2src num-buffers=", kFrames, " io-mode=", mode, " ! video/x-raw,format=", format,
               ",width=320,height=180,framerate=30/1 ! tensordsink name=sink channel=c sync=false ", sink);
  }

  struct Frame {
    std::string bytes;
    ino_t inode = 0;
  };

  // What the sink is given. It fills `frames` until the pipeline has ended.
  static void record(const Pipeline& pipeline, std::vector<Frame>& frames) {
    const auto probe = [](GstPad*, GstPadProbeInfo* info, gpointer list) {
      const Sample sample(gst_sample_new(GST_PAD_PROBE_INFO_BUFFER(info), nullptr, nullptr, nullptr),
                          [](GstSample* made) { gst_sample_unref(made); });
      static_cast<std::vector<Frame>*>(list)->push_back({bytes_of(sample), inode_behind(sample)});
      return GST_PAD_PROBE_OK;
    };
    gst_pad_add_probe(GST_BASE_SINK_PAD(pipeline.element("sink")), GST_PAD_PROBE_TYPE_BUFFER, probe, &frames, nullptr);
    pipeline.set_state(GST_STATE_PLAYING);
  }

  // Streams the camera to a second pipeline, and returns how many frames arrived in the DMA-BUF that the camera filled.
  static int count_shared(const std::string& description) {
    std::vector<Frame> sent;
    const Pipeline receiver(
        "tensordsrc channel=c until-closed=true ! appsink name=out sync=false max-buffers=1 enable-last-sample=false");
    const Pipeline sender(description, GST_STATE_READY);
    record(sender, sent);
    std::vector<Frame> received;
    for (int index = 0; index < kFrames; ++index) {
      const Sample sample = receiver.pull();
      received.push_back({bytes_of(sample), inode_behind(sample)});
    }
    EXPECT_EQ(sender.outcome(), "EOS");
    int shared = 0;
    for (int index = 0; index < kFrames; ++index) {
      EXPECT_TRUE(received[index].bytes == sent.at(index).bytes) << "frame " << index;
      shared += received[index].inode != 0 && received[index].inode == sent[index].inode ? 1 : 0;
    }
    EXPECT_EQ(sender.figure("sink", "copied"), kFrames - shared);
    return shared;
  }
};

TEST_F(Devices, TheCamerasOwnBuffersAreImportedAndComeBack) {
  EXPECT_EQ(count_shared(camera("dmabuf", "max-held=6")), kFrames);
  EXPECT_TRUE(eventually([&] { return client.pools().at(1).buffers == 0; }));
}

TEST_F(Devices, TheCameraFillsThePoolsBuffers) {
  EXPECT_EQ(count_shared(camera("dmabuf-import", "pool=frames")), kFrames);
}

TEST_F(Devices, APoolThatIsNamedIsTheOnlyOneUsed) { EXPECT_EQ(count_shared(camera("dmabuf", "pool=default")), 0); }

TEST_F(Devices, FramesThatAreKeptStayAsTheyWereAndDoNotStarveTheCamera) {
  const Receiver rx = client.receiver("c");
  std::vector<Frame> sent;
  std::vector<Tensor> kept;
  {
    const Pipeline sender(camera("dmabuf"), GST_STATE_READY);
    record(sender, sent);
    for (int index = 0; index < kFrames; ++index) kept.push_back(rx.recv(kPatient).tensor());
    EXPECT_EQ(sender.outcome(), "EOS");
  }
  std::set<std::string> different;
  for (int index = 0; index < kFrames; ++index) {
    EXPECT_EQ(kept[index].memory(), index < 4 ? Memory::dma : Memory::shm);
    EXPECT_EQ(kept[index].plane(1).shape(), Dims({90, 160, 2}));
    EXPECT_TRUE(bytes_of(kept[index]) == sent.at(index).bytes) << "frame " << index;
    different.insert(sent[index].bytes);
  }
  EXPECT_EQ(different.size(), kFrames);
}

TEST_F(Devices, TheGuidesCameraShowsColourBarsInRgb) {
  const Receiver rx = client.receiver("camera");
  const Pipeline sender(
      "v4l2src num-buffers=2 ! video/x-raw,format=YUY2,width=320 ! videoconvert ! video/x-raw,format=RGB ! tensordsink "
      "name=sink channel=camera");
  const Tensor row = rx.recv(kPatient).tensor().select(0, -1);
  std::string colours;
  for (int bar = 0; bar < 8; ++bar) {
    const auto* pixel = row.select(0, 40 * bar + 20).data<std::uint8_t>();
    colours += "KBGCRMYW"[(pixel[0] > 128 ? 4 : 0) + (pixel[1] > 128 ? 2 : 0) + (pixel[2] > 128 ? 1 : 0)];
  }
  EXPECT_EQ(colours, "WYCGMRBK");
  EXPECT_EQ(sender.figure("sink", "copied"), 0U);
}

TEST_F(Devices, AViewIntoADmaBufArrivesAsThatPartOfIt) {
  const Pipeline receiver("tensordsrc channel=c ! appsink name=out sync=false");
  const Tensor whole = client.tensor("..original..", {12}, DType::uint8, {.pool = "frames"});
  client.sender("c").send(whole.slice(0, 2, 10));
  const Sample sample = receiver.pull();
  EXPECT_EQ(bytes_of(sample), "original");
  EXPECT_EQ(inode_behind(sample), inode_behind(Fd(whole.export_dma_buf()).get()));
}

class DevicesWithoutAHeap : public Devices {
 protected:
  DevicesWithoutAHeap() : Devices("[pool.frames]\nmemory = 'dma'\nheap = 'none'\n") {}
};

TEST_F(DevicesWithoutAHeap, ImportAllTheSame) {
  EXPECT_EQ(count_shared(camera("dmabuf", "max-held=6", "YUY2")), kFrames);
}

TEST_F(DevicesWithoutAHeap, SendCapsOfAnyLength) {
  EXPECT_GE(count_shared(camera("dmabuf", "", "YUY2,note=" + std::string(600, 'x'))), 0);
}

class DevicesWithoutAPool : public Devices {
 protected:
  DevicesWithoutAPool() : Devices("") {}
};

TEST_F(DevicesWithoutAPool, AreCopied) { EXPECT_EQ(count_shared(camera("dmabuf")), 0); }

}  // namespace
}  // namespace tensord::test
