#include "kept_streams.hpp"

#include <unordered_map>
#include <vector>

#include "devices/streams.hpp"

namespace tensord::python {
namespace {

constexpr std::size_t kFewestStreamsToSweep = 8;

struct KeptStreams {
  std::unordered_multimap<void*, nanobind::object> objects;
  std::size_t sweep_at = kFewestStreamsToSweep;

  // One that something else refers to may be the argument of a call that is about to use it.
  std::vector<nanobind::object> take_unused() {
    std::vector<nanobind::object> unused;
    for (auto entry = objects.begin(); entry != objects.end();) {
      const bool in_use = Py_REFCNT(entry->second.ptr()) > 1 || detail::may_be_remembered(entry->first);
      if (!in_use) unused.push_back(std::move(entry->second));
      entry = in_use ? std::next(entry) : objects.erase(entry);
    }
    sweep_at = kFewestStreamsToSweep + 2 * objects.size();
    return unused;
  }
};

// torch makes a new object each time for streams that it never destroys.
bool is_torchs_own(nanobind::handle object) {
  return nanobind::hasattr(object, "stream_id") && nanobind::hasattr(object, "cuda_stream");
}

}  // namespace

void keep_stream(void* handle, nanobind::handle object) {
  // Never destroyed, since the interpreter may be gone by then.
  static auto* const kept = new KeptStreams;
  if (is_torchs_own(object)) return;
  const auto [first, last] = kept->objects.equal_range(handle);
  for (auto entry = first; entry != last; ++entry) {
    if (entry->second.is(object)) return;
  }
  kept->objects.emplace(handle, nanobind::borrow(object));
  // They are dropped after the sweep, because that runs their library's code.
  if (kept->objects.size() >= kept->sweep_at) kept->take_unused();
}

}  // namespace tensord::python
