// Who else holds a tensor: counts, versions, tickets and gradients.

#include "buffers/local_storage.hpp"
#include "buffers/placement.hpp"
#include "session/session.hpp"
#include "values/outgoing.hpp"
#include "values/value_codec.hpp"

namespace tensord {

using detail::PoolStorage;
using detail::state_of;
using detail::TensorState;

std::uint64_t Tensor::version() const { return state_of(*this).storage->control().cell->version(); }

std::uint64_t Tensor::increment_version() const {
  return detail::writable_state_of(*this).storage->control().cell->increment_version();
}

std::uint64_t Tensor::ref_count() const {
  detail::Storage& storage = *state_of(*this).storage;
  PoolStorage* pooled = as_pool_storage(storage);
  return pooled != nullptr ? pooled->ref_count() : storage.handles();
}

bool Tensor::can_mut() const { return writable() && state_of(*this).storage->handles() == 1 && ref_count() == 1; }

Tensor& Tensor::make_mut() {
  if (!can_mut()) *this = clone();
  return *this;
}

void Tensor::reclaim(Seconds timeout) const {
  if (PoolStorage* pooled = as_pool_storage(*state_of(*this).storage))
    return pooled->reclaim(from_seconds(timeout.count()));
  detail::writable_state_of(*this);
}

std::string Tensor::share(const ShareOptions& options) const {
  const detail::Home home(*state_of(*this).storage);
  return detail::share(home.session(), *this, options);
}

Tensor Tensor::grad() const {
  const TensorState& state = state_of(*this);
  PoolStorage* pooled = as_pool_storage(*state.storage);
  if (pooled == nullptr) return as_local_storage(*state.storage)->gradient();
  if (!pooled->left_process() && !pooled->may_be_held_elsewhere()) return {};
  detail::Response response = pooled->session().call(wire::GetGradient{pooled->require_hold(), state.base});
  if (std::holds_alternative<wire::Done>(response.reply.result)) return {};
  return receive_value(pooled->session(), response).tensor();
}

void Tensor::set_grad(const Tensor& gradient) const {
  const TensorState& state = state_of(*this);
  if (gradient && gradient.shape() != shape()) {
    fail(Code::invalid_argument, "a gradient of shape ", format_dims(gradient.shape()), " does not match the tensor's ",
         format_dims(shape()));
  }
  if (gradient && state.is_view) fail(Code::invalid_argument, "a view shares its base's gradient; set it on the base");
  PoolStorage* pooled = as_pool_storage(*state.storage);
  if (pooled == nullptr) return as_local_storage(*state.storage)->set_gradient(gradient);

  pooled->mark_left_process();
  if (!gradient)
    return static_cast<void>(pooled->session().ask<wire::Done>(wire::SetGradient{pooled->require_hold(), state.base}));
  detail::Outgoing outgoing(pooled->session(), gradient, {}, near(*pooled, {}));
  pooled->session().ask<wire::Done>(wire::SetGradient{pooled->require_hold(), state.base, outgoing.describe()});
}

}  // namespace tensord
