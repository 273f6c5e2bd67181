#pragma once

#include <atomic>

#include "base/fail.hpp"
#include "base/time.hpp"
#include "wire/socket.hpp"

namespace tensord::detail {

struct Response {
  wire::Reply reply;
  std::vector<Fd> descriptors;

  // Throws the reply's failure, or that it is not a Result.
  template <class Result>
  Result& as() {
    auto* result = std::get_if<Result>(&reply.result);
    if (result == nullptr) raise();
    return *result;
  }
  [[noreturn]] void raise() const;
  [[nodiscard]] bool failed_with(Code code) const {
    const auto* failure = std::get_if<wire::Failure>(&reply.result);
    return failure != nullptr && failure->code == static_cast<std::uint32_t>(code);
  }
};

// A request connection, as long as it lasts.
struct Link {
  explicit Link(Fd connected);

  // One thread at a time. `id` is 0 for a request without a reply. Returns false if the link is broken.
  bool send(std::string_view frame, std::uint64_t id = 0, std::span<const int> descriptors = {});
  // The next whole reply that has arrived, if any. One thread at a time.
  std::optional<Response> next_response();
  // Whether the daemon has handled all that was sent, so that a request which goes another way overtakes nothing.
  [[nodiscard]] bool settled() const { return last_unanswered.load() == 0; }

  Fd socket;
  wire::Inbox inbox;
  // The daemon has said that it closes the link over something that it was sent.
  std::atomic<bool> refused = false;
  // The last request that was sent, or 0 once its reply has come.
  std::atomic<std::uint64_t> last_unanswered = 0;
};

std::string frame_of(const wire::Request& request);
wire::Reply decode_reply(std::string_view bytes);

// Sends a Hello on a new link and waits for the answer. Throws `unavailable` if none comes by the deadline.
wire::Welcome greet(Link& link, const wire::Hello& hello, std::span<const int> descriptors, Nanos deadline,
                    bool interruptible = true);

}  // namespace tensord::detail
