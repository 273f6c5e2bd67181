// The client's calls for many names at once.

#include <algorithm>

#include "capi/boundary.hpp"

namespace tensord::capi {
namespace {

std::vector<std::string> names_of(const char* const* names, std::size_t count) {
  std::vector<std::string> all;
  for (const char* name : array_of(names, count, "the list of names")) all.emplace_back(need(name, "a name"));
  return all;
}

// `make` runs only if there is a place for its results.
template <class T, class Make>
tensord_code produce_array(T* out, std::size_t count, const Make& make) {
  if (out != nullptr) std::fill_n(out, count, T{});
  return attempt([&] {
    array_of(out, count, "the array for the results");
    std::ranges::copy(make(), out);
  });
}

tensord_code put_all(const tensord_client* client, const char* const* names, tensord_value* const* values, size_t count,
                     const tensord_put_options* options, Persist persist, uint64_t* revisions) {
  const auto put = [&] {
    const auto handles = array_of(values, count, "the list of values");
    std::vector<std::pair<std::string, Value>> entries;
    for (std::string& name : names_of(names, count)) entries.emplace_back(std::move(name), of(handles[entries.size()]));
    return of(client).put_many(entries, from_c(options), persist);
  };
  return revisions != nullptr ? produce_array(revisions, count, put) : attempt(put);
}

}  // namespace
}  // namespace tensord::capi

using namespace tensord;
using namespace tensord::capi;

tensord_code tensord_client_put_many(const tensord_client* client, const char* const* names,
                                     tensord_value* const* values, size_t count, const tensord_put_options* options,
                                     uint64_t* revisions) {
  return put_all(client, names, values, count, options, Persist::no, revisions);
}

tensord_code tensord_client_put_many_persistent(const tensord_client* client, const char* const* names,
                                                tensord_value* const* values, size_t count,
                                                const tensord_put_options* options, uint64_t* revisions) {
  return put_all(client, names, values, count, options, Persist::yes, revisions);
}

tensord_code tensord_client_get_many(const tensord_client* client, const char* const* names, size_t count,
                                     tensord_value** values) {
  return produce_array(values, count, [&] {
    std::vector<std::unique_ptr<tensord_value>> owned;
    for (std::optional<Value>& value : of(client).get_many(names_of(names, count)))
      owned.push_back(value ? std::make_unique<tensord_value>(std::move(*value)) : nullptr);
    std::vector<tensord_value*> handles(owned.size());
    std::ranges::transform(owned, handles.begin(), [](auto& value) { return value.release(); });
    return handles;
  });
}

tensord_code tensord_client_contains_many(const tensord_client* client, const char* const* names, size_t count,
                                          bool* contains) {
  return produce_array(contains, count, [&] { return of(client).contains_many(names_of(names, count)); });
}

tensord_code tensord_client_remove_many(const tensord_client* client, const char* const* names, size_t count,
                                        size_t* removed) {
  return produce_if_wanted(removed, [&] { return of(client).remove_many(names_of(names, count)); });
}
