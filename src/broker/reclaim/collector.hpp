#pragma once

#include "broker/lifetime/loans.hpp"
#include "broker/objects/gradients.hpp"
#include "broker/pools/segments.hpp"

namespace tensord::broker {

// The only part that frees buffers. Others merely list those that have lost their last holder, so their references into
// the state stay valid until they call this or their handler returns.
class Collector {
 public:
  Collector(Context& context, Segments& segments, Holds& holds, Loans& loans, Gradients& gradients)
      : context_(context), segments_(segments), holds_(holds), loans_(loans), gradients_(gradients) {}

  // Afterwards every buffer has a holder, and no lane is left to check.
  void free_unheld_buffers() {
    while (true) {
      loans_.collect_returns();
      const BufferId id = holds_.take_unheld();
      if (id == 0) return;
      free(id);
    }
  }

 private:
  void free(BufferId id);

  Context& context_;
  Segments& segments_;
  Holds& holds_;
  Loans& loans_;
  Gradients& gradients_;
};

}  // namespace tensord::broker
