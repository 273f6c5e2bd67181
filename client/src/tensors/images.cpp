// Tensors that are pictures.

#include "buffers/placement.hpp"
#include "session/client_state.hpp"
#include "tensors/tensor_access.hpp"

namespace tensord {

using detail::state_of;
using detail::TensorState;

Tensor Client::empty_image(const Image& image, const Placement& placement) const {
  PlacedImage placed = place_new_image(image);
  const std::uint64_t length = placed.layout.offset() + padded_size(placed.image, placed.layout);
  return detail::make_tensor(
      {.storage = allocate(detail::Home(detail::ClientState::of(*this)), placement, length, detail::Fill::anything),
       .layout = std::move(placed.layout),
       .image = placed.image});
}

Tensor Tensor::as_image(const Image& image) const {
  const TensorState& state = state_of(*this);
  if (!state.layout.contiguous())
    fail(Code::invalid_argument, "as_image() needs a contiguous tensor; give it all the bytes, and the rows' pitch");
  const std::uint64_t first = state.layout.offset();
  PlacedImage placed = place_image_in(image, {first, first + state.layout.nbytes()});
  Tensor view = view_of(state, std::move(placed.layout));
  detail::TensorAccess::raw(view).image = placed.image;
  return view;
}

std::optional<Image> Tensor::image() const {
  const TensorState& state = state_of(*this);
  return state.image ? std::optional(describe_image(state.image, state.layout)) : std::nullopt;
}

Tensor Tensor::plane(std::int64_t index) const {
  const TensorState& state = state_of(*this);
  return view_of(state, plane_layout(state.image, state.layout, index));
}

}  // namespace tensord
