#pragma once

#include "broker/objects/names.hpp"

namespace tensord::broker {

// Serves many names in one request, each as Names would by itself. It stops before an item that fails, so that a
// Failure never comes with an effect, and after a bounded amount of work. The client then sends the rest.
class Batches {
 public:
  Batches(const Context& context, const Access& access, Names& names)
      : context_(context), access_(access), names_(names) {}

  Outcome serve(Call& call, const wire::PutMany& batch);
  Outcome serve(Call& call, const wire::GetMany& batch);
  [[nodiscard]] Outcome serve(Call& call, const wire::ContainsMany& batch) const;
  Outcome serve(Call& call, const wire::RemoveMany& batch);

 private:
  // Null if it is missing.
  [[nodiscard]] const Name* find(const std::string& name) const;

  const Context& context_;
  const Access& access_;
  Names& names_;
};

}  // namespace tensord::broker
