#pragma once

#include "broker/objects/limit_evictor.hpp"
#include "broker/objects/values.hpp"

namespace tensord::broker {

// Values attached to a tensor as its gradient. A gradient holds its buffers for as long as that tensor's buffer lives.
// Gradients never form a cycle, so counting references is enough to free them.
class Gradients {
 public:
  Gradients(Context& context, const Access& access, Holds& holds, Values& values, LimitEvictor& limit_evictor)
      : context_(context), access_(access), holds_(holds), values_(values), limit_evictor_(limit_evictor) {}

  Outcome serve(Call& call, const wire::SetGradient& set);
  Outcome serve(Call& call, const wire::GetGradient& get);

  // The gradient must exist.
  void remove(GradientKey key);
  // Comes before the buffer is freed.
  void remove_all_of(BufferId buffer);

 private:
  [[nodiscard]] bool leads_to(const StoredValue& gradient, BufferId buffer) const;

  Context& context_;
  const Access& access_;
  Holds& holds_;
  Values& values_;
  LimitEvictor& limit_evictor_;
};

}  // namespace tensord::broker
