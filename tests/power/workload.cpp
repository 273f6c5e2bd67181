// The guest's part of scripts/test-power-cuts: `power_workload SOCKET LOG SEED [check]`. It checks the daemon's names
// against the log of the earlier boots, and then changes them until the power is cut. The log is on the host. It has a
// line before each change, and one after the daemon has acknowledged it.

#include <fcntl.h>
#include <tensord/tensord.hpp>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <iostream>
#include <random>
#include <thread>

#include "base/fail.hpp"
#include "base/fd.hpp"
#include "base/sizes.hpp"

namespace tensord::test {
namespace {

constexpr unsigned kThreads = 2;
constexpr unsigned kNamesOfEach = 12;

enum Kind : char { kMissing = 'm', kPlain = 'n', kEvictable = 'e', kPersistent = 'p' };

// Its number decides its bytes.
struct Version {
  char kind = kMissing;
  std::uint64_t number = 0;
};

std::string bytes_of(std::uint64_t number) {
  std::string bytes(number % 4 == 0 ? number % 5000 + 1 : number % (700 * kKiB) + 1, static_cast<char>(number));
  for (std::size_t at = 0; at + sizeof number <= bytes.size(); at += 512) {
    const std::uint64_t word = number + at;
    std::memcpy(&bytes[at], &word, sizeof word);
  }
  return bytes;
}

class Log {
 public:
  explicit Log(const std::string& path) : file_(::open(path.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC)) {
    std::ifstream lines(path);
    std::string word;
    std::string name;
    for (Version version; lines >> word >> name >> version.kind >> version.number;) {
      std::vector<Version>& versions = possible.try_emplace(name, 1).first->second;
      if (word == "done") versions.clear();
      versions.push_back(version);
    }
  }

  void write(std::string_view word, const std::string& name, Version version) const {
    const std::string line = cat(word, " ", name, " ", std::string(1, version.kind), " ", version.number, "\n");
    if (std::cmp_not_equal(::write(file_.get(), line.data(), line.size()), line.size())) fail_errno("cannot log");
  }

  // What each name may have been when the power went.
  std::map<std::string, std::vector<Version>> possible;

 private:
  Fd file_;
};

void check(const Client& client, const Log& log) {
  std::map<char, int> found;
  for (const auto& [name, versions] : log.possible) {
    const std::optional<Value> value = client.get_many({name}).at(0);
    const auto is_it = [&](const Version& version) {
      if (!value) return version.kind != kPersistent;
      const Tensor tensor = value->tensor();
      return (version.kind == kPersistent || version.kind == kEvictable) &&
             bytes_of(version.number) == std::string_view(static_cast<const char*>(tensor.raw_data()), tensor.nbytes());
    };
    const auto match = std::ranges::find_if(versions, is_it);
    if (match == versions.end()) fail(Code::system, name, value ? " has a wrong or an old value" : " is lost");
    log.write("done", name, value ? *match : Version());
    ++found[value ? match->kind : static_cast<char>(kMissing)];
  }
  std::cout << "checked: " << found[kPersistent] << " persistent, " << found[kEvictable] << " evictable, "
            << found[kMissing] << " rightly missing\n"
            << std::flush;
}

[[noreturn]] void change_for_ever(const Client& client, const Log& log, unsigned thread, std::uint64_t seed) {
  for (std::mt19937_64 random(seed * kThreads + thread);;) {
    const std::string name = cat(thread, "/", random() % kNamesOfEach);
    const Version version{"mneeeeeppp"[random() % 10], random()};
    const std::string bytes = bytes_of(version.number);
    log.write("begun", name, version);
    if (version.kind == kMissing) {
      client.remove_many({name});
    } else {
      client.put(name, wrap(bytes.data(), {static_cast<std::int64_t>(bytes.size())}, DType::uint8),
                 {.placement = {.timeout = kForever}, .evictable = version.kind == kEvictable},
                 Persist{version.kind == kPersistent});
    }
    log.write("done", name, version);
  }
}

}  // namespace
}  // namespace tensord::test

int main(int argc, char** argv) {
  using namespace tensord;
  const std::vector<std::string> words(argv, argv + argc);
  const Client client = connect({.socket = words.at(1), .timeout = Seconds(60)});
  const test::Log log(words.at(2));
  test::check(client, log);
  if (words.size() > 4) return 0;
  std::vector<std::jthread> threads;
  for (unsigned thread = 0; thread < test::kThreads; ++thread)
    threads.emplace_back([&, thread] { test::change_for_ever(client, log, thread, std::stoull(words.at(3))); });
}
