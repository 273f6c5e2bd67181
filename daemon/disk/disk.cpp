#include "daemon/disk/disk.hpp"

#include "base/at_exit.hpp"
#include "base/quantities.hpp"
#include "base/random.hpp"
#include "base/text.hpp"
#include "daemon/common/log.hpp"
#include "daemon/disk/translation.hpp"
#include "wire/failure.hpp"

namespace tensord::daemon {
namespace {

using Phase = broker::DiskStatus::Phase;
using Failed = std::optional<wire::Failure>;
using Progress = WatchedThread::Progress;

// Requests about names that are not in memory wait while a disk opens, so it gets less.
constexpr Nanos kPatienceToOpen = 5 * kSecond;
constexpr Nanos kPatienceWithDisk = 20 * kSecond;
constexpr Nanos kTimeBetweenAttempts = 2 * kSecond;

std::uint64_t size_or_least(const std::string& text, std::uint64_t whole) {
  try {
    return parse_size(text, whole);
  } catch (const Error&) {
    // The text has been checked, so it is a share of next to nothing.
    return 1;
  }
}

}  // namespace

Disk::Disk(Parts parts, broker::PoolId pool, DiskSettings settings, bool spills)
    : parts_(std::move(parts)),
      pool_(pool),
      settings_(std::move(settings)),
      spills_(spills),
      folder_(std::make_shared<DiskFolder>(settings_.folder, !spills)),
      next_attempt_(parts_.loop, [this] { retry(); }),
      writer_(parts_.loop, [this] { on_stall(); }),
      reader_(parts_.loop, [this] { on_stall(); }) {}

void Disk::open() {
  for (const auto& [id, change] : parts_.broker.state().disks.changes) {
    if (change.pool == pool_) in_doubt_.insert(id);
  }
  begin_opening();
  report();
}

void Disk::resize(const DiskSettings& settings) {
  settings_.capacity = settings.capacity;
  settings_.quota = settings.quota;
  retry();
  report();
}

void Disk::retry() {
  if (phase_ == Phase::closed) begin_opening();
  for (const broker::ChangeId change : std::exchange(failed_drops_, {})) add(change);
}

void Disk::begin_opening() {
  if (std::exchange(is_opening_, true)) return;
  const std::uint64_t known = parts_.broker.state().pools[pool_].disk.visit;
  visit_ = std::stoull(random_token().substr(0, 15), nullptr, 16) + 1;
  const auto opened = std::make_shared<Opened>();
  writer_.run(
      [folder = folder_, opened, known, visit = visit_](const Progress& /*progress*/) {
        *opened = {folder->open(known, visit), folder->file_system_bytes(), folder->files()};
      },
      [this, opened, known](const Failed& failure) {
        if (failure) return fail_to_open(*failure);
        opened_ = *opened;
        if (opened_.is_known) {
          visit_ = known;
          return finish_opening();
        }
        if (const std::uint64_t copies = parts_.broker.state().pools[pool_].disk.copies; copies != 0 && known != 0)
          log::warning(quote(settings_.folder), " is not as the daemon before left it, so its ", copies,
                       " names are read anew");
        phase_ = Phase::opening;
        copies_read_ = 0;
        parts_.broker.forget_disk(pool_, monotonic_now());
        report();
        read_catalogue_after(0);
      },
      kPatienceToOpen);
}

void Disk::read_catalogue_after(std::uint64_t revision) {
  const auto page = std::make_shared<Catalogue::Page>();
  writer_.run(
      [folder = folder_, page, revision](const Progress& /*progress*/) { *page = folder->page_after(revision); },
      [this, page](const Failed& failure) {
        if (failure) return fail_to_open(*failure);
        if (page->last == 0) return finish_opening();
        read_catalogue_after(page->last);
        const std::uint64_t before = std::exchange(copies_read_, copies_read_ + page->rows.size());
        parts_.broker.add_copies(pool_, copies_of(std::move(page->rows), before), monotonic_now());
        parts_.carry_out();
      },
      kPatienceToOpen);
}

void Disk::finish_opening() {
  phase_ = Phase::open;
  is_opening_ = false;
  parts_.broker.catalogue_read(pool_, visit_, status(), monotonic_now());
  parts_.carry_out();
  if (opened_.files) {
    log::info("pool ", quote(parts_.broker.pools()[pool_].name), ": ", parts_.broker.state().pools[pool_].disk.copies,
              " names in ", quote(settings_.folder));
    writer_.run([folder = folder_](const Progress& progress) { folder->remove_strays(progress); },
                [](const Failed& failure) {
                  if (failure) log::warning(failure->message);
                },
                kPatienceWithDisk);
  }
  retry();
  start_next_change();
}

void Disk::fail_to_open(const wire::Failure& failure) {
  phase_ = Phase::closed;
  is_opening_ = false;
  if (std::exchange(fault_, failure.message) != failure.message)
    log::warning("pool ", quote(parts_.broker.pools()[pool_].name), " has no disk for now: ", fault_);
  next_attempt_.set(monotonic_now() + kTimeBetweenAttempts);
  report();
  refuse_queued(failure);
}

void Disk::add(broker::ChangeId change) {
  if (phase_ == Phase::closed && parts_.broker.state().disks.changes.at(change).kind == broker::Change::Kind::drop)
    return failed_drops_.push_back(change);
  queued_.push_back(change);
  start_next_change();
}

void Disk::start_next_change() {
  if (under_way_ != 0 || phase_ != Phase::open || queued_.empty()) return;
  const broker::ChangeId id = under_way_ = queued_.front();
  queued_.pop_front();
  struct Left {
    std::shared_ptr<const ValueFiles> files;
    bool in_doubt = false;
  };
  const auto left = std::make_shared<Left>();
  const auto done = [this, id, left](const Failed& failure) {
    if (left->files) opened_.files = left->files;
    if (left->in_doubt) in_doubt_.insert(id);
    under_way_ = 0;
    end_change(id, failure);
    if (!failure) retry();
    start_next_change();
  };
  try {
    const broker::State& state = parts_.broker.state();
    writer_.run(
        [folder = folder_, left,
         change = disk_change_of(state, parts_.segments, state.disks.changes.at(id))](const Progress& progress) {
          const AtExit note([&] { *left = {folder->files(), folder->is_in_doubt()}; });
          folder->apply(change, progress);
        },
        done, kPatienceWithDisk);
  } catch (const Error& error) {
    parts_.loop.post([done, failure = wire::failure_of(Code::system, error.what())] { done(failure); });
  }
}

void Disk::end_change(broker::ChangeId id, const Failed& failure) {
  // A full disk fails each spill in the same way.
  if (failure && std::exchange(last_warning_, failure->message) != failure->message)
    log::warning("in ", quote(settings_.folder), ": ", failure->message);
  if (failure && parts_.broker.state().disks.changes.at(id).kind == broker::Change::Kind::drop)
    failed_drops_.push_back(id);
  parts_.broker.change_ended(id, failure, monotonic_now(), in_doubt_.erase(id) != 0);
  parts_.carry_out();
}

void Disk::refuse_queued(const wire::Failure& failure) {
  for (const broker::ChangeId id : std::exchange(queued_, {})) {
    if (!in_doubt_.contains(id) || parts_.broker.state().disks.changes.at(id).kind != broker::Change::Kind::request) {
      end_change(id, failure);
      continue;
    }
    // The daemon before may have erased the old value already, so this one can only go forward.
    queued_.push_back(id);
    parts_.broker.change_stalled(id);
    parts_.carry_out();
  }
}

void Disk::read(std::uint64_t revision) {
  const auto is_whole = std::make_shared<bool>(false);
  const auto done = [this, revision, is_whole](Failed failure) {
    const bool damaged = !failure && !*is_whole;
    if (damaged) failure = wire::failure_of(Code::system, "its file is missing or damaged");
    parts_.broker.read_ended(revision, failure, damaged, monotonic_now());
    parts_.carry_out();
  };
  try {
    const broker::State& state = parts_.broker.state();
    std::vector<Extent> parts;
    for (const broker::BufferId buffer : state.disks.fetches.at(revision))
      parts.push_back(extent_of(state, parts_.segments, buffer));
    reader_.run([files = opened_.files, parts = std::move(parts), revision,
                 is_whole](const Progress& progress) { *is_whole = files && files->read(revision, parts, progress); },
                done, kPatienceWithDisk);
  } catch (const Error& error) {
    parts_.loop.post([done, failure = wire::failure_of(Code::system, error.what())] { done(failure); });
  }
}

void Disk::on_stall() {
  const bool stalled = writer_.is_stalled() || reader_.is_stalled();
  log::warning("the disk with ", quote(settings_.folder), stalled ? " does not answer" : " answers again");
  if (writer_.is_stalled() && under_way_ != 0) parts_.broker.change_stalled(under_way_);
  report();
  if (writer_.is_stalled()) refuse_queued(wire::failure_of(Code::system, "it does not answer; try again later"));
}

void Disk::report() {
  parts_.broker.set_disk_status(pool_, status(), monotonic_now());
  parts_.carry_out();
}

broker::DiskStatus Disk::status() const {
  broker::DiskStatus status{phase_, spills_, writer_.is_stalled() || reader_.is_stalled(), fault_};
  if (phase_ != Phase::open) return status;
  status.capacity = size_or_least(settings_.capacity, opened_.file_system_bytes);
  const broker::PoolConfig& pool = parts_.broker.pools()[pool_];
  if (!settings_.quota.empty()) {
    status.quota = size_or_least(settings_.quota, status.capacity);
  } else if (pool.quota) {
    const double share = static_cast<double>(*pool.quota) / static_cast<double>(pool.capacity);
    status.quota = static_cast<std::uint64_t>(std::min(share, 1.0) * static_cast<double>(status.capacity));
  }
  return status;
}

}  // namespace tensord::daemon
