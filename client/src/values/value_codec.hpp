#pragma once

#include <span>

#include "tensors/tensor_access.hpp"
#include "wire/messages.hpp"

// Between values and the index and annotations that describe them on the wire.
namespace tensord::detail {

class Session;
struct Response;

void append_to_index(wire::Index& index, std::string_view key, const TensorState& tensor, std::uint32_t part);
// The encoded index of a value that is this tensor alone.
std::string index_of_single(const TensorState& tensor);

// The layout of the one tensor in an encoded index, or nothing if that is not what it is.
std::optional<Layout> single_layout(std::string_view index);

// Throws unless the meta is within its limits.
void check_meta(const Meta& meta);

// A copy of a buffer's bytes, because a writer of its pool could change them while they are parsed.
std::string text_in(const StorageRef& buffer);

// The value that the content describes, with its meta. Throws `invalid_argument` unless it lies inside the parts.
Value decode_content(const wire::Content& content, std::span<const StorageRef> parts, std::uint64_t revision = 0,
                     wire::Annotations* annotations = nullptr);

// The buffers of values that others have published.
std::vector<StorageRef> receive_parts(Session& session, std::span<const wire::Grant> grants, Response& response);

// The value in a Found reply, or the reply's failure. Whoever wrote its index is trusted with nothing: each tensor is
// checked against its buffer. `annotations` gets what is not meta.
Value receive_value(Session& session, Response& response, wire::Annotations* annotations = nullptr);

}  // namespace tensord::detail
