// Received tensors at the limit on holds.

#include "channel/fixture.hpp"

namespace tensord::test {
namespace {

class FewHolds : public Channel {
 protected:
  FewHolds() : Channel(pool_config("64MiB", "[limits]\nholds = 100")) { client.put("filler", numbered(client, 0)); }

  [[nodiscard]] std::vector<Value> take_all_holds_but(std::size_t spare) const {
    std::vector<Value> taken;
    EXPECT_ERROR(out_of_memory, "holds", [&] {
      while (true) taken.push_back(client.get("filler"));
    }());
    taken.resize(taken.size() - spare);
    std::ignore = client.status();
    return taken;
  }
};

TEST_F(FewHolds, ABundleOfManySmallBuffersNeedsNoneBecauseSomeAreMerged) {
  const Receiver rx = other.receiver("c");
  const Sender tx = client.sender("c");
  std::vector<Bundle::Entry> entries;
  for (std::int32_t number = 0; number < 26; ++number) entries.emplace_back(cat(number), numbered(client, number));
  const Bundle sent(std::move(entries));
  tx.send(sent);
  const auto taken = take_all_holds_but(0);
  const Bundle received = rx.recv(kPatient).value().bundle();
  for (const auto& [key, tensor] : sent) {
    EXPECT_EQ(cat(number_of(received[key])), key);
    EXPECT_FALSE(tensor.writable());
  }
}

TEST_F(FewHolds, ABundleThatIsRefusedCountsAsDroppedAndTheNextArrives) {
  const Receiver rx = other.receiver("c");
  const Sender tx = client.sender("c");
  for (const std::size_t spare : {0, 5}) {
    const std::uint64_t dropped = rx.dropped();
    const Bundle sent = parcel(client, 1);
    tx.send(sent);
    tx.send(numbered(client, 2));
    const auto taken = take_all_holds_but(spare);
    EXPECT_ERROR(out_of_memory, "holds", rx.recv(kPatient));
    EXPECT_EQ(rx.dropped(), dropped + 1);
    EXPECT_EQ(number_of(rx.recv(kPatient)), 2);
  }
  client.remove("filler");
  EXPECT_TRUE(comes_to_use(client, 0));
}

TEST_F(FewHolds, AChildInheritsWhatHasAHoldThoughAReceivedTensorGetsNone) {
  // Before there is anything to inherit.
  Process filler([&](const Line& parent) {
    parent.receive();
    const auto taken = take_all_holds_but(0);
    parent.send();
    parent.receive();
  });
  const Receiver rx = other.receiver("c");
  const Sender tx = client.sender("c");
  tx.send(numbered(client, 1));
  const Message on_loan = rx.recv(kPatient);
  Tensor own = numbered(other, 7);
  filler.send();
  filler.receive();
  Process child([&](const Line& parent) {
    parent.receive();
    EXPECT_EQ(number_of(own), 7);
    EXPECT_EQ(own.ref_count(), 1);
  });
  filler.kill();
  ASSERT_TRUE(eventually([&] { return client.clients().size() <= 3; }));
  own.close();
  // It would take the same buffer, if the child had no hold on that.
  const Tensor next = numbered(other, 100);
  child.send();
  EXPECT_EQ(child.wait(), 0);
}

}  // namespace
}  // namespace tensord::test
