#pragma once

#include <tensord/client.hpp>

// The forms of load and get_or_put that the Python package needs besides the public ones.
namespace tensord::detail {

class ClientState;

// Files of a format that only the caller can read, such as torch's pickles.
struct ForeignFiles {
  std::vector<std::string> paths;  // Absolute. The first is the index or the single file.
  std::optional<DType> dtype;      // What `read` converts floats to.
  std::function<Value()> read;
};

// `Client::load` for those. The options' `progress` is not called.
Value load_foreign(ClientState& client, std::string_view name, const ForeignFiles& files, const LoadOptions& options,
                   Persist persist);

// `Client::get_or_put`, which gives what it publishes this fingerprint. Unlike the meta, that does not outlast a patch.
Value get_or_put(ClientState& client, std::string_view name, const std::function<Value()>& make,
                 const GetOrPutOptions& options, Persist persist, const std::string& fingerprint);

struct Provenance {
  std::string path;         // Empty unless it was loaded.
  std::string fingerprint;  // Empty for a value that was put or patched.
};

// Both are empty if the name no longer has this revision.
Provenance provenance_of(ClientState& client, std::string_view name, std::uint64_t revision);

}  // namespace tensord::detail
