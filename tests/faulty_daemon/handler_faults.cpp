// Bugs in the daemon's handlers, each set off by a name that begins with "fault/", or by one size of segment.

#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <map>

#include "base/fail.hpp"
#include "broker/broker.hpp"

namespace tensord::test {

using broker::Broker;
using broker::ClientId;

// The linker knows C++ functions by their mangled names, and takes a member's object as its first argument.
#define WRAP(result, name, symbol, ...)                   \
  result real_##name(__VA_ARGS__) asm("__real_" #symbol); \
  result faulty_##name(__VA_ARGS__) asm("__wrap_" #symbol)

WRAP(void, check_name, _ZN7tensord4wire10check_nameESt17basic_string_viewIcSt11char_traitsIcEE, std::string_view);
WRAP(void, handle, _ZN7tensord6broker6Broker6handleEmNS_4wire7RequestEm, Broker&, ClientId, wire::Request, Nanos);
WRAP(void, remove_client, _ZN7tensord6broker6Broker13remove_clientEmm, Broker&, ClientId, Nanos);
WRAP(wire::Welcome, welcome, _ZNK7tensord6broker6Broker7welcomeEm, const Broker&, ClientId);
WRAP(int, fallocate, fallocate, int, int, off_t, off_t);

namespace {

unsigned names_in_this_request = 0;

}  // namespace

// The broker calls it whenever it serves a Put, a Get or a Remove.
void faulty_check_name(std::string_view name) {
  if (name == "fault/abort") std::abort();
  if (name == "fault/segv") ::raise(SIGSEGV);
  if (name == "fault/kill") ::raise(SIGKILL);
  if (name == "fault/throw") static_cast<void>(std::map<int, int>().at(0));
  while (name == "fault/hang") ::pause();
  // In a Get that a Put has woken.
  if (name == "fault/woken" && ++names_in_this_request == 2) std::abort();
  real_check_name(name);
}

void faulty_handle(Broker& broker, ClientId client, wire::Request request, Nanos now) {
  names_in_this_request = 0;
  const auto* resign = std::get_if<wire::Resign>(&request.call);
  if (resign != nullptr && resign->name == "fault/resign") std::abort();
  if (resign != nullptr && resign->name == "fault/resign with an error") fail(Code::system, "a fault");
  real_handle(broker, client, std::move(request), now);
}

wire::Welcome faulty_welcome(const Broker& broker, ClientId client) {
  if (broker.state().clients.at(client).peer.command == "fault/hello") std::abort();
  return real_welcome(broker, client);
}

void faulty_remove_client(Broker& broker, ClientId client, Nanos now) {
  if (broker.state().clients.at(client).making.contains("fault/departure")) std::abort();
  real_remove_client(broker, client, now);
}

// On a worker, in a pool without huge pages.
int faulty_fallocate(int file, int mode, off_t offset, off_t size) {
  if (mode == 0 && size == 7 * kMiB) std::abort();
  return real_fallocate(file, mode, offset, size);
}

}  // namespace tensord::test
