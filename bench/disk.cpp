// A pool's disk beside the plain system calls on the same file system, which is that of /var/tmp.

#include <fcntl.h>

#include <cstring>

#include "base/mapped_file.hpp"
#include "base/sizes.hpp"
#include "harness.hpp"
#include "support/daemon.hpp"

namespace tensord::bench {
namespace {

constexpr std::int64_t kValueBytes = kGiB;
constexpr std::int64_t kTransferBytes = 8 * kMiB;

// /tmp is often in memory.
class Volume {
 public:
  Volume() {
    if (::mkdtemp(path.data()) == nullptr) fail_errno("cannot make ", path);
  }
  Volume(const Volume&) = delete;
  Volume& operator=(const Volume&) = delete;
  ~Volume() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }
  [[nodiscard]] std::string config(std::int64_t capacity) const {
    return cat("[pool.default]\ncapacity = ", capacity, "\ndisk = '", path, "/disk'\n");
  }

  std::string path = "/var/tmp/tensord-bench-XXXXXX";
};

template <class Transfer>
void transfer_directly(const std::string& path, int flags, const Tensor& memory, Transfer transfer) {
  const Fd file(::open(path.c_str(), flags | O_DIRECT | O_CLOEXEC, 0600));
  for (std::int64_t done = 0; done < kValueBytes; done += kTransferBytes) {
    if (transfer(file.get(), static_cast<char*>(memory.mutable_raw_data()) + done, kTransferBytes, done) !=
        kTransferBytes)
      fail_errno("cannot use ", path);
  }
  if (flags != O_RDONLY && ::fsync(file.get()) != 0) fail_errno("cannot sync ", path);
}

// In turns, so that a slow spell of the disk harms both sides.
std::map<std::string, double> measure_rates() {
  const Volume volume;
  const test::Daemon daemon(volume.config(kValueBytes));
  const Client client = daemon.connect();
  const std::string plain = volume.path + "/plain";
  std::map<std::string, std::vector<double>> runs;
  for (int round = 0; round < 5; ++round) {
    {
      const Tensor value = client.empty({kValueBytes}, DType::uint8);
      std::memset(value.mutable_raw_data(), 1 + round, kValueBytes);
      runs["direct writes and `fsync`"].push_back(
          seconds_for([&] { transfer_directly(plain, O_WRONLY | O_CREAT, value, ::pwrite); }));
      runs["direct reads"].push_back(seconds_for([&] { transfer_directly(plain, O_RDONLY, value, ::pread); }));
      runs["persist"].push_back(seconds_for([&] { client.put("value", value, {}, Persist::yes); }));
    }
    // Its room is needed.
    std::ignore = client.empty({kValueBytes}, DType::uint8);
    runs["fetch"].push_back(seconds_for([&] { benchmark::DoNotOptimize(client.get("value")); }));
    client.remove("value");
    std::filesystem::remove(plain);
  }
  std::map<std::string, double> medians;
  for (auto& [name, seconds] : runs) {
    std::ranges::sort(seconds);
    medians[name] = seconds[seconds.size() / 2];
  }
  return medians;
}

double milliseconds_of_cold_start() {
  constexpr int kNames = 100'000;
  constexpr std::int64_t kBytes = 4096;
  const Volume volume;
  test::Daemon daemon(volume.config(kNames * kBytes));
  {
    const Client client = daemon.connect();
    for (int number = 0; number < kNames; ++number)
      client.put(cat("kv/", number), client.empty({kBytes}, DType::uint8), {.evictable = true});
    std::ignore = client.empty({kNames * kBytes}, DType::uint8);
  }
  daemon.kill();
  return 1000 * seconds_for([&] {
           daemon.start();
           benchmark::DoNotOptimize(daemon.connect().get(cat("kv/", kNames - 1)));
         });
}

}  // namespace

void add_disk() {
  for (const std::string work : {"direct writes and `fsync`", "direct reads", "persist", "fetch"}) {
    count("disk/" + work, [work] {
      static const std::map<std::string, double> kMedians = measure_rates();
      return kMedians.at(work);
    });
  }
  target("bring 1 GiB back from the disk", "disk/fetch", Goal::speed_at_least, 0.9, "disk/direct reads");
  target("persist 1 GiB", "disk/persist", Goal::speed_at_least, 0.9, "disk/direct writes and `fsync`");

  count("cold start/milliseconds", [] {
    static const double kMeasured = milliseconds_of_cold_start();
    return kMeasured;
  });
  target("milliseconds from a cold start to a `get`, with 100,000 names on disk", "cold start/milliseconds",
         Goal::count_at_most, 1000);
}

}  // namespace tensord::bench
