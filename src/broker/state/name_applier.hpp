#pragma once

#include "broker/state/tally.hpp"

namespace tensord::broker {

// Applies the records about names, in memory and on disks, for State::apply().
class NameApplier : Tally {
 public:
  using Tally::Tally;

  void operator()(const NameSet& set);
  void operator()(const NameUsed& used);
  void operator()(const NameRemoved& removed);

  void operator()(const CopySet& set);
  void operator()(const CopyUsed& used);
  void operator()(const CopyRemoved& removed);
  void operator()(const DiskVisited& visited);
  void operator()(const PutNoted& noted);

  void operator()(const ChangeBegun& begun);
  void operator()(const ChangeEnded& ended);
  void operator()(const FetchExtended& extended);
  void operator()(const FetchEnded& ended);

 private:
  using Tally::count;
  void count(const std::string& key, const Name& name, int sign);
  void count(const std::string& key, const Copy& copy, int sign);
  void count(ChangeId id, const Change& pending, int sign);
  void count_only_on_disk(const std::string& key, int sign);
  void charge_disk(PoolId pool, Uid uid, std::uint64_t bytes, int sign);
  [[nodiscard]] bool sorts() const { return origin_ != Origin::replay; }
};

}  // namespace tensord::broker
