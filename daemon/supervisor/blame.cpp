#include "daemon/supervisor/blame.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>

#include "base/mapped_file.hpp"
#include "base/sizes.hpp"
#include "daemon/common/log.hpp"
#include "wire/codec.hpp"
#include "wire/failure.hpp"

namespace tensord::daemon::blame {
namespace {

constexpr std::uint64_t kMostCrashes = 2;
constexpr std::uint64_t kMostKills = 4;
// The cause may be gone by then: another value under the name, or another program.
constexpr Nanos kMinutesRemembered = 5;

// What one thread is working on.
struct alignas(64) ThreadSlot {
  Suspect suspect;
  std::uint64_t crashed;
};

// A suspect over which a daemon has died.
struct Entry {
  Suspect suspect;
  std::uint64_t crashes;
  std::uint64_t kills;
  std::uint64_t fingerprint;
  Nanos until;

  [[nodiscard]] bool is_refused() const { return crashes >= kMostCrashes || kills >= kMostKills; }
};

// The stored file, which begins as zeros. A daemon that finds another format starts it anew.
struct Page {
  static constexpr std::uint64_t kFormat = 1;

  std::uint64_t format;
  std::uint64_t crashed;
  std::array<ThreadSlot, 16> slots;  // The loop's, the driver's, and one for each worker.
  std::array<Entry, 64> entries;
};
constexpr std::uint64_t kPageBytes = 8 * kKiB;
static_assert(sizeof(Page) <= kPageBytes);

// Never unmapped, since a signal may come at any time.
Page* page = nullptr;
bool has_entries = false;
thread_local ThreadSlot* own_slot = nullptr;
std::array<struct sigaction, NSIG> earlier_actions;

ThreadSlot& slot_of_this_thread() {
  static std::atomic<std::size_t> taken = 0;
  if (own_slot == nullptr) own_slot = &page->slots.at(taken++);
  return *own_slot;
}

void on_crash(int signal, siginfo_t* info, void* /*context*/) {
  if (own_slot != nullptr) own_slot->crashed = 1;
  page->crashed = 1;
  ::sigaction(signal, &earlier_actions[signal], nullptr);
  // A fault comes again by itself, and then shows its address.
  if (info->si_code <= 0 || signal == SIGTRAP) ::raise(signal);
}

void catch_crashes() {
  // For a stack that has overflowed, unless a sanitizer has seen to that.
  static std::array<char, 64 * kKiB> spare;
  stack_t stack{};
  if (::sigaltstack(nullptr, &stack) == 0 && (stack.ss_flags & SS_DISABLE) != 0) {
    stack = {.ss_sp = spare.data(), .ss_size = spare.size()};
    ::sigaltstack(&stack, nullptr);
  }
  struct sigaction action {};
  action.sa_sigaction = on_crash;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  for (const int signal : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGABRT})
    ::sigaction(signal, &action, &earlier_actions.at(signal));
}

Entry* find_entry(const Suspect& suspect) {
  const auto found = std::ranges::find(page->entries, suspect, &Entry::suspect);
  return found != page->entries.end() ? &*found : nullptr;
}

std::string describe(const Suspect& suspect) {
  switch (suspect.kind) {
    case Suspect::Kind::greeting: return cat("a Hello of user ", suspect.owner);
    case Suspect::Kind::request: return cat("request ", suspect.number, " of client ", suspect.owner);
    case Suspect::Kind::departure: return cat("the end of client ", suspect.owner);
    case Suspect::Kind::segment: return cat("a new segment of ", format_bytes(suspect.number));
    case Suspect::Kind::probe: return "starting a driver";
    default: return cat("a one-way request of client ", suspect.owner);
  }
}

void count_death(const Suspect& suspect, bool crashed) {
  Entry* entry = find_entry(suspect);
  if (entry == nullptr) {
    entry = &*std::ranges::min_element(page->entries, {}, &Entry::until);
    *entry = {suspect};
  }
  ++(crashed ? entry->crashes : entry->kills);
  entry->until = monotonic_now() + kMinutesRemembered * 60 * kSecond;
  if (!crashed && !entry->is_refused()) return;
  log::at(log::Level::error, "the daemon before died over ", describe(suspect),
          entry->is_refused() ? ", and not for the first time; that is refused now" : "");
}

// Several threads may have crashed over the same.
void judge_last_death() {
  const bool crashed = std::exchange(page->crashed, 0) != 0;
  const auto slots = std::exchange(page->slots, {});
  const auto culprit =
      std::ranges::find_if(slots, [&](const ThreadSlot& slot) { return !crashed || slot.crashed != 0; });
  if (culprit != slots.end() && culprit->suspect.kind != Suspect::Kind::none) count_death(culprit->suspect, crashed);
}

// Returns whether any is left.
bool forget_old_entries() {
  const Nanos now = monotonic_now();
  has_entries = false;
  for (Entry& entry : page->entries) {
    if (entry.until > now) has_entries = true;
    if (entry.until <= now) entry = {};
  }
  return has_entries;
}

// The same for one user's requests that ask the same. It is 0 for those that name a hold or an end of their client.
std::uint64_t fingerprint_of(std::uint32_t uid, wire::Call call) {
  const auto generalise = [](auto& message) {
    if constexpr (requires { message.timeout; }) message.timeout = 0;
    if constexpr (requires { message.value.holds; }) message.value.holds.clear();
    if constexpr (requires { message.hold; }) return false;
    if constexpr (requires { message.holds; }) return false;
    return !requires { message.end; };
  };
  if (!std::visit(generalise, call)) return 0;
  return std::hash<std::string>()(wire::encode(wire::Request{.id = uid, .call = std::move(call)})) | 1;
}

}  // namespace

void start(Supervisor& supervisor) {
  Fd file = supervisor.take(Kept::blame);
  if (!file || !is_sealed_memfd(file.get(), kPageBytes)) {
    if (file) supervisor.forget(Kept::blame, 0);
    file = sealed_memfd("tensord-blame", kPageBytes);
    supervisor.keep(Kept::blame, 0, file.get());
  }
  static const auto* const mapping = new MappedFile(file.get(), 0, kPageBytes, MappedFile::Access::write);
  page = reinterpret_cast<Page*>(mapping->data());
  if (page->format != Page::kFormat) *page = {Page::kFormat};
  judge_last_death();
  forget_old_entries();
  slot_of_this_thread();
  catch_crashes();
}

bool refuses(const Suspect& suspect) {
  if (!has_entries || !forget_old_entries()) return false;
  const Entry* entry = find_entry(suspect);
  return entry != nullptr && entry->is_refused();
}

bool refuses(const Suspect& suspect, std::uint32_t uid, const wire::Call& call) {
  if (!has_entries) return false;
  const bool refused = refuses(suspect);
  if (suspect.kind != Suspect::Kind::request || std::ranges::none_of(page->entries, &Entry::is_refused)) return refused;
  const std::uint64_t fingerprint = fingerprint_of(uid, call);
  if (refused) find_entry(suspect)->fingerprint = fingerprint;
  return refused || (fingerprint != 0 && std::ranges::count(page->entries, fingerprint, &Entry::fingerprint) != 0);
}

wire::Failure refusal(std::string_view what) {
  return wire::failure_of(Code::system,
                          cat(what, " has crashed the daemon twice, and is refused for ", kMinutesRemembered,
                              " minutes. Nothing is lost. This is a bug in tensord; report it with the "
                              "daemon's log"));
}

Attempt::Attempt(const Suspect& suspect) : outer_(std::exchange(slot_of_this_thread().suspect, suspect)) {
  std::atomic_signal_fence(std::memory_order_seq_cst);
}

Attempt::~Attempt() {
  std::atomic_signal_fence(std::memory_order_seq_cst);
  const Suspect done = std::exchange(own_slot->suspect, outer_);
  if (own_slot != page->slots.data() || !has_entries) return;
  // Its crashes still count, since a call that waits is served more than once.
  if (Entry* entry = find_entry(done); entry != nullptr && !entry->is_refused()) entry->kills = 0;
}

void attempt_or_abort(const Suspect& suspect, const std::function<void()>& work) {
  const Attempt attempt(suspect);
  try {
    work();
  } catch (const Error& error) {
    log::at(log::Level::error, error.what());
    std::abort();
  }
}

}  // namespace tensord::daemon::blame
