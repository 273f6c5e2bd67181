#include "devices/import_watcher.hpp"

#include <cstdlib>
#include <system_error>
#include <thread>

#include "base/parallel.hpp"
#include "session/session.hpp"
#include "threads/fork_exclusion.hpp"

namespace tensord::detail {
namespace {

// What a callback uses may have been destroyed by then.
constinit std::atomic<bool> exiting = false;

// By the importer's secret, which a forked child does not share. Never destroyed, because the threads are detached.
std::map<std::string, std::shared_ptr<ImportWatcher>>& watchers() {
  static auto* const all = new std::map<std::string, std::shared_ptr<ImportWatcher>>;
  [[maybe_unused]] static const int registered = std::atexit([] { exiting = true; });
  return *all;
}

void start_watching(std::function<void()> body) {
  try {
    start_background_thread(std::move(body));
  } catch (const std::system_error& error) {
    fail_system("cannot start the thread that waits for imported buffers", error.code().value());
  }
}

}  // namespace

ImportWatcher::Lease::Lease(const Session& importer) {
  // Connecting may take long, so it is done without the lock, and another thread may be first.
  for (std::shared_ptr<ImportWatcher> fresh;; fresh = std::make_shared<ImportWatcher>(importer)) {
    const ForkExclusion lock;
    if (const auto found = watchers().find(importer.secret()); found != watchers().end()) {
      watcher_ = found->second;
    } else if (fresh) {
      start_watching([fresh] { fresh->run(); });
      watcher_ = watchers()[importer.secret()] = fresh;
    } else {
      continue;
    }
    ++watcher_->leases_;
    return;
  }
}

ImportWatcher::Lease::~Lease() {
  const ForkExclusion lock;
  --watcher_->leases_;
}

const std::string& ImportWatcher::Lease::secret() const { return watcher_->session_->secret(); }

void ImportWatcher::Lease::watch(std::uint64_t segment, std::function<void()> callback) const {
  const ForkExclusion lock;
  watcher_->callbacks_[segment] = std::move(callback);
}

ImportWatcher::ImportWatcher(const Session& importer)
    : importer_(importer.secret()),
      // The timeout spans a restart of the daemon.
      session_(Session::open({.socket = importer.socket(), .timeout = Seconds(5), .spin = Seconds(0)})) {}

void ImportWatcher::run() noexcept {
  std::vector<std::uint64_t> returned;
  while (true) {
    try {
      returned = session_->ask<wire::Returns>(wire::AwaitReturns{returned, awaits_any() ? kNever : kSecond}).segments;
      for (const std::uint64_t segment : returned) call_back(segment);
      if (returned.empty() && end_if_idle()) return;
    } catch (const Error&) {
      if (end_if_idle()) return;
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
    }
  }
}

// An import that failed in this process has no callback.
void ImportWatcher::call_back(std::uint64_t segment) noexcept {
  const auto entry = [&] {
    const ForkExclusion lock;
    return callbacks_.extract(segment);
  }();
  if (entry && !exiting) entry.mapped()();
}

bool ImportWatcher::awaits_any() const {
  const ForkExclusion lock;
  return !callbacks_.empty();
}

// With the daemon gone for good, nobody knows who still reads the buffers. Their callbacks are dropped, not called.
bool ImportWatcher::end_if_idle() {
  const ForkExclusion lock;
  if (!session_->lost() && (leases_ > 0 || !callbacks_.empty())) return false;
  watchers().erase(importer_);
  return true;
}

}  // namespace tensord::detail
