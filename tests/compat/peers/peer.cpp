// A client for tests/compat/peer.py to drive, which describes the commands. It uses only the first release's API.

#include <sys/wait.h>
#include <unistd.h>

#include <tensord/tensord.hpp>

#include <iostream>
#include <iterator>
#include <numeric>
#include <sstream>

namespace {

using namespace tensord;
using Words = std::vector<std::string>;

constexpr Seconds kPatience{60};

template <class... Fields>
std::string join(const Fields&... fields) {
  std::ostringstream text;
  ((text << ' ' << fields), ...);
  return text.str().substr(1);
}

std::uint64_t digest(const Tensor& tensor) {
  const std::int64_t* words = tensor.data<std::int64_t>();
  const std::int64_t step = tensor.strides()[0] / 8;
  const std::int64_t count = tensor.shape()[0];
  std::uint64_t sum = 0;
  for (std::int64_t at = 0; at < count; ++at) sum += static_cast<std::uint64_t>(words[at * step]) * (at + 1);
  return sum;
}

std::string describe(const Value& value) {
  const auto seed = value.meta().find("seed");
  return join(value.revision(), seed == value.meta().end() ? "-" : seed->second,
              value.is_bundle() ? join(digest(value["all"]), digest(value["back"])) : join(digest(value.tensor())));
}

class Peer {
 public:
  explicit Peer(const std::string& socket) : client_(connect({.socket = socket})) {}

  std::string obey(const Words& words) {
    const std::string& command = words.at(0);
    const std::string name = words.size() > 1 ? words[1] : "";
    if (command == "put") return join(client_.put(name, value(words), {.meta = meta(words)}));
    if (command == "get") return take(client_.get(name));
    if (command == "make")
      return take(client_.get_or_put(name, [&] { return value(words); }, {.put = {.meta = meta(words)}}));
    if (command == "load") return take(client_.load(name, words.at(2)));
    if (command == "share") return client_.share(last_, {.claims = 2});
    if (command == "claim") return take(client_.claim(name));
    if (command == "kept") return describe(held_);
    if (command == "add") return add(name);
    if (command == "send") return join(sender_.send(value(words), {.meta = meta(words), .timeout = kPatience}));
    if (command == "forward") return join(sender_.send(last_, {.meta = last_.meta(), .timeout = kPatience}));
    if (command == "recv") return take(receiver_.recv(kPatience));
    if (command == "request") return take(sender_.request(value(words), {.meta = meta(words), .timeout = kPatience}));
    if (command == "reply") return join(message_.reply(value(words), {.meta = meta(words)}));
    if (command == "report") return report(name);
    if (command == "remove") {
      client_.remove(name);
    } else if (command == "keep") {
      held_ = last_;
    } else if (command == "forked") {
      in_child(name);
    } else if (command == "counter") {
      client_.put(name, client_.zeros({1}, DType::int64), {.writable = true});
    } else if (command == "sender") {
      sender_ = client_.sender(name, {.min_receivers = 1});
    } else if (command == "receiver") {
      receiver_ = client_.receiver(name, {.depth = 5});
    } else {
      std::abort();
    }
    return "ok";
  }

 private:
  // The seed and the count end a command.
  static std::int64_t seed(const Words& words) { return std::stoll(words.at(words.size() - 2)); }
  static Meta meta(const Words& words) { return seed(words) % 2 == 0 ? Meta{} : Meta{{"seed", join(seed(words))}}; }

  [[nodiscard]] Value value(const Words& words) const {
    const Tensor tensor = client_.empty({std::stoll(words.back())}, DType::int64);
    std::iota(tensor.mutable_data<std::int64_t>(), tensor.mutable_data<std::int64_t>() + tensor.size(),
              seed(words) * 1'000'003);
    if (seed(words) % 2 == 0) return tensor;
    return Bundle{{"all", tensor}, {"back", tensor.slice(0, {}, {}, -2)}};
  }

  std::string take(Value value) {
    message_.close();
    return describe(last_ = std::move(value));
  }
  std::string take(Message message) {
    message_ = std::move(message);
    return describe(last_ = message_.value());
  }

  [[nodiscard]] std::string add(const std::string& name) const {
    const WriteGuard guard = client_.get(name, {.writable = true}).tensor().write(kPatience);
    return join(++*guard.data<std::int64_t>());
  }

  void in_child(const std::string& name) const {
    if (::fork() == 0) {
      std::cout << join(describe(held_), describe(client_.get(name))) << '\n' << std::flush;
      ::_exit(0);
    }
    if (int status = 0; ::wait(&status) < 0 || status != 0) std::abort();
  }

  [[nodiscard]] std::string report(const std::string& name) const {
    const Status status = client_.status();
    const PoolInfo pool = client_.pools().at(0);
    const NameInfo info = client_.info(name);
    const ChannelInfo channel = client_.channels().at(0);
    return join(status.pid, status.names, pool.name, pool.capacity_bytes, info.revision, info.shape.at(0), channel.name,
                channel.receivers.at(0).depth);
  }

  Client client_;
  Sender sender_;
  Receiver receiver_;
  Message message_;
  Value last_;
  Value held_;
};

}  // namespace

int main(int /*argc*/, char** argv) {
  Peer peer(argv[1]);
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream words(line);
    try {
      line = peer.obey({std::istream_iterator<std::string>(words), {}});
    } catch (const Error& error) {
      line = join("error", to_string(error.code()), ":", error.what());
    }
    std::cout << line << '\n' << std::flush;
  }
}
