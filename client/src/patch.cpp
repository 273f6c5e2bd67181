// The daemon does not look into values, so a patch is a get and then a put of exactly the next revision. If another
// writer comes in between, it starts again.

#include "base/interrupt.hpp"
#include "connection/time_limit.hpp"
#include "session/client_state.hpp"
#include "values/incoming.hpp"
#include "values/outgoing.hpp"
#include "values/patched_bundle.hpp"
#include "values/value_codec.hpp"
#include "wire/failure.hpp"
#include "wire/limits.hpp"

namespace tensord {
namespace {

struct PatchBase {
  Value value;
  detail::StorageRef first_part;  // Even an empty bundle has one.
};

// Its object is described by one of its tensors, so a patch would change less, or more, than it seems to.
void require_not_packed(const Bundle& bundle, std::string_view name) {
  for (const auto& [key, tensor] : bundle) {
    if (key.starts_with("tensord.pack/") || key.starts_with("tensord.pickle/"))
      fail(Code::invalid_argument,
           "a packed object cannot be patched, nor be a patch; pack the whole object, and put it as ", quote(name));
  }
}

PatchBase get_patch_base(detail::Session& session, std::string_view name, const PatchOptions& options) {
  detail::Response response = detail::ask_for_present(session, name, options.timeout);
  if (response.failed_with(Code::not_found) && options.if_revision.value_or(0) != 0)
    throw wire::not_at_revision(name, *options.if_revision);

  const wire::Found& found = response.as<wire::Found>();
  const std::vector<detail::StorageRef> parts = receive_parts(session, found.grants, response);
  if (options.if_revision.value_or(found.revision) != found.revision)
    throw wire::not_at_revision(name, *options.if_revision);
  Value value = detail::decode_content(found.content, parts, found.revision);
  if (!value.is_bundle())
    fail(Code::invalid_argument, "the name ", quote(name),
         " holds a single tensor, and only a bundle can be patched; put it anew");
  require_not_packed(value.bundle(), name);
  if (!found.grants.front().frozen)
    fail(Code::invalid_argument, "the name ", quote(name),
         " is writable, and so cannot be patched; write its tensors in place");
  return {std::move(value), parts.front()};
}

}  // namespace

std::uint64_t Client::patch(std::string_view name, const Bundle& tensors, const PatchOptions& options) const {
  wire::check_name(name);
  detail::check_meta(options.meta);
  require_not_packed(tensors, name);
  const detail::TimeLimit limit(options.timeout);
  detail::Session& session = session_for(detail::ClientState::of(*this), tensors);
  if (!session.has_feature(wire::kPatch))
    fail(Code::unsupported, "this daemon is too old to patch a name; upgrade it, or put the whole bundle");

  detail::PatchedBundle patched(session, tensors, options);
  while (true) {
    const PatchBase base = get_patch_base(session, name, options);
    const Bundle bundle = patched.on(base.value.bundle(), *base.first_part);
    // It no longer is what its files hold, so of the annotations only the meta stays.
    wire::Annotations annotations{.meta = options.meta};
    annotations.meta.insert(base.value.meta().begin(), base.value.meta().end());
    const wire::Put request{
        .name = std::string(name), .replace_up_to = base.value.revision(), .exactly = true, .keep_retention = true};
    const Placement placement{.pool = bundle.empty() ? detail::pool_beside(*base.first_part) : "",
                              .stream = options.stream,
                              .timeout = options.timeout};
    try {
      return detail::put(session, request, bundle, annotations, placement);
    } catch (const Error& error) {
      if (error.code() != Code::changed || options.if_revision) throw;
    }
    check_interrupt();
  }
}

}  // namespace tensord
