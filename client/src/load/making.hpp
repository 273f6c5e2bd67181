#pragma once

#include <memory>
#include <string>
#include <string_view>

namespace tensord::detail {

// Marks a name as being made by this thread or task, for a scope. Asking for it again without a timeout would wait for
// ever, so that throws.
class Making {
 public:
  Making(std::string socket, std::string_view name, bool without_timeout);
  Making(const Making&) = delete;
  Making& operator=(const Making&) = delete;
  ~Making();

  struct Entry;

 private:
  // On the heap, since the thread's other tasks read it.
  std::unique_ptr<Entry> entry_;
};

}  // namespace tensord::detail
