// Values and bundles, and the client's calls that make, publish and fetch them.

#include "base/at_exit.hpp"
#include "capi/boundary.hpp"

namespace tensord::capi {
namespace {

Bundle bundle_of(const tensord_value* value) {
  if (!of(value).is_bundle())
    fail(Code::invalid_argument, "the value is a single tensor, not a bundle; use tensord_value_tensor()");
  return of(value).bundle();
}

Value made_by(tensord_code (*make)(void*, tensord_value**), void* context) {
  tensord_value* made = nullptr;
  const AtExit close([&] { tensord_value_close(made); });
  call_back("make", [&] { return make(context, &made); });
  return of(need(made, "the value that the callback made"));
}

}  // namespace
}  // namespace tensord::capi

using namespace tensord;
using namespace tensord::capi;

tensord_code tensord_value_from_tensor(const tensord_tensor* tensor, tensord_value** result) {
  return produce_handle(result, [&] { return of(tensor); });
}

tensord_code tensord_value_from_bundle(const char* const* keys, tensord_tensor* const* tensors, size_t count,
                                       tensord_value** result) {
  return produce_handle(result, [&] {
    const auto names = array_of(keys, count, "the list of keys");
    const auto handles = array_of(tensors, count, "the list of tensors");
    std::vector<Bundle::Entry> entries;
    entries.reserve(count);
    for (std::size_t index = 0; index < count; ++index) {
      entries.emplace_back(need(names[index], "a key"), of(handles[index]));
    }
    return Bundle(std::move(entries));
  });
}

void tensord_value_close(tensord_value* value) { delete value; }

tensord_code tensord_value_is_bundle(const tensord_value* value, bool* is_bundle) {
  return produce(is_bundle, [&] { return of(value).is_bundle(); });
}

tensord_code tensord_value_tensor(const tensord_value* value, tensord_tensor** result) {
  return produce_handle(result, [&] {
    if (of(value).is_bundle())
      fail(Code::invalid_argument, "the value is a bundle, not a single tensor; use tensord_bundle_get()");
    return of(value).tensor();
  });
}

tensord_code tensord_value_meta(const tensord_value* value, const tensord_meta_entry** meta, size_t* count) {
  return produce(meta, count, [&] {
    const auto& entries = need(value, "the value")->meta;
    return std::pair(entries.data(), entries.size());
  });
}

tensord_code tensord_value_revision(const tensord_value* value, uint64_t* revision) {
  return produce(revision, [&] { return of(value).revision(); });
}

tensord_code tensord_save(const tensord_value* value, const char* path) {
  return attempt([&] { save(of(value), need(path, "the path")); });
}

tensord_code tensord_bundle_size(const tensord_value* value, size_t* size) {
  return produce(size, [&] { return bundle_of(value).size(); });
}

tensord_code tensord_bundle_nbytes(const tensord_value* value, uint64_t* nbytes) {
  return produce(nbytes, [&] { return bundle_of(value).nbytes(); });
}

tensord_code tensord_bundle_contains(const tensord_value* value, const char* key, bool* contains) {
  return produce(contains, [&] { return bundle_of(value).contains(need(key, "the key")); });
}

tensord_code tensord_bundle_get(const tensord_value* value, const char* key, tensord_tensor** result) {
  return produce_handle(result, [&] { return bundle_of(value)[need(key, "the key")]; });
}

tensord_code tensord_bundle_at(const tensord_value* value, size_t index, const char** key, tensord_tensor** result) {
  return produce(key, result, [&] {
    const Bundle bundle = bundle_of(value);
    if (index >= bundle.size())
      fail(Code::invalid_argument, "index ", index, " is outside a bundle of size ", bundle.size());
    const Bundle::Entry& entry = bundle.begin()[index];
    return std::pair(entry.first.c_str(), new tensord_tensor{entry.second});
  });
}

tensord_code tensord_connect(const tensord_connect_options* options, tensord_client** client) {
  return produce_handle(client, [&] { return connect(from_c(options)); });
}

void tensord_client_close(tensord_client* client) {
  if (client != nullptr) client->client.close();
  delete client;
}

tensord_code tensord_client_empty(const tensord_client* client, const int64_t* shape, size_t rank, tensord_dtype dtype,
                                  const tensord_placement* placement, tensord_tensor** result) {
  return produce_handle(result, [&] {
    return placement == nullptr ? of(client).empty(shape_of(shape, rank), to_dtype(dtype))
                                : of(client).empty(shape_of(shape, rank), to_dtype(dtype), from_c(placement));
  });
}

tensord_code tensord_client_zeros(const tensord_client* client, const int64_t* shape, size_t rank, tensord_dtype dtype,
                                  const tensord_placement* placement, tensord_tensor** result) {
  return produce_handle(result,
                        [&] { return of(client).zeros(shape_of(shape, rank), to_dtype(dtype), from_c(placement)); });
}

tensord_code tensord_client_from_data(const tensord_client* client, const void* data, const int64_t* shape, size_t rank,
                                      tensord_dtype dtype, const tensord_placement* placement,
                                      tensord_tensor** result) {
  return produce_handle(
      result, [&] { return of(client).tensor(data, shape_of(shape, rank), to_dtype(dtype), from_c(placement)); });
}

tensord_code tensord_client_tensor(const tensord_client* client, const tensord_tensor* source,
                                   const tensord_placement* placement, tensord_tensor** result) {
  return produce_handle(result, [&] { return of(client).tensor(of(source), from_c(placement)); });
}

tensord_code tensord_client_put(const tensord_client* client, const char* name, const tensord_value* value,
                                const tensord_put_options* options, uint64_t* revision) {
  return produce_if_wanted(revision,
                           [&] { return of(client).put(need(name, "the name"), of(value), from_c(options)); });
}

tensord_code tensord_client_put_if_revision(const tensord_client* client, const char* name, const tensord_value* value,
                                            uint64_t if_revision, const tensord_put_options* options,
                                            uint64_t* revision) {
  return produce_if_wanted(revision, [&] {
    return of(client).put_if_revision(need(name, "the name"), of(value), if_revision, from_c(options));
  });
}

tensord_code tensord_client_patch(const tensord_client* client, const char* name, const tensord_value* tensors,
                                  const tensord_patch_options* options, uint64_t* revision) {
  return produce_if_wanted(revision, [&] {
    if (!of(tensors).is_bundle()) fail(Code::invalid_argument, "a patch is a bundle; use tensord_value_from_bundle()");
    return of(client).patch(need(name, "the name"), of(tensors).bundle(), from_c(options));
  });
}

tensord_code tensord_client_get(const tensord_client* client, const char* name, const tensord_get_options* options,
                                tensord_value** result) {
  return produce_handle(result, [&] { return of(client).get(need(name, "the name"), from_c(options)); });
}

tensord_code tensord_client_get_or_put(const tensord_client* client, const char* name,
                                       tensord_code (*make)(void* context, tensord_value** made), void* context,
                                       const tensord_get_or_put_options* options, tensord_value** result) {
  return produce_handle(result, [&] {
    need(make, "the callback");
    return of(client).get_or_put(
        need(name, "the name"), [&] { return made_by(make, context); }, from_c(options));
  });
}

tensord_code tensord_client_load(const tensord_client* client, const char* name, const char* path,
                                 const tensord_load_options* options, tensord_value** result) {
  return produce_handle(
      result, [&] { return of(client).load(need(name, "the name"), need(path, "the path"), from_c(options)); });
}

tensord_code tensord_client_put_persistent(const tensord_client* client, const char* name, const tensord_value* value,
                                           const tensord_put_options* options, uint64_t* revision) {
  return produce_if_wanted(
      revision, [&] { return of(client).put(need(name, "the name"), of(value), from_c(options), Persist::yes); });
}

tensord_code tensord_client_put_if_revision_persistent(const tensord_client* client, const char* name,
                                                       const tensord_value* value, uint64_t if_revision,
                                                       const tensord_put_options* options, uint64_t* revision) {
  return produce_if_wanted(revision, [&] {
    return of(client).put_if_revision(need(name, "the name"), of(value), if_revision, from_c(options), Persist::yes);
  });
}

tensord_code tensord_client_get_or_put_persistent(const tensord_client* client, const char* name,
                                                  tensord_code (*make)(void* context, tensord_value** made),
                                                  void* context, const tensord_get_or_put_options* options,
                                                  tensord_value** result) {
  return produce_handle(result, [&] {
    need(make, "the callback");
    return of(client).get_or_put(
        need(name, "the name"), [&] { return made_by(make, context); }, from_c(options), Persist::yes);
  });
}

tensord_code tensord_client_load_persistent(const tensord_client* client, const char* name, const char* path,
                                            const tensord_load_options* options, tensord_value** result) {
  return produce_handle(result, [&] {
    return of(client).load(need(name, "the name"), need(path, "the path"), from_c(options), Persist::yes);
  });
}

tensord_code tensord_client_load_as(const tensord_client* client, const char* name, const char* path,
                                    tensord_dtype dtype, const tensord_load_options* options, tensord_value** result) {
  return produce_handle(result, [&] {
    return of(client).load_as(need(name, "the name"), need(path, "the path"), to_dtype(dtype), from_c(options));
  });
}

tensord_code tensord_client_load_as_persistent(const tensord_client* client, const char* name, const char* path,
                                               tensord_dtype dtype, const tensord_load_options* options,
                                               tensord_value** result) {
  return produce_handle(result, [&] {
    return of(client).load_as(need(name, "the name"), need(path, "the path"), to_dtype(dtype), from_c(options),
                              Persist::yes);
  });
}

tensord_code tensord_client_remove(const tensord_client* client, const char* name) {
  return attempt([&] { of(client).remove(need(name, "the name")); });
}

tensord_code tensord_client_contains(const tensord_client* client, const char* name, bool* contains) {
  return produce(contains, [&] { return of(client).contains(need(name, "the name")); });
}

tensord_code tensord_client_peek(const tensord_client* client, const char* name, tensord_value** result) {
  return produce_handle(result, [&] { return of(client).peek(need(name, "the name")); });
}

tensord_code tensord_client_share(const tensord_client* client, const tensord_value* value,
                                  const tensord_share_options* options, char** ticket) {
  return produce(ticket, [&] { return owned_text(of(client).share(of(value), from_c(options))); });
}

tensord_code tensord_client_claim(const tensord_client* client, const char* ticket, tensord_value** result) {
  return produce_handle(result, [&] { return of(client).claim(need(ticket, "the ticket")); });
}

tensord_code tensord_client_trim(const tensord_client* client, const char* pool, uint64_t* bytes) {
  return produce_if_wanted(bytes, [&] { return of(client).trim(or_empty(pool)); });
}
