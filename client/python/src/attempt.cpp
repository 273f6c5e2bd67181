#include "attempt.hpp"

#include <nanobind/stl/vector.h>
#include <sys/mman.h>

#include "base/fail.hpp"
#include "base/sizes.hpp"
#include "connection/time_limit.hpp"
#include "gil.hpp"
#include "threads/fork_exclusion.hpp"

namespace tensord::python {
namespace {

// Room for a GPU's driver. Only what is touched takes memory.
constexpr std::uint64_t kStackBytes = kMiB;
constexpr std::size_t kMostSpareStacks = 16;

// It is no Error, so that nothing in the library takes it for the daemon's answer.
struct Cancelled {};

// The GIL guards it.
std::vector<MappedFile>& spare_stacks() {
  static auto* const stacks = new std::vector<MappedFile>;
  return *stacks;
}

MappedFile take_stack() {
  if (spare_stacks().empty()) {
    MappedFile stack = MappedFile::zeros(kStackBytes);
    if (::mprotect(stack.data(), page_size(), PROT_NONE) != 0) fail_errno("cannot make a stack for an async call");
    return stack;
  }
  MappedFile stack = std::move(spare_stacks().back());
  spare_stacks().pop_back();
  return stack;
}

}  // namespace

Attempt::Attempt(Work work) : work_(std::move(work)), fork_depth_(detail::fork_depth) { context_.scheduler = this; }

Attempt::~Attempt() { cancel(); }

nb::object Attempt::step(const PyWakeQueue& wake_queue, double timeout) {
  if (done_) return nb::none();
  if (stack_.data() == nullptr) {
    queue = wake_queue.queue;
    if (const Nanos limit = from_seconds(timeout); limit > 0) context_.limit = {limit, detail::kGrace};
    stack_ = take_stack();
    ::getcontext(&own_);
    own_.uc_stack = {.ss_sp = stack_.data(), .ss_size = stack_.size()};
    own_.uc_link = &caller_;
    ::makecontext(&own_, run, 0);
  } else if (fork_depth_ != detail::fork_depth) {
    fail(Code::closed, "the call stayed with the parent of a fork; make it again");
  }
  resume();
  if (done_) return nb::none();
  return nb::make_tuple(sleeper_, descriptor_, to_seconds(time_until(deadline_, monotonic_now())));
}

void Attempt::run() noexcept {
  auto& self = static_cast<Attempt&>(*call_context().scheduler);
  try {
    self.finish_ = self.work_();
  } catch (...) {
    self.failure_ = std::current_exception();
  }
  self.done_ = true;
}

void Attempt::resume() noexcept {
  {
    const WithoutGil released;
    CallContext* outer = std::exchange(thread_contexts.of_fiber, &context_);
    ::swapcontext(&caller_, &own_);
    thread_contexts.of_fiber = outer;
  }
  if (!done_) return;
  MappedFile stack = std::move(stack_);
  if (spare_stacks().size() < kMostSpareStacks) spare_stacks().push_back(std::move(stack));
}

void Attempt::sleep(SleeperId sleeper, int descriptor, Nanos deadline) {
  sleeper_ = sleeper;
  descriptor_ = descriptor;
  deadline_ = deadline;
  if (!cancelled_) ::swapcontext(&own_, &caller_);
  if (cancelled_) throw Cancelled();  // NOLINT(hicpp-exception-baseclass)
}

nb::object Attempt::result() {
  if (failure_) std::rethrow_exception(failure_);
  return std::exchange(finish_, nullptr)();
}

void Attempt::cancel() noexcept {
  cancelled_ = true;
  // In the child of a fork, the call is still the parent's.
  if (stack_.data() != nullptr && fork_depth_ == detail::fork_depth) resume();
  done_ = true;
  // A traceback may keep this object for long.
  finish_ = nullptr;
  work_ = nullptr;
}

void bind_attempt(nb::module_& module) {
  nb::class_<PyWakeQueue>(module, "_WakeQueue")
      .def(nb::init<>())
      .def("open", [](const PyWakeQueue& self) { return self.queue->open(); })
      .def("close", [](const PyWakeQueue& self) { self.queue->close(); })
      .def("take", [](const PyWakeQueue& self) { return self.queue->take(); });
  nb::class_<Attempt>(module, "_Attempt")
      .def("step", &Attempt::step)
      .def("result", &Attempt::result)
      .def("cancel", &Attempt::cancel);
}

}  // namespace tensord::python
