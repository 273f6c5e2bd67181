#include "values/packing.hpp"

#include <algorithm>

#include "base/sizes.hpp"

namespace tensord::detail {
namespace {

ByteRange addresses_of(const TensorState& tensor) {
  const auto start = reinterpret_cast<std::uintptr_t>(tensor.storage->data());
  const ByteRange extent = tensor.layout.extent();
  return {start + extent.begin, start + extent.end};
}

bool same_view(const TensorState& one, const TensorState& other) {
  return one.first_element() == other.first_element() && one.layout.dtype() == other.layout.dtype() &&
         one.layout.shape() == other.layout.shape() && one.layout.strides() == other.layout.strides();
}

}  // namespace

Packing::Packing(std::vector<TensorState*> tensors) : tensors_(std::move(tensors)) {
  // Tensors without elements go last, so that they cannot split a group.
  const auto by_address = [](const TensorState* a, const TensorState* b) {
    return std::pair(a->layout.elements() == 0, addresses_of(*a).begin) <
           std::pair(b->layout.elements() == 0, addresses_of(*b).begin);
  };
  // Sorting would allocate even for one.
  if (tensors_.size() > 1) std::stable_sort(tensors_.begin(), tensors_.end(), by_address);

  std::vector<Group> overlapping;
  for (std::size_t index = 0; index < tensors_.size(); ++index) {
    const ByteRange addresses = addresses_of(*tensors_[index]);
    if (overlapping.empty() || !overlapping.back().addresses.overlaps(addresses))
      overlapping.push_back({index, index, addresses});
    overlapping.back().end = index + 1;
    overlapping.back().addresses.end = std::max(overlapping.back().addresses.end, addresses.end);
  }

  const auto place = [&](Group group, std::uint64_t misalignment, std::uint64_t bytes) {
    group.offset = round_up(length_, kAlignment) + misalignment;
    length_ = group.offset + bytes;
    if (length_ > kMaxBytes) fail(Code::invalid_argument, "the value is larger than ", format_bytes(kMaxBytes));
    groups_.push_back(group);
  };
  for (const Group& group : overlapping) {
    std::uint64_t separately = 0;
    std::int64_t widest = 1;
    // An image keeps its pitch, and the padding after its last row.
    std::uint64_t image_end = 0;
    for (std::size_t index = group.first; index < group.end; ++index) {
      separately = std::min(separately + tensors_[index]->layout.nbytes(), kMaxBytes);
      widest = std::max(widest, tensors_[index]->layout.item_size());
      if (const TensorState& tensor = *tensors_[index]; tensor.image)
        image_end = std::max(image_end, addresses_of(tensor).begin + padded_size(tensor.image, tensor.layout));
    }
    // Thin views of a large array, such as two of its columns, overlap in range but are better copied apart.
    if (image_end != 0 || (group.end - group.first > 1 && group.addresses.size() <= 4 * separately)) {
      place(group, group.addresses.begin % widest, std::max(group.addresses.end, image_end) - group.addresses.begin);
      continue;
    }
    for (std::size_t first = group.first, end = first; first < group.end; first = end) {
      while (end < group.end && same_view(*tensors_[first], *tensors_[end])) ++end;
      place({first, end}, 0, tensors_[first]->layout.nbytes());
    }
  }
}

void Packing::move_into(const StorageRef& buffer, void* stream) const {
  for (const Group& group : groups_) {
    TensorState& first = *tensors_[group.first];
    if (group.addresses.empty()) {
      const TensorState copy{buffer, Layout(first.layout.dtype(), first.layout.shape(), {}, group.offset),
                             static_cast<std::uint32_t>(group.first)};
      copy_elements(copy, first, stream);
      for (std::size_t index = group.first; index < group.end; ++index) *tensors_[index] = copy;
      continue;
    }
    // The range may reach beyond the first tensor's own storage, into those of the others.
    copy_elements(bytes_in(buffer, group.offset, group.addresses.size()),
                  bytes_in(first.storage, first.layout.extent().begin, group.addresses.size()), stream);
    for (std::size_t index = group.first; index < group.end; ++index) {
      TensorState& tensor = *tensors_[index];
      const std::uint64_t from_start = reinterpret_cast<std::uintptr_t>(tensor.first_element()) - group.addresses.begin;
      tensor = {buffer, tensor.layout.at_offset(group.offset + from_start), static_cast<std::uint32_t>(index), false,
                tensor.image};
    }
  }
}

}  // namespace tensord::detail
