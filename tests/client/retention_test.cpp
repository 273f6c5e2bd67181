// Names with a time to live, and evictable ones.

#include <cmath>

#include "support/tensors.hpp"

namespace tensord::test {
namespace {

TEST(Retention, ANameExpiresWithoutARequestAndItsReaderKeepsIt) {
  const Daemon daemon;
  const Client client = daemon.connect();
  const Tensor tensor = filled(client, 100, 't');
  client.put("brief", tensor, {.ttl = Seconds(0.01)});
  // Only the name's end lets this return.
  tensor.reclaim();
  EXPECT_FALSE(client.contains("brief"));
  EXPECT_TRUE(is_filled(tensor, 't'));
}

TEST(Retention, ACacheLargerThanItsPoolKeepsTheNewestAndWhatIsHeld) {
  const Daemon daemon(pool_config("8MiB"));
  const Client client = daemon.connect();
  const auto cached = [&](char key) {
    return client
        .get_or_put(std::string(1, key), [&] { return filled(client, 2 * kMiB, key); }, {.put = {.evictable = true}})
        .tensor();
  };
  client.put("kept", filled(client, 2 * kMiB, 'k'));
  const Tensor held = cached('a');
  for (char key = 'b'; key <= 'h'; ++key) EXPECT_TRUE(is_filled(cached(key), key));
  EXPECT_EQ(client.names(), (std::vector<std::string>{"a", "g", "h", "kept"}));
  EXPECT_TRUE(is_filled(held, 'a'));
}

TEST(Retention, LookingAtANameIsNoUseOfIt) {
  const Daemon daemon(pool_config("6MiB"));
  const Client client = daemon.connect();
  client.put_many({{"a", filled(client, 2 * kMiB, 'a')},
                   {"b", filled(client, 2 * kMiB, 'b')},
                   {"c", filled(client, 2 * kMiB, 'c')}},
                  {.evictable = true});
  EXPECT_TRUE(is_filled(client.get_many({"a"}).at(0).value_or(Value()).tensor(), 'a'));
  EXPECT_TRUE(is_filled(client.peek("b").tensor(), 'b'));
  EXPECT_EQ(client.contains_many({"b", "z"}), (std::vector{true, false}));
  client.put("d", filled(client, 2 * kMiB, 'd'));
  EXPECT_EQ(client.names(), (std::vector<std::string>{"a", "c", "d"}));
  EXPECT_ERROR(not_found, "b", client.peek("b"));
}

TEST(Retention, ATtlThatCannotWorkIsAnErrorAndNoEndlessLoop) {
  const Daemon daemon;
  const Client client = daemon.connect();
  const Tensor tensor = filled(client, 1, 't');
  for (const double ttl : {0.0, -1.0, std::nan("")}) {
    EXPECT_ERROR(invalid_argument, "ttl must be above 0", client.put("name", tensor, {.ttl = Seconds(ttl)}));
  }
  EXPECT_ERROR(not_found, "longer ttl",
               client.get_or_put("name", [&] { return Value(tensor); }, {.put = {.ttl = Seconds(1e-12)}}));
}

}  // namespace
}  // namespace tensord::test
