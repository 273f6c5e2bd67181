#pragma once

#include <tensord/client.hpp>

#include "wire/messages.hpp"

// The forms of load and get_or_put that the Python package needs besides the public ones. Each sets `source` to the
// annotations of the very revision that it returns, since a second look at the name could find another.
namespace tensord::detail {

class ClientState;

// Files of a format that only the caller can read, such as torch's pickles.
struct ForeignFiles {
  std::vector<std::string> paths;  // Absolute. The first is the index or the single file.
  std::optional<DType> dtype;      // What `read` converts floats to.
  std::function<Value()> read;
};

// `Client::load`, or with a dtype `Client::load_as`.
Value load(ClientState& client, std::string_view name, const std::string& path, std::optional<DType> dtype,
           const LoadOptions& options, Persist persist, wire::Annotations& source);

// The same for foreign files. The options' `progress` is not called.
Value load_foreign(ClientState& client, std::string_view name, const ForeignFiles& files, const LoadOptions& options,
                   Persist persist, wire::Annotations& source);

// `Client::get_or_put`, which gives what it publishes this fingerprint. Unlike the meta, that does not outlast a patch.
Value get_or_put(ClientState& client, std::string_view name, const std::function<Value()>& make,
                 const GetOrPutOptions& options, Persist persist, const std::string& fingerprint,
                 wire::Annotations& source);

}  // namespace tensord::detail
