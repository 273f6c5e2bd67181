#pragma once

#include <map>

#include "tensors/tensor_access.hpp"

namespace tensord::detail {

class Session;

// Makes the bundle that a patch turns another into, with all its tensors in the session's pools.
//
// Replaced tensors leave dead bytes in the buffers that they shared with others. Where the buffers would take more than
// twice what is live in them, the emptiest are given up, and their live tensors copied. That copies less than it frees,
// so over many patches it costs no more than copying the patches themselves.
//
// It keeps all its copies for the next attempt, so that a large patch does not lose to small ones for ever.
class PatchedBundle {
 public:
  PatchedBundle(Session& session, const Bundle& changes, const PatchOptions& options);

  // `base` must be frozen. New keys go to the pool of `home`.
  Bundle on(const Bundle& base, Storage& home);

 private:
  struct Move {
    Tensor from;  // While it is held, nobody can write it again.
    Tensor to;
  };
  using ByPool = std::map<std::string, std::vector<TensorState*>>;

  void place_changes(const Bundle& base, Storage& home);
  [[nodiscard]] std::vector<Bundle::Entry> merge(const Bundle& base) const;
  void compact(std::vector<Bundle::Entry>& entries) const;
  void copy(const ByPool& tensors) const;

  Session& session_;
  std::vector<Bundle::Entry> changes_;
  Placement placement_;
  std::map<std::string, Move> moves_;  // By key.
};

// The name of the pool into which a tensor goes that is to lie beside this buffer.
std::string pool_beside(Storage& buffer);

}  // namespace tensord::detail
