#include "broker/disk/disks.hpp"

#include "base/fail.hpp"
#include "base/text.hpp"
#include "wire/failure.hpp"

namespace tensord::broker {
namespace {

using Phase = DiskStatus::Phase;

constexpr std::size_t kMostPutsRemembered = 100'000;

void raise_refusal(Call& call) {
  if (const auto refusal = std::exchange(call.system_refusal, std::nullopt))
    fail(static_cast<Code>(refusal->code), refusal->message);
}

}  // namespace

void Disks::set_status(PoolId pool, DiskStatus status) {
  any_ = true;
  statuses_[pool] = std::move(status);
  const DiskStatus& now = statuses_[pool];
  Waits& waits = context_.waits();
  if (now.stalled) return waits.wake_all();
  waits.wake({Topic::Kind::catalogues});
  if (now.phase != Phase::closed) return waits.wake({Topic::Kind::disk, pool});
  waits.wake_refused({Topic::Kind::disk, pool}, wire::failure_of(Code::system, cat(label(pool), ": ", now.fault)));
}

bool Disks::is_unread(PoolId pool) const {
  return status(pool).phase != Phase::none && context_.usage(pool).disk.visit == 0;
}

std::optional<Wait> Disks::await_catalogues() const {
  for (PoolId pool = 0; any_ && pool < context_.pool_count(); ++pool) {
    if (status(pool).phase == Phase::opening && !status(pool).stalled && context_.usage(pool).disk.visit == 0)
      return Wait{{Topic::Kind::catalogues}};
  }
  return std::nullopt;
}

std::optional<Wait> Disks::await_turn_with_disks(Call& call, const std::string& name) {
  raise_refusal(call);
  if (auto wait = await_catalogues()) return wait;
  const ChangeId id = change_of(name);
  if (id == 0) return std::nullopt;
  const Change& change = context_.state().disks.changes.at(id);
  if (auto wait = await_open(call, change.pool)) return wait;
  if (change.kind == Change::Kind::drop) context_.output().disks_to_retry.push_back(change.pool);
  return Wait{{Topic::Kind::changed_name, id}};
}

std::optional<Wait> Disks::await_open(Call& call, PoolId pool) {
  raise_refusal(call);
  if (status(pool).phase == Phase::none) {
    fail(Code::unsupported, "pool ", quote(context_.config(pool).name),
         " has no disk to keep a name on; give it the key disk, with a folder, in the daemon's config");
  }
  require_not_stalled(pool);
  if (status(pool).phase == Phase::open) return std::nullopt;
  if (status(pool).phase == Phase::closed) context_.output().disks_to_retry.push_back(pool);
  return Wait{{Topic::Kind::disk, pool}};
}

ChangeId Disks::change_of(const std::string& name) const {
  const auto& changes = context_.state().disks.changes_by_name;
  if (changes.empty()) return 0;
  const auto first = changes.lower_bound({name, 0});
  return first != changes.end() && first->first == name ? first->second : 0;
}

void Disks::require_not_stalled(PoolId pool) const {
  if (status(pool).stalled)
    fail(Code::system, label(pool), " does not answer; see the kernel's log, and try again later");
}

void Disks::note_put(const std::string& name, Uid uid) {
  for (PoolId pool = 0; any_ && pool < context_.pool_count(); ++pool) {
    if (!is_unread(pool)) continue;
    const auto& noted = context_.usage(pool).disk.put_meanwhile;
    if (noted.size() > kMostPutsRemembered || noted.contains({name, uid})) continue;
    context_.commit(PutNoted{pool, noted.size() < kMostPutsRemembered ? name : "", uid});
  }
}

std::string Disks::doubt() const {
  for (PoolId pool = 0; any_ && pool < context_.pool_count(); ++pool) {
    if (!is_unread(pool)) continue;
    return cat("; it may be on ", label(pool), ": ",
               status(pool).stalled ? "that does not answer" : status(pool).fault);
  }
  return "";
}

std::string Disks::label(PoolId pool) const { return cat("the disk of pool ", quote(context_.config(pool).name)); }

}  // namespace tensord::broker
