#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <optional>
#include <string_view>

// The mailbox: a part of the ledger through which a request and its reply pass with no system call, while the daemon is
// polling. This header is its specification, for version 1 of the protocol. A client need not use it.
//
// It holds one encoded Request or Reply, without a length in front and without descriptors. A posted request counts as
// sent on the client's connection, before whatever the daemon has not yet handled there. If its reply does not come
// back here it comes on that connection, and if that breaks, the request is sent again like any other.
//
// The daemon copies the bytes once and then checks them. Each of its steps is one attempt, so no client can stall it.
namespace tensord::shared {

class alignas(128) Mailbox {
 public:
  static constexpr std::size_t kBytes = 2936;
  using Copy = std::array<char, kBytes>;

  // The client's steps, one thread at a time.
  [[nodiscard]] bool is_open() const { return (word_.load() & (kOpen | kPosted)) == kOpen; }
  // Returns false if the request must go on the connection instead.
  [[nodiscard]] bool post(std::string_view request) {
    std::uint32_t seen = word_.load();
    if ((seen & (kOpen | kPosted)) != kOpen || !fill(request)) return false;
    return word_.compare_exchange_strong(seen, kOpen | kPosted | kAwaited);
  }
  [[nodiscard]] bool is_posted() const { return (word_.load() & kPosted) != 0; }
  // Ends the wait. Without a reply now, it comes on the connection.
  [[nodiscard]] std::optional<std::string_view> collect(Copy& copy) {
    if ((word_.load() & kAnswered) == 0 && (word_.fetch_and(~kAwaited) & kAnswered) == 0) return std::nullopt;
    return contents(copy);
  }

  // The daemon's steps. It looks once more after close(), and follows each take() with answer() or pass().
  void reset() { word_.store(0); }
  void open() { word_.fetch_or(kOpen); }
  void close() { word_.fetch_and(~kOpen); }
  [[nodiscard]] std::optional<std::string_view> take(Copy& copy) const {
    return is_posted() ? std::optional(contents(copy)) : std::nullopt;
  }
  // Returns false if the reply must go on the connection instead.
  [[nodiscard]] bool answer(std::string_view reply) {
    std::uint32_t seen = word_.load();
    return (seen & kAwaited) != 0 && fill(reply) && word_.compare_exchange_strong(seen, (seen & kOpen) | kAnswered);
  }
  void pass() { word_.fetch_and(kOpen); }

 private:
  static constexpr std::uint32_t kOpen = 1;      // The daemon will look here again before it sleeps.
  static constexpr std::uint32_t kPosted = 2;    // The bytes are a request, and only the daemon may change them.
  static constexpr std::uint32_t kAwaited = 4;   // The client is polling for the reply.
  static constexpr std::uint32_t kAnswered = 8;  // The bytes are that reply.

  bool fill(std::string_view message) {
    if (message.size() > kBytes) return false;
    message.copy(bytes_.data(), kBytes);
    length_.store(message.size(), std::memory_order_relaxed);
    return true;
  }
  std::string_view contents(Copy& copy) const {
    const std::size_t length = std::min<std::size_t>(length_.load(std::memory_order_relaxed), kBytes);
    return {copy.data(), std::string_view(bytes_.data(), length).copy(copy.data(), kBytes)};
  }

  std::atomic<std::uint32_t> word_;  // Sequentially consistent. It orders the rest.
  std::atomic<std::uint32_t> length_;
  Copy bytes_;
};

}  // namespace tensord::shared
