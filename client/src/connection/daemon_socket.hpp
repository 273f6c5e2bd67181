#pragma once

#include <poll.h>

#include "base/fail.hpp"
#include "base/kept_fd.hpp"
#include "base/time.hpp"
#include "wire/socket.hpp"

namespace tensord::detail {

struct MappedSegment;

struct Response {
  wire::Reply reply;
  std::vector<Fd> descriptors;
  // For the descriptors that Session::map_devices() has taken, by their place.
  std::vector<std::shared_ptr<const MappedSegment>> mapped{};

  // Throws the reply's failure, or that it is not a Result.
  template <class Result>
  Result& as() {
    auto* result = std::get_if<Result>(&reply.result);
    if (result == nullptr) raise();
    return *result;
  }
  [[nodiscard]] Error error() const;
  [[noreturn]] void raise() const { throw error(); }
  [[nodiscard]] bool failed_with(Code code) const {
    const auto* failure = std::get_if<wire::Failure>(&reply.result);
    return failure != nullptr && failure->code == static_cast<std::uint32_t>(code);
  }
};

// The socket that carries requests and replies, as long as it lasts. Sending never blocks. Its two directions are
// independent: one thread may receive, or wait for a reply, while another sends.
class DaemonSocket {
 public:
  using Arrival = wire::Inbox::Arrival;

  explicit DaemonSocket(Fd connected);

  // -1 if the program has closed it.
  [[nodiscard]] int fd() const { return fd_.get(); }

  // Returns false, with nothing sent, while the socket is full. `id` is 0 for a request without a reply.
  [[nodiscard]] bool try_send(std::string_view frame, std::uint64_t id, std::span<const int> descriptors = {});
  // For a short frame. It waits here if the socket is full.
  void send(std::string_view frame, std::uint64_t id = 0);
  // Goes on with what waits, and returns whether that is all sent.
  bool flush();
  [[nodiscard]] bool has_unsent() const { return !unsent_.empty(); }
  // Has the daemon handle what is on the lifeline before the next request.
  void put_lifeline_first() { barrier_owed_ = true; }
  // Whether the daemon has handled all that was sent, so that a request which goes another way overtakes nothing.
  [[nodiscard]] bool settled() const { return last_unanswered_ == 0 && !barrier_owed_; }
  void note_reply(std::uint64_t id) {
    if (id == last_unanswered_) last_unanswered_ = 0;
  }

  // Appends the replies that have come. If it may wait, that is for at most a slice. Throws if they are malformed.
  Arrival receive(bool wait, std::vector<Response>& responses);

  // Returns when there is something to receive, or earlier.
  void await_reply(Nanos duration) const { poll(POLLIN, duration); }
  [[nodiscard]] bool has_reply() const { return poll(POLLIN, 0); }
  [[nodiscard]] bool is_connected() const { return !poll(0, 0); }

  // The reader then sees its end.
  void shut_down();
  void close() { fd_.reset(); }

  // Until the daemon has answered its Hello, nothing else is sent.
  bool greeting = false;
  // The daemon has said that it closes the socket over something that it was sent.
  bool refused = false;
  // It has been asked for its status, and has not answered since.
  bool probed = false;

 private:
  // The socket's end counts as any event.
  bool poll(short events, Nanos duration) const;

  KeptFd fd_;
  wire::Inbox inbox_;
  std::string unsent_;
  std::size_t sent_of_unsent_ = 0;
  // The last request that was sent, or 0 once its reply has come.
  std::uint64_t last_unanswered_ = 0;
  bool barrier_owed_ = false;
};

std::string frame_of(const wire::Request& request);
wire::Reply decode_reply(std::string_view bytes);

// The first frame on a socket.
std::string hello_frame(const std::string& secret, bool resume, std::size_t descriptors = 0);
// Introduces a new client and waits for the answer. Throws `unavailable` if none comes by the deadline.
wire::Welcome greet(DaemonSocket& socket, const std::string& secret, std::span<const int> descriptors, Nanos deadline);

}  // namespace tensord::detail
