// GPU tensors on channels, where no daemon stands between sending, releasing and reuse.

#include "cuda/rig.hpp"

namespace tensord::test {
namespace {

TEST_F(Cuda, EachMessageHasItsSendersFinishedWork) {
  constexpr char kMessages = 40;
  const auto receive = [](const Arguments& arguments, const Line&) {
    const Receiver receiver = connect_with_cuda(arguments[0]).receiver("frames", {.depth = 2});
    for (char number = 1; number <= kMessages; ++number) {
      const Tensor frame = receiver.recv().tensor();
      EXPECT_FALSE(frame.writable());
      EXPECT_TRUE(is_filled(on_host(frame), number)) << int{number};
    }
  };
  Process receiver = spawn(receive, {daemon.socket()});
  const Sender sender = client.sender("frames", {.min_receivers = 1});
  CUstream stream = new_stream();
  for (char number = 1; number <= kMessages; ++number) {
    const Tensor frame = allocate(client, 2 * kMiB, gpu_stream(stream));
    queue_fill(frame, number, stream);
    // With and without the path that needs no heap.
    number % 2 == 0 ? sender.send(frame) : sender.send(frame, {.meta = {{"odd", "yes"}}});
  }
  EXPECT_EQ(receiver.wait(), 0);
  EXPECT_LE(client.pools().at(0).misses, 5U);
}

TEST_F(Cuda, LoanReturnsOnlyAfterTheReceiversKernelAndWithoutItsHelp) {
  const Client other = daemon.connect();
  const Receiver receiver = other.receiver("frames");
  const Sender sender = client.sender("frames", {.min_receivers = 1, .max_held = 1});
  const Tensor frame = client.tensor(filled(client, 4096, 'a'), gpu_stream(new_stream()));
  sender.send(frame);

  CUstream stream = new_stream();
  const Tensor result = allocate(other, 4096, gpu_stream(stream));
  Tensor received = receiver.recv().tensor();
  received.use_on(stream);
  Gate long_kernel(stream);
  queue_copy(result, received, stream);
  received.close();
  EXPECT_ERROR(timeout, "", frame.reclaim(kBrief));
  EXPECT_ERROR(timeout, "", sender.send(frame, {.timeout = kBrief}));

  long_kernel.finish();
  frame.reclaim(kPatient);
  frame.copy_from(filled(client, 4096, 'b'));
  EXPECT_TRUE(is_filled(on_host(result), 'a'));
  sender.send(frame, {.timeout = kPatient});
  EXPECT_TRUE(is_filled(on_host(receiver.recv().tensor()), 'b'));
}

TEST_F(Cuda, RequestsAndLongDescriptionsTravelOnTheGpu) {
  const Receiver receiver = daemon.connect().receiver("model");
  const Sender sender = client.sender("model", {.min_receivers = 1});
  // Too long for the ring, so it goes into a buffer beside the tensor.
  const Meta meta{{"text", std::string(20'000, 'x')}};
  const PendingAnswer pending = sender.begin_request(numbers({2}), {.meta = meta, .placement = kGpu});
  const Message request = receiver.recv();
  EXPECT_TRUE(request.meta() == meta);
  request.reply(Bundle{{"gpu", request.tensor().clone()}, {"host", numbers({1}, 7)}});
  const Value answer = pending.wait().value();
  EXPECT_EQ(answer["gpu"].device(), "cuda:0");
  EXPECT_EQ(elements(answer["gpu"]), (Ints{0, 1}));
  EXPECT_EQ(ints(answer["host"]), Ints{7});
}

TEST_F(Cuda, ReceiverThatCannotSeeTheGpuIsToldSoAndHoldsNothingUp) {
  const auto receive = [](const Arguments& arguments, const Line& parent) {
    const Receiver receiver = connect_with_cuda(arguments[0]).receiver("frames");
    EXPECT_ERROR(unsupported, "finds none", receiver.recv());
    EXPECT_EQ(ints(receiver.recv().tensor()), Ints{7});
    parent.receive();
  };
  Process receiver = spawn(receive, {daemon.socket()}, {"CUDA_VISIBLE_DEVICES="});
  const Sender sender = client.sender("frames", {.min_receivers = 1});
  const Tensor frame = allocate(client, 1, kGpu);
  sender.send(frame);
  sender.send(numbers({1}, 7));
  frame.reclaim(kPatient);
  receiver.send();
  EXPECT_EQ(receiver.wait(), 0);
}

}  // namespace
}  // namespace tensord::test
