#include "session/session.hpp"

#include <algorithm>

#include "base/random.hpp"
#include "buffers/placement.hpp"
#include "connection/locate.hpp"
#include "session/fork.hpp"
#include "wire/limits.hpp"

namespace tensord::detail {

void fail_without_descriptors() {
  fail(Code::out_of_memory, "cannot receive a descriptor: this process or the daemon is out of them; raise ulimit -n");
}

std::shared_ptr<Session> Session::open(const ConnectOptions& options) {
  std::shared_ptr<Session> session;
  const Nanos spin = std::min(from_seconds(options.spin.count()), 10 * kMillisecond);
  reach_daemon(
      options.socket, from_seconds(options.timeout.count()), [&](Fd socket, const std::string& path, Nanos deadline) {
        const std::string secret = random_token();
        const Fd ledger = sealed_memfd("tensord-ledger", shared::kLedgerBytes);
        MappedFile mapped(ledger.get(), 0, shared::kLedgerBytes, MappedFile::Access::write);
        auto daemon = std::make_shared<DaemonSocket>(std::move(socket));
        NewLifeline lifeline;
        const std::array descriptors{lifeline.daemon_end(), ledger.get()};
        wire::Welcome welcome = greet(*daemon, secret, descriptors, deadline);

        const ForkExclusion no_fork;
        auto connection = std::make_shared<Connection>(
            Address{path, secret, spin},
            Line::Parts{KeptFd(lifeline.take()), make_presence(ledger), std::move(daemon), std::move(welcome.features)},
            mapped);
        session.reset(new Session(std::move(connection), std::move(mapped), std::move(welcome.pools)));
        enrol_for_forks(session.get());
      });
  return session;
}

Session::Session(std::shared_ptr<Connection> connection, MappedFile ledger, std::vector<wire::Pool> pools)
    : connection_(std::move(connection)), ledger_(std::move(ledger)) {
  set_pools(std::move(pools));
}

void Session::set_pools(std::vector<wire::Pool> pools) {
  if (pools.size() > shared::kMaxPools) pools.resize(shared::kMaxPools);
  if (!lists_of_pools_.empty() && pools == lists_of_pools_.front()) return;
  pools_ = &lists_of_pools_.emplace_front(std::move(pools));
  default_pool_ = preferred_pool(lists_of_pools_.front(), Memory::shm);
}

void Session::adopt_restart() {
  if (!connection_->has_resumed()) return;
  const std::lock_guard lock(mutex_);
  if (std::optional<std::vector<wire::Pool>> pools = connection_->take_resumption()) set_pools(std::move(*pools));
  // The daemon no longer knows of these, and so would not say when they are retired.
  mappings_.forget_unused();
}

bool Session::outdates(const std::vector<wire::Pool>& seen, const Error& failure) {
  if (found_lost()) return true;
  // The library refuses a pool that it does not know without asking.
  if (failure.code() == Code::not_found || failure.code() == Code::unsupported) call(wire::GetStatus{});
  return &seen != &pools();
}

Session::~Session() {
  const ForkExclusion no_fork;
  withdraw_from_forks(this);
  connection_->hang_up();
}

void Session::close() noexcept {
  const auto self = shared_from_this();
  close_ends();
  connection_->abort_calls();
  tidy(true);
  Garbage cached;
  const std::lock_guard lock(mutex_);
  closed_ = true;
  cached = cache_.remove_if([](const PoolStorage&) { return true; });
  for (const auto& storage : cached) {
    give_back(storage->hold());
    forget(storage.get());
    storage->unmap();
  }
  mappings_.forget_unused();
  connection_->signal_release();
  end_if_unused();
}

void Session::end_if_unused() noexcept {
  if (!closed_ || in_use_ > 0) return;
  ended_ = true;
  connection_->hang_up();
  mappings_ = {};
}

Response Session::call(wire::Call call, std::span<const int> descriptors) {
  tidy(false);
  Response response = connection_->call(std::move(call), descriptors);
  adopt_restart();
  const auto of_unknown_pool = [this](const wire::Attachment& attachment) { return attachment.pool >= pools().size(); };
  if (std::ranges::any_of(response.reply.attachments, of_unknown_pool)) {
    // A child that was forked during a restart has its parent's list, and only a Welcome brings another.
    connection_->break_socket();
    connection_->call(wire::GetStatus{});
    adopt_restart();
  }
  if (!response.reply.retired.empty()) {
    const std::lock_guard lock(mutex_);
    forget_segments(response.reply.retired);
  }
  return response;
}

}  // namespace tensord::detail
