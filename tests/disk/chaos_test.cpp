// Clients that put, persist, get and remove while the daemon is killed again and again, and between full stops.

#include <atomic>
#include <random>
#include <thread>

#include "disk/fixture.hpp"
#include "support/trials.hpp"

namespace tensord::test {
namespace {

// The only one to use its names, so it knows what each must hold.
class DiskUser {
 public:
  explicit DiskUser(std::uint64_t seed) : random_(seed), prefix_(cat(seed, "/")) {}

  void step(const Client& client) {
    const std::string name = cat(prefix_, random_() % 8);
    Known& known = names_[name];
    const std::uint64_t kind = random_() % 10;
    if (kind < 4) return check(client, name, known);
    if (kind == 4) {
      const std::size_t removed = client.remove_many({name});
      EXPECT_TRUE(removed == (known.byte != 0 ? 1U : 0U) || (known.evictable && removed == 0)) << name;
      known = {};
      return;
    }
    const Known next{static_cast<char>(1 + random_() % 255), 1 + random_() % kMiB, kind < 7, kind >= 8};
    // Each takes effect once, or this would find its own value.
    const PutOptions options{
        .replace = known.byte != 0, .placement = {.timeout = kPatient}, .evictable = next.evictable};
    client.put(name, filled(client, next.length, next.byte, options.placement), options, Persist{next.persistent});
    known = next;
  }

  void check_after_full_stop(const Client& client) {
    for (auto& [name, known] : names_) {
      if (!known.persistent && !known.evictable) known = {};
      check(client, name, known);
    }
  }

 private:
  struct Known {
    char byte = 0;
    std::uint64_t length = 0;
    bool persistent = false;
    bool evictable = false;
  };

  static void check(const Client& client, const std::string& name, const Known& known) {
    const std::optional<Value> value = client.get_many({name}).at(0);
    EXPECT_TRUE(value ? value->tensor().nbytes() == known.length && is_filled(value->tensor(), known.byte)
                      : known.byte == 0 || known.evictable)
        << name;
  }

  std::mt19937_64 random_;
  std::string prefix_;
  std::map<std::string, Known> names_;
};

// CHAOS_KILLS makes it longer.
TEST(DiskChaos, NoValueIsLostGarbledOrBroughtBack) {
  constexpr std::uint64_t kKillsBetweenStops = 10;
  DiskDaemon disk("8MiB", "disk_capacity = '20MiB'");
  std::array users{DiskUser(1), DiskUser(2)};
  std::mt19937 random(3);
  for (std::uint64_t kills = 0; kills < from_environment("CHAOS_KILLS", kSanitized ? 20 : 60);
       kills += kKillsBetweenStops) {
    std::atomic<std::uint64_t> steps = 0;
    std::vector<std::jthread> threads;
    for (DiskUser& user : users) {
      threads.emplace_back([&, client = disk.daemon.connect()](const std::stop_token& stop) {
        for (; !stop.stop_requested(); ++steps) EXPECT_NO_THROW(user.step(client));
      });
    }
    for (std::uint64_t kill = 0; kill < kKillsBetweenStops; ++kill) {
      EXPECT_TRUE(eventually([&, goal = steps + 1 + random() % 40] { return steps >= goal; }));
      disk.daemon.restart();
    }
    threads.clear();
    disk.stop_and_start();
    for (DiskUser& user : users) user.check_after_full_stop(disk.client);
  }
  EXPECT_GT(disk.metric("disk_reads_total"), 0U);
}

}  // namespace
}  // namespace tensord::test
