// The client's calls that make, publish and fetch values.

#include <algorithm>

#include "base/version.hpp"
#include "buffers/placement.hpp"
#include "buffers/unmapper.hpp"
#include "connection/time_limit.hpp"
#include "session/client_state.hpp"
#include "values/incoming.hpp"
#include "values/outgoing.hpp"
#include "values/retention.hpp"
#include "values/value_codec.hpp"
#include "wire/limits.hpp"

namespace tensord {

using detail::ClientState;
using detail::Response;
using detail::Session;

namespace {

Tensor allocate_tensor(const Client& client, Dims shape, DType dtype, const Placement& placement, detail::Fill fill) {
  Layout layout(dtype, shape);
  return detail::make_tensor(
      {allocate(detail::Home(ClientState::of(client)), placement, layout.nbytes(), fill), std::move(layout)});
}

[[gnu::noinline]] void allocate_by_default(const Client& client, Dims shape, DType dtype, Tensor& tensor) {
  tensor = allocate_tensor(client, shape, dtype, {}, detail::Fill::anything);
}

}  // namespace

Client connect(const ConnectOptions& options) { return ClientState::connect(options); }

std::string_view version() { return release_version(); }

void Client::close() noexcept {
  if (state_) state_->close();
}

bool detail::allocate_at_once(const Client& client, Dims shape, DType dtype, Tensor& tensor) {
  Session* session = ClientState::of(client).live_session();
  TensorState& state = TensorAccess::raw(tensor);
  if (session == nullptr || !state.layout.try_assign(dtype, shape)) return false;
  state.storage.adopt_into_empty(session->reuse(session->default_pool(), state.layout.nbytes()));
  return static_cast<bool>(state.storage);
}

[[gnu::flatten]] Tensor Client::empty(Dims shape, DType dtype) const {
  Tensor tensor;
  if (!detail::allocate_at_once(*this, shape, dtype, tensor)) allocate_by_default(*this, shape, dtype, tensor);
  return tensor;
}

Tensor Client::empty(Dims shape, DType dtype, const Placement& placement) const {
  return allocate_tensor(*this, shape, dtype, placement, detail::Fill::anything);
}

Tensor Client::zeros(Dims shape, DType dtype, const Placement& placement) const {
  return allocate_tensor(*this, shape, dtype, placement, detail::Fill::zeros);
}

Tensor Client::tensor(const void* data, Dims shape, DType dtype, const Placement& placement) const {
  return tensor(wrap(data, shape, dtype), placement);
}

Tensor Client::tensor(const Tensor& source, const Placement& placement) const {
  return copy_of(source, detail::Home(ClientState::of(*this)), placement);
}

std::uint64_t Client::put(std::string_view name, const Value& value, const PutOptions& options) const {
  return put(name, value, options, Persist::no);
}

std::uint64_t Client::put(std::string_view name, const Value& value, const PutOptions& options, Persist persist) const {
  wire::Put request = detail::put_request(name, options, options.writable, persist);
  request.conditional = !options.replace;
  const detail::TimeLimit limit(options.placement.timeout);
  return detail::put(session_for(ClientState::of(*this), value), request, value, {.meta = options.meta},
                     options.placement);
}

std::uint64_t Client::put_if_revision(std::string_view name, const Value& value, std::uint64_t revision,
                                      const PutOptions& options, Persist persist) const {
  if (!options.replace)
    fail(Code::invalid_argument,
         "the revision says what may be replaced, so leave replace true; 0 allows only a new name");
  wire::Put request = detail::put_request(name, options, options.writable, persist);
  request.exactly = true;
  request.replace_up_to = revision;
  return detail::put(session_for(ClientState::of(*this), value), request, value, {.meta = options.meta},
                     options.placement);
}

Value Client::get(std::string_view name, const GetOptions& options) const {
  return detail::get(ClientState::of(*this), name, options, nullptr);
}

void Client::remove(std::string_view name) const {
  wire::check_name(name);
  ClientState::of(*this).session().ask<wire::Done>(wire::Remove{std::string(name)});
}

std::string Client::share(const Value& value, const ShareOptions& options) const {
  const detail::TimeLimit limit(options.placement.timeout);
  return detail::share(session_for(ClientState::of(*this), value), value, options);
}

Value Client::claim(std::string_view ticket) const {
  // Tickets travel through files, pipes and terminals, which add white space.
  constexpr std::string_view kSpace = " \t\r\n";
  ticket.remove_prefix(std::min(ticket.find_first_not_of(kSpace), ticket.size()));
  ticket = ticket.substr(0, ticket.find_last_not_of(kSpace) + 1);
  wire::check_text("ticket", ticket);
  Session& session = ClientState::of(*this).session();
  Response response = session.call(wire::Claim{std::string(ticket)});
  return receive_value(session, response);
}

std::uint64_t Client::trim(std::string_view pool) const {
  wire::check_text("pool's name", pool);
  Session& session = ClientState::of(*this).session();
  const std::uint64_t bytes = session.ask<wire::Trimmed>(wire::Trim{std::string(pool)}).bytes;
  const auto is_on_device = [&](const wire::Pool& any) {
    return (pool.empty() || any.name == pool) && !any.device.empty();
  };
  // The caller may want a GPU's memory for itself next. The call drops what the trim has revoked from the cache.
  if (bytes != 0 && std::ranges::any_of(session.pools(), is_on_device)) {
    session.call(wire::GetStatus{});
    detail::await_background_destruction(later_by(monotonic_now(), detail::kPatience));
  }
  return bytes;
}

}  // namespace tensord
