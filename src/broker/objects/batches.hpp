#pragma once

#include "broker/objects/name_editor.hpp"
#include "broker/objects/names.hpp"

namespace tensord::broker {

// Serves many names in one request, each as it would be by itself. It stops before an item that fails or must wait, so
// that a Failure never comes with an effect, and after a bounded amount of work. The client then sends the rest.
class Batches {
 public:
  Batches(const Context& context, const Access& access, const Disks& disks, Fetches& fetches, Names& names,
          NameEditor& editor)
      : context_(context), access_(access), disks_(disks), fetches_(fetches), names_(names), editor_(editor) {}

  Outcome serve(Call& call, const wire::PutMany& batch);
  Outcome serve(Call& call, const wire::GetMany& batch);
  [[nodiscard]] Outcome serve(Call& call, const wire::ContainsMany& batch) const;
  Outcome serve(Call& call, const wire::RemoveMany& batch);

 private:
  // Null if it is not in memory.
  [[nodiscard]] const Name* find(const std::string& name) const;
  template <class Item, class Edit, class Work>
  Outcome edit_in_order(const Call& call, const std::vector<Item>& items, const Edit& edit, const Work& work_for);
  void fetch_ahead(const Call& call, const std::vector<std::string>& names, std::size_t first);

  const Context& context_;
  const Access& access_;
  const Disks& disks_;
  Fetches& fetches_;
  Names& names_;
  NameEditor& editor_;
};

}  // namespace tensord::broker
