#include "load/making.hpp"

#include "base/call_context.hpp"
#include "base/fail.hpp"
#include "base/scheduler.hpp"
#include "base/text.hpp"

namespace tensord::detail {

struct Making::Entry {
  const void* task;
  std::string socket;
  std::string name;
  Entry* next;
};

namespace {

constinit thread_local Making::Entry* being_made = nullptr;

}  // namespace

Making::Making(std::string socket, std::string_view name, bool without_timeout) {
  const Scheduler* scheduler = call_context().scheduler;
  const void* task = scheduler != nullptr ? scheduler->task() : nullptr;
  for (const Entry* other = being_made; other != nullptr && without_timeout; other = other->next) {
    if (other->task != task || other->name != name || other->socket != socket) continue;
    fail(Code::invalid_argument, "making ", quote(name),
         " asks for that same name; load or make its parts under other names");
  }
  entry_ = std::make_unique<Entry>(Entry{task, std::move(socket), std::string(name), being_made});
  being_made = entry_.get();
}

// Tasks end in any order.
Making::~Making() {
  Entry** place = &being_made;
  while (*place != entry_.get()) place = &(*place)->next;
  *place = entry_->next;
}

}  // namespace tensord::detail
