// Messages in buffers that the receiver has seen before, which take the shortest way.

#include <numeric>

#include "channel/fixture.hpp"
#include "shared/link.hpp"

namespace tensord::test {
namespace {

class SteadyChannel : public Channel {
 protected:
  static constexpr std::uint32_t kDepth = 2;

  void join(Policy policy = Policy::block) {
    tx.close();
    rx.close();
    rx = other.receiver("c", {.policy = policy, .depth = kDepth});
    tx = client.sender("c");
    tx.send(numbered(client, 0, 64));
    ASSERT_EQ(number_of(rx.recv(kPatient)), 0);
  }

  Receiver rx;
  Sender tx;
};

TEST_F(SteadyChannel, GivesEachMessageItsOwnLayout) {
  const std::vector<std::function<Tensor(const Tensor&)>> views{
      [](const Tensor& bytes) { return bytes; },
      [](const Tensor& bytes) {
        return bytes.view({2, 2, 2, 2, 2, 2, 2, 2});
      },
      [](const Tensor& bytes) {
        return bytes.view({1, 2, 2, 2, 2, 2, 2, 2, 2});
      },
      [](const Tensor& bytes) {
        return bytes.view({4, 64}).permute({1, 0});
      },
      [](const Tensor& bytes) { return bytes.select(0, 0); },
      [](const Tensor& bytes) { return bytes.slice(0, 0, 0); },
      [](const Tensor& bytes) { return bytes.slice(0, 0, 7); },
      [](const Tensor& bytes) { return bytes.slice(0, 3, 7); },
      [](const Tensor& bytes) {
        return bytes.as_image({parse_fourcc("NV12"), 4, 2});
      },
      [](const Tensor& bytes) {
        return bytes.view({16, 4, 4});
      },
  };
  for (const Policy policy : {Policy::block, Policy::latest}) {
    join(policy);
    std::uint64_t sequence = 0;
    for (const auto& view : views) {
      const Tensor bytes = client.empty({256}, DType::uint8);
      const std::span<std::uint8_t> values = bytes.mutable_values<std::uint8_t>();
      std::iota(values.begin(), values.end(), sequence);
      const Tensor sent = view(bytes);
      ASSERT_EQ(tx.send(sent), 1);
      EXPECT_FALSE(bytes.writable());
      const Message message = rx.recv(kPatient);
      const Tensor received = message.tensor();
      EXPECT_EQ(message.sequence(), ++sequence);
      EXPECT_FALSE(received.writable());
      EXPECT_EQ(to_string(received), to_string(sent));
      EXPECT_EQ(received.strides().to_vector(), sent.strides().to_vector());
      EXPECT_EQ(received.offset(), sent.offset());
      EXPECT_EQ(received.image().has_value(), sent.image().has_value());
    }
    for (const DType dtype : {DType::int4, DType::float6_e2m3fn, DType::bfloat16, DType::complex128}) {
      tx.send(client.empty({3, 5}, dtype));
      const Tensor received = rx.recv(kPatient).tensor();
      EXPECT_EQ(received.dtype(), dtype);
      EXPECT_EQ(received.nbytes(), (15 * bits_of(dtype) + 7) / 8);
    }
  }
}

TEST_F(SteadyChannel, QueuesExactlyItsDepthInWhateverOrderMessagesAreLetGo) {
  join();
  std::vector<Message> kept;
  for (std::int32_t round = 0; round < 40; round += 2) {
    tx.send(numbered(client, round), {.timeout = Seconds(0)});
    tx.send(numbered(client, round + 1), {.timeout = Seconds(0)});
    EXPECT_ERROR(timeout, "is full", tx.send(numbered(client, -1), {.timeout = Seconds(0)}));
    for (const std::int32_t number : {round, round + 1}) EXPECT_EQ(number_of(kept.emplace_back(rx.recv())), number);
    kept.erase(round % 3 == 0 ? kept.begin() : kept.end() - 1);
    if (round % 8 == 6) kept.clear();
  }
}

// The second message of the one link that this process has mapped.
shared::Entry& second_entry(std::uint32_t depth) {
  const std::string maps = read_file("/proc/self/maps");
  const std::size_t line = maps.rfind('\n', maps.find("tensord-link")) + 1;
  auto* memory = reinterpret_cast<std::byte*>(std::stoull(maps.substr(line, 16), nullptr, 16));
  return shared::Link(memory, {.depth = depth}).lane(shared::Side::sender).entry(2);
}

TEST_F(Channel, AWrongWordIsRefusedInAKnownBufferToo) {
  struct Fault {
    const char* name;
    std::size_t word;
    std::uint64_t flipped;
  };
  for (const Policy policy : {Policy::block, Policy::latest}) {
    for (const Fault fault :
         {Fault{"the count of words", 1, 1 << 16}, Fault{"a flag for strides", 1, 8 << 24},
          Fault{"no dtype", 1, 128ULL << 32}, Fault{"a wider dtype", 1, 1ULL << 32}, Fault{"the rank", 1, 2ULL << 40},
          Fault{"the buffer", 2, 1 << 20}, Fault{"too long", 3, 1 << 20}, Fault{"too short", 3, 256},
          Fault{"the offset", 4, 4}, Fault{"a larger extent", 5, 1}, Fault{"a negative extent", 5, 1ULL << 63},
          Fault{"an extent that overflows", 5, 1ULL << 62}}) {
      const Client sending = daemon.connect();
      const Client receiving = daemon.connect();
      const Receiver rx = receiving.receiver("c", {.policy = policy, .depth = 2});
      const Sender tx = sending.sender("c");
      tx.send(numbered(sending, 0, 64));
      ASSERT_EQ(number_of(rx.recv(kPatient)), 0);
      tx.send(numbered(sending, 1, 64));
      second_entry(2).words[fault.word] ^= fault.flipped;
      EXPECT_FALSE(rx.try_recv()) << fault.name;
      EXPECT_EQ(rx.dropped(), 1) << fault.name;
    }
  }
}

}  // namespace
}  // namespace tensord::test
