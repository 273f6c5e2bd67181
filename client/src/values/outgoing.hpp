#pragma once

#include "tensors/tensor_access.hpp"
#include "wire/messages.hpp"

namespace tensord::detail {

class ClientState;
class Session;
struct Response;

// A value on its way to the daemon. Its tensors that are not in the session's pools are copied into one buffer there.
class Outgoing {
 public:
  Outgoing(Session& session, const Value& value, const wire::Annotations& annotations, Placement placement);

  Outgoing(const Outgoing&) = delete;
  Outgoing& operator=(const Outgoing&) = delete;
  [[gnu::noinline]] ~Outgoing() = default;

  // Lists its buffers as parts(), and waits for the devices' work on them.
  wire::Content gather();
  // What gather() has returned, with a hold for each part.
  wire::Value with_holds(wire::Content content);
  wire::Value describe() { return with_holds(gather()); }
  [[nodiscard]] std::span<const StorageRef> parts() const { return parts_; }
  // Null for a bundle.
  [[nodiscard]] const TensorState* single() const { return content_.bundle ? nullptr : &entries_.front().tensor; }
  // Beside the tensors, so that whoever may read them may read it.
  StorageRef allocate_beside(std::uint64_t length);
  void add_part(std::string_view bytes);
  // These refer to the parts of the last description.
  void replace_by_copies(const std::vector<std::uint32_t>& parts);
  void freeze(bool confirmed);

 private:
  struct Entry {
    std::string_view key;
    TensorState tensor;
  };

  void copy_into_pool(std::vector<TensorState*> tensors, const Placement& asked);
  // Returns the encoded index.
  std::string list_parts();

  Session& session_;
  Placement placement_;
  Bundle keys_;  // Owns the entries' keys.
  std::vector<Entry> entries_;
  std::vector<StorageRef> parts_;
  wire::Content content_;
};

// Throws if the request has a field that the session's daemon would not notice.
void require_support(const Session& session, const wire::Put& request);
// Whether a Put that has had this reply may yet take effect.
bool is_in_doubt(const Response& response);

// `request` has the name and the conditions. Returns the revision.
std::uint64_t put(Session& session, const wire::Put& request, const Value& value, const wire::Annotations& annotations,
                  const Placement& placement);

// With a `sponsor`, the time to live starts only when that has ended.
std::string share(Session& session, const Value& value, const ShareOptions& options, const Session* sponsor = nullptr);

// The session of the value's first tensor that a daemon still knows of, or null.
Session* session_of(const Value& value);

// The session in which to publish it. A tensor from before the program closed its descriptors is still this client's,
// and must not be copied.
Session& session_for(ClientState& client, const Value& value);

}  // namespace tensord::detail
