#pragma once

#include "broker/disk/copies.hpp"
#include "broker/policy/access.hpp"

namespace tensord::broker {

// Takes in what the server finds in a disk's catalogue, when the state does not have that already. What is in memory
// is the later word on a name, unless its user had no right to replace a persistent value.
class Catalogues {
 public:
  Catalogues(Context& context, const Access& access, Holds& holds, Copies& copies)
      : context_(context), access_(access), holds_(holds), copies_(copies) {}

  // The pool's disk is gone, or is not as the state has it. The names that are in memory stay, but no longer persist.
  void forget(PoolId pool);
  void add(PoolId pool, std::vector<CopySet> found);
  void finish(PoolId pool, std::uint64_t visit) { context_.commit(DiskVisited{pool, visit}); }

 private:
  // Returns whether it is still the name's value.
  bool adopt(CopySet& found);
  void set_persistent(const std::string& key, Name name, bool persistent);

  Context& context_;
  const Access& access_;
  Holds& holds_;
  Copies& copies_;
};

}  // namespace tensord::broker
