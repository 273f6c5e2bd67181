#include "daemon/server.hpp"

#include <algorithm>

#include "base/parallel.hpp"
#include "base/text.hpp"
#include "daemon/common/log.hpp"
#include "wire/failure.hpp"
#include "wire/request_traits.hpp"

namespace tensord::daemon {
namespace {

// Two at least, so that freeing one segment never holds up committing another.
unsigned worker_count() { return std::clamp(usable_cores(), 2U, 8U); }

// Keeps some for the daemon's own files and for descriptors in transit.
std::uint64_t descriptor_budget(std::size_t pools, const Supervisor& supervisor) {
  const std::uint64_t own = raise_descriptor_limit();
  const std::uint64_t limit = supervisor.has_store() ? std::min(own, supervisor.capacity()) : own;
  const std::uint64_t kept = 48 + pools + limit / 16;
  if (limit <= kept + 8) {
    fail(Code::out_of_memory, limit == own ? "ulimit -n" : "FileDescriptorStoreMax", " is ", limit,
         ", too low for the daemon; raise it");
  }
  return limit - kept;
}

broker::Settings settings_for(const Config& config, const std::vector<Pool>& pools, const Supervisor& supervisor,
                              std::optional<blame::Attempt>& woken) {
  broker::Settings settings{.daemon_uid = ::geteuid(),
                            .linger = static_cast<Nanos>(config.linger.count()),
                            .descriptors = descriptor_budget(pools.size(), supervisor),
                            .limits = config.limits};
  for (const Pool& pool : pools) {
    settings.pools.push_back(pool.config());
    settings.control_tables.push_back(pool.cells());
  }
  settings.on_woken = [&woken](const broker::Call* call) {
    woken.reset();
    if (call != nullptr) woken.emplace(blame::Suspect{blame::Suspect::Kind::request, call->client, call->id});
  };
  return settings;
}

blame::Suspect suspect_in(const Connection& connection, const wire::Request& request) {
  using Kind = blame::Suspect::Kind;
  if (connection.client == 0) {
    // A new client tries again with another secret.
    const auto* hello = std::get_if<wire::Hello>(&request.call);
    return {Kind::greeting, connection.peer.uid,
            hello != nullptr && hello->resume ? std::hash<std::string>()(hello->secret) : connection.peer.pid};
  }
  if (has_reply(request.call)) return {Kind::request, connection.client, request.id};
  return {Kind::one_way, connection.client, request.call.index()};
}

// About how much of the daemon's memory, outside the segments, a record takes.
std::uint64_t growth(const broker::Record& record) {
  if (const auto* set = std::get_if<broker::NameSet>(&record)) return stored_size(set->entry.value, set->name.size());
  if (const auto* added = std::get_if<broker::TicketAdded>(&record)) return stored_size(added->entry.value, 0);
  if (const auto* set = std::get_if<broker::GradientSet>(&record)) return stored_size(set->value, 0);
  return std::holds_alternative<broker::BufferAdded>(record) ? 3 * sizeof(shared::ControlCell) : 0;
}

std::uint64_t heap_needed_for(const broker::State& state) {
  constexpr std::uint64_t kPerBuffer = 256;
  constexpr std::uint64_t kPerClient = 4 * kKiB;
  std::uint64_t bytes = state.buffers.size() * kPerBuffer + state.clients.size() * kPerClient;
  for (const auto& [user, stored] : state.stored_bytes) bytes += stored;
  return bytes;
}

}  // namespace

Server::Server(const Config& config, ConfigFile& config_file, const Listener& listener, const SocketPlace& place,
               Supervisor& supervisor, Inheritance inheritance, Nanos idle_exit)
    : config_(config),
      config_file_(config_file),
      listener_(listener),
      place_(place),
      supervisor_(supervisor),
      journal_(std::move(inheritance.journal)),
      revisions_(std::move(inheritance.revisions)),
      spin_(config.spin.count()),
      idle_exit_(idle_exit),
      pools_(std::move(inheritance.pools)),
      loop_(worker_count()),
      segments_(loop_, worker_count()),
      links_(supervisor),
      broker_(settings_for(config, pools_, supervisor, woken_)),
      entrance_(
          loop_, listener, place, supervisor, [this](Fd socket) { admit(std::move(socket)); },
          [this] {
            revisions_.restore();
            await_keeper();
          }),
      alarm_(loop_, [this] { on_alarm(); }),
      trim_heap_(loop_, [this] { trim_heap(); }),
      heartbeat_(loop_, [this] { beat(); }) {
  if (const KeeperLine* keeper = supervisor.keeper())
    keeper_watch_.emplace(loop_, keeper->socket(), Task(), [this] { on_room_at_keeper(); });
  recover(std::move(inheritance.state), inheritance.restarted);
  config_file_.keep(config);
}

Server::~Server() { loop_.stop_workers(); }

void Server::run() {
  loop_.on_termination([this](int signal) {
    log::info("stopping on signal ", signal);
    loop_.stop();
  });
  for (const Pool& pool : pools_) {
    log::info("pool ", quote(pool.config().name), ": ", format_bytes(pool.config().capacity), " of ",
              to_string(pool.config().memory));
  }
  serve_metrics();
  loop_.on_hangup([this] { reload(); });
  supervisor_.tell("READY=1");
  beat();
  log::info("serving on ", printable(listener_.path()), " as pid ", ::getpid());
  entrance_.open();
  carry_out();
  loop_.run(spin_, mailboxes_);
}

void Server::on_alarm() {
  const Nanos now = monotonic_now();
  broker_.advance(now);
  carry_out();
  if (now >= later_by(idle_since_, idle_exit_)) {
    log::info("stopping: nothing has been held for ", idle_exit_ / kSecond, " s");
    loop_.stop();
  }
}

void Server::on_request(Connection& connection, wire::Request request, std::vector<Fd>& descriptors) {
  if (!lingerers_.recent().empty() && connection.client != 0) end_recently_dead(connection.client);
  // What it has written to its lifeline comes before this.
  if (connection.client != 0 && !has_reply(request.call)) catch_up(connection.client);
  const blame::Suspect suspect = suspect_in(connection, request);
  if (blame::refuses(suspect, connection.peer.uid, request.call)) return refuse_culprit(connection, request);
  const blame::Attempt attempt(suspect);
  if (connection.client == 0) {
    greet(connection, request, descriptors);
  } else if (const auto* forked = std::get_if<wire::Fork>(&request.call)) {
    fork(connection.client, *forked, descriptors);
  } else if (request.id == 0 && has_reply(request.call)) {
    // The next such request would be taken for a retry of this one.
    fail(Code::invalid_argument, "malformed frame: a request that has a reply needs an id other than 0");
  } else if (std::holds_alternative<wire::Import>(request.call)) {
    import(connection, std::move(request), descriptors);
  } else if (std::holds_alternative<wire::GetMetrics>(request.call)) {
    connection.send({.id = request.id, .result = wire::Metrics{metrics(connection.peer)}});
  } else {
    if (short_of_memory_) watch_memory(kMiB);
    const Nanos now = monotonic_now();
    segments_.note_request(now);
    broker_.handle(connection.client, std::move(request), now);
  }
  carry_out();
}

void Server::refuse_culprit(Connection& connection, const wire::Request& request) {
  if (connection.client == 0) fail(Code::system, blame::refusal("this process's greeting").message);
  log::warning("refusing a request of pid ", connection.peer.pid, " ", quote(connection.peer.command),
               ", which has crashed the daemon");
  if (!has_reply(request.call)) return;
  const bool took_effect = broker_.state().clients.at(connection.client).answers.contains(request.id);
  connection.send(
      {.id = request.id,
       .result = blame::refusal(took_effect ? "this request has taken effect, but answering it" : "this request")});
}

// Follows every event.
void Server::carry_out() {
  broker::Output& output = broker_.output();
  for (const broker::EndId end : output.wakes) links_.wake(end);
  output.wakes.clear();
  write_down(output.records);
  broker_.publish();
  std::uint64_t grown = 0;
  for (const broker::Record& record : output.records) {
    act_on(record);
    grown += growth(record);
  }
  for (broker::Answer& answer : output.answers) deliver(std::move(answer));
  output.answers.clear();
  output.records.clear();
  if (constexpr std::size_t kKeptRecords = 1024; output.records.capacity() > kKeptRecords) output = {};
  watch_memory(grown);
  await_keeper();
  if (trim_heap_.instant() == kNever) trim_heap_.set(later_by(monotonic_now(), config_.linger.count()));

  const broker::State& state = broker_.state();
  const bool idle = state.clients.empty() && state.names.empty() && state.tickets.empty();
  idle_since_ = !idle ? kNever : idle_since_ != kNever ? idle_since_ : monotonic_now();
  // An alarm that rings early does no harm, and moving it costs a system call.
  alarm_.set(std::min({alarm_.instant(), broker_.next_deadline(), later_by(idle_since_, idle_exit_)}));
}

void Server::act_on(const broker::Record& record) {
  if (const auto* added = std::get_if<broker::SegmentAdded>(&record)) {
    if (segments_.has(added->segment)) return;  // It was imported.
    segments_.add(
        added->segment, added->pool, pools_[added->pool].provider(), added->size,
        [this, id = added->segment](std::optional<wire::Failure> failure) { on_segment(id, std::move(failure)); });
  } else if (const auto* removed = std::get_if<broker::ClientRemoved>(&record)) {
    supervisor_.forget(Kept::lifeline, removed->client);
    supervisor_.forget(Kept::ledger, removed->client);
  } else if (const auto* end = std::get_if<broker::EndRemoved>(&record)) {
    links_.remove_end(end->end);
  } else if (const auto* left = std::get_if<broker::LinkLeft>(&record)) {
    links_.close_link(left->link);
  } else if (const auto* link = std::get_if<broker::LinkRemoved>(&record)) {
    links_.remove_link(link->link);
  } else if (const auto* retired = std::get_if<broker::SegmentRetired>(&record)) {
    supervisor_.forget(Kept::segment, retired->segment);
    segments_.retire(retired->segment);
    announce_retirement(retired->segment);
    if (broker_.state().pools[retired->pool].cells.taken() == 0) pools_[retired->pool].discard_cells();
  }
}

void Server::on_segment(broker::SegmentId id, std::optional<wire::Failure> failure) {
  try {
    if (!failure) supervisor_.keep(Kept::segment, id, segments_.segment(id).open(true).get());
  } catch (const Error& error) {
    failure = wire::failure_of(error);
  }
  if (failure) {
    log::warning("cannot add a segment: ", failure->message);
    broker_.segment_failed(id, *failure, monotonic_now());
  } else {
    broker_.segment_committed(id, monotonic_now());
  }
  carry_out();
}

// Many small buffers and names can fill a cgroup without a new segment.
void Server::watch_memory(std::uint64_t grown) {
  grown_since_check_ += grown;
  if (grown_since_check_ < kMiB) return;
  grown_since_check_ = 0;
  enlarge_heap_pages();
  std::string shortage = segments_.memory_shortage();
  short_of_memory_ = !shortage.empty();
  broker_.set_memory_shortage(std::move(shortage));
}

void Server::trim_heap() {
  const std::uint64_t needed = heap_needed_for(broker_.state());
  if (!heap_.is_due(needed)) return;
  broker_.shrink_tables();
  heap_.trim(needed);
}

}  // namespace tensord::daemon
