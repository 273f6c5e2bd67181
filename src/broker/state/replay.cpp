#include "broker/state/replay.hpp"

#include <endian.h>

#include <algorithm>

#include "base/parallel.hpp"

namespace tensord::broker {
namespace {

using NameEntry = Table<std::string, Name>::value_type;

// Most comparisons need only the rank, and so do not wait for the entry's memory.
struct Ranked {
  std::uint64_t rank;
  const NameEntry* entry;
};

void sort_by_rank(std::span<Ranked> names) { std::ranges::sort(names, {}, &Ranked::rank); }

// Eight bytes of the key as a number that sorts as they do. No key has a NUL.
std::uint64_t letters_at(std::string_view key, std::size_t at) {
  std::uint64_t letters = 0;
  key.substr(std::min(at, key.size())).copy(reinterpret_cast<char*>(&letters), sizeof letters);
  return be64toh(letters);
}

template <class Visit>
void for_each_tie(std::span<Ranked> names, const Visit& visit) {
  for (auto first = names.begin(); first != names.end();) {
    const auto end = std::find_if(first, names.end(), [&](const Ranked& name) { return name.rank != first->rank; });
    if (end - first > 1) visit(std::span(first, end));
    first = end;
  }
}

// Their keys are the same up to `at`.
void sort_by_key(std::span<Ranked> names, std::size_t at = 0) {  // NOLINT(misc-no-recursion)
  for (Ranked& name : names) name.rank = letters_at(name.entry->first, at);
  sort_by_rank(names);
  for_each_tie(names, [at](std::span<Ranked> tie) {  // NOLINT(misc-no-recursion)
    if (tie.front().rank != 0) sort_by_key(tie, at + sizeof(Ranked::rank));
  });
}

template <class Visit>
void for_each_entry(const std::vector<Ranked>& names, const Visit& visit) {
  constexpr std::size_t kAhead = 16;
  for (std::size_t index = 0; index < names.size(); ++index) {
    const NameEntry* later = names[std::min(index + kAhead, names.size() - 1)].entry;
    __builtin_prefetch(later);
    __builtin_prefetch(&later->second.value.owner);
    __builtin_prefetch(&later->second.used);
    visit(names[index].entry->first, names[index].entry->second);
  }
}

}  // namespace

void Replay::apply(const Record& record) {
  state_.apply(record, Origin::replay);
  count_growth();
}

void Replay::count_growth() {
  if (constexpr std::uint64_t kEvery = 4096; ++growths_ % kEvery == 0 && as_it_grows_) as_it_grows_();
}

State Replay::finish() && {
  std::vector<Ranked> by_key;
  std::vector<Ranked> by_use;
  std::vector<Ranked> by_expiry;
  by_key.reserve(state_.names.size());
  for (const NameEntry& entry : state_.names) {
    const Name& name = entry.second;
    by_key.push_back({0, &entry});
    if (name.value.parts.empty()) continue;
    if (name.may_leave_memory()) by_use.push_back({name.used, &entry});
    if (name.expiry != kNever) by_expiry.push_back({name.expiry, &entry});
  }

  // Only the sorting is on two threads, since the indexes belong in the serving thread's heap.
  constexpr std::size_t kWorthAThread = 10'000;
  parallel_for(2, by_key.size() < kWorthAThread ? 1 : usable_cores(), [&](std::size_t task) {
    if (task == 0) return sort_by_key(by_key);
    for (std::vector<Ranked>* by_time : {&by_use, &by_expiry}) {
      sort_by_rank(*by_time);
      for_each_tie(*by_time, [](std::span<Ranked> tie) { sort_by_key(tie); });
    }
  });

  for_each_entry(by_key, [&](const std::string& key, const Name& /*name*/) {
    state_.sorted_names.insert(state_.sorted_names.end(), key);
    count_growth();
  });
  for_each_entry(by_use, [&](const std::string& key, const Name& name) {
    NamesByUse& names = state_.names_by_use(name)[name.value.owner];
    names.emplace_hint(names.end(), name.used, key);
    count_growth();
  });
  for_each_entry(by_expiry, [&](const std::string& key, const Name& name) {
    state_.name_expiries.emplace_hint(state_.name_expiries.end(), name.expiry, key);
    count_growth();
  });
  return std::move(state_);
}

}  // namespace tensord::broker
