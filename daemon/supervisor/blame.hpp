#pragma once

#include <functional>

#include "daemon/supervisor/supervisor.hpp"
#include "wire/messages.hpp"

// What each thread is working on is written where the next daemon can read it. So that one knows what the daemon before
// died of, and can refuse it when it comes again. A crash undoes the event that it was in, and so loses nothing.
//
// A crash is a fault, an uncaught exception or a watchdog's SIGABRT, and counts against the work of the thread that had
// it. Any other death may be nobody's fault, so it takes more of those, and in a row.
namespace tensord::daemon::blame {

struct Suspect {
  // The numbers are stored. Each comment gives the owner and the number.
  enum class Kind : std::uint64_t {
    none = 0,
    greeting = 1,               // The user; the process, or a hash of the secret that resumes.
    request = 2,                // The client; the request's id.
    one_way_on_connection = 3,  // The client; the kind of request, since it has no id.
    one_way_on_lifeline = 4,    // The client; the request's number there.
    departure = 5,              // The client.
    segment = 6,                // The pool; the size.
    probe = 7,
  };

  Kind kind = Kind::none;
  std::uint64_t owner = 0;
  std::uint64_t number = 0;

  bool operator==(const Suspect&) const = default;
};

// Reads what the daemon before has left. Call it once, before the rest, on the thread that will run the loop.
void start(Supervisor& supervisor);

// Whether it has brought the daemon down too often, in the last minutes. For the loop's thread.
bool refuses(const Suspect& suspect);
// A refused request also bars its like from that user, so that a program which tries again does no more harm.
bool refuses(const Suspect& suspect, std::uint32_t uid, const wire::Call& call);
// What the client is told.
wire::Failure refusal(std::string_view what);

// While it lives, this thread works on the suspect. They nest.
class Attempt {
 public:
  explicit Attempt(const Suspect& suspect);
  Attempt(const Attempt&) = delete;
  Attempt& operator=(const Attempt&) = delete;
  ~Attempt();

 private:
  Suspect outer_;
};

// For work whose Error nobody could be told of. That is a crash too.
void attempt_or_abort(const Suspect& suspect, const std::function<void()>& work);

}  // namespace tensord::daemon::blame
