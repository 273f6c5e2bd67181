#pragma once

#include <poll.h>

#include "support/tensors.hpp"

namespace tensord::test {

inline constexpr std::int64_t kFrame = 512 * 1024;  // Elements, for 2 MiB.

inline Tensor numbered(const Client& client, std::int32_t number, std::int64_t elements = 4) {
  return count_up(client.empty({elements}, DType::int32), number);
}

// A bundle of more buffers than a loan can name, so that it goes through the daemon.
inline Bundle parcel(const Client& client, std::int32_t number) {
  std::vector<Bundle::Entry> entries;
  for (char key = 'a'; key <= 'z'; ++key) entries.emplace_back(std::string(1, key), numbered(client, number));
  Bundle bundle(std::move(entries));
  // Buffers that the daemon has had are not merged into one.
  std::ignore = client.claim(client.share(bundle));
  return bundle;
}

// The number that the tensor counts up from, or -1 if it does not.
inline std::int32_t number_of(const Tensor& tensor) {
  const auto values = tensor.values<std::int32_t>();
  for (std::size_t index = 0; index < values.size(); ++index) {
    if (values[index] != values[0] + static_cast<std::int32_t>(index)) return -1;
  }
  return values[0];
}
inline std::int32_t number_of(const Message& message) { return number_of(message.tensor()); }

inline Ints drain(const Receiver& rx) {
  Ints numbers;
  while (const Message message = rx.try_recv()) numbers.push_back(number_of(message));
  return numbers;
}

inline bool readable(int descriptor, int milliseconds = 0) {
  pollfd wanted{.fd = descriptor, .events = POLLIN};
  return ::poll(&wanted, 1, milliseconds) == 1;
}

class Channel : public testing::Test {
 protected:
  explicit Channel(const std::string& config = pool_config("256MiB")) : daemon(config) {}

  // Other buffers are written meanwhile, so that a buffer that has been reused too early shows.
  void churn(std::int64_t elements = 4) const {
    std::vector<Tensor> tensors;
    for (int index = 0; index < 64; ++index) tensors.push_back(numbered(client, 1'000'000, elements));
  }
  [[nodiscard]] bool has_ends(std::size_t senders, std::size_t receivers, std::string_view name = "c") const {
    return eventually([&] {
      for (const ChannelInfo& channel : client.channels()) {
        if (channel.name == name) return channel.senders.size() == senders && channel.receivers.size() == receivers;
      }
      return senders + receivers == 0;
    });
  }

  Daemon daemon;
  Client client = daemon.connect();
  Client other = daemon.connect();
};

}  // namespace tensord::test
