// Hands tensors to torch, many at a time.

#include <algorithm>
#include <unordered_map>

#include "base/fail.hpp"
#include "bindings.hpp"
#include "devices/streams.hpp"
#include "tensors/private_view.hpp"
#include "tensors/tensor_access.hpp"

namespace tensord::python {
namespace {

using namespace nb::literals;

// Where the tensors of one export lie, and which of them torch still has. It keeps none of them alive. torch takes
// microseconds to tell either of a storage, and a model has hundreds.
class Exports {
 public:
  // The consumer is to keep the result for as long as it keeps the tensor.
  std::shared_ptr<const void> add(const Tensor& tensor) {
    const ByteRange extent = detail::state_of(tensor).layout.extent();
    const auto token = std::make_shared<char>();
    entries_.push_back(
        {extent.empty() ? 0 : reinterpret_cast<std::uintptr_t>(tensor.raw_data()), extent.size(), token});
    return token;
  }

  [[nodiscard]] nb::list addresses() const {
    nb::list addresses;
    for (const Entry& entry : entries_) addresses.append(entry.address);
    return addresses;
  }

  // By address, a storage's key and size. Of those that begin at one address, the first of the longest counts.
  [[nodiscard]] nb::dict storages(const nb::list& keys) const {
    std::unordered_map<std::uintptr_t, std::uint64_t> longest(entries_.size());
    nb::dict storages;
    for (std::size_t index = 0; index < entries_.size(); ++index) {
      const Entry& entry = entries_[index];
      if (entry.size <= longest[entry.address]) continue;
      longest[entry.address] = entry.size;
      storages[nb::int_(entry.address)] = nb::make_tuple(keys[index], entry.size);
    }
    return storages;
  }

  // The runs of addresses that they cover, if gaps of up to `gap` bytes are closed.
  [[nodiscard]] nb::list ranges(std::uint64_t gap) const {
    std::vector<ByteRange> all;
    for (const Entry& entry : entries_) {
      if (entry.size != 0) all.push_back({entry.address, entry.address + entry.size});
    }
    std::ranges::sort(all, {}, &ByteRange::begin);
    nb::list ranges;
    for (auto next = all.begin(); next != all.end();) {
      ByteRange run = *next;
      for (; next != all.end() && next->begin <= run.end + gap; ++next) run.end = std::max(run.end, next->end);
      ranges.append(nb::make_tuple(run.begin, run.end));
    }
    return ranges;
  }

  [[nodiscard]] nb::set living_addresses() const {
    nb::set addresses;
    for (const Entry& entry : entries_) {
      if (entry.size != 0 && !entry.token.expired()) addresses.add(entry.address);
    }
    return addresses;
  }

 private:
  struct Entry {
    std::uintptr_t address;
    std::uint64_t size;
    std::weak_ptr<const void> token;
  };

  std::vector<Entry> entries_;
};

// `source` is a bundle, or an iterable of tensors.
template <class Visit>
void for_each_tensor(nb::handle source, const Visit& visit) {
  if (nb::isinstance<PyBundle>(source)) {
    for (const Bundle::Entry& entry : nb::cast<const PyBundle&>(source).bundle) visit(entry.second);
  } else {
    for (const nb::handle object : source) visit(nb::cast<const PyTensor&>(object).tensor);
  }
}

nb::list dtypes_of(nb::handle source) {
  std::map<DType, nb::object> names;
  nb::list dtypes;
  for_each_tensor(source, [&](const Tensor& tensor) {
    nb::object& name = names[tensor.dtype()];
    if (!name.is_valid()) name = nb::cast(to_string(tensor.dtype()));
    dtypes.append(name);
  });
  return dtypes;
}

Tensor without_negative_strides(const Tensor& tensor) {
  const Dims strides = tensor.strides();
  if (std::none_of(strides.begin(), strides.end(), [](std::int64_t stride) { return stride < 0; })) return tensor;
  if (tensor.is_contiguous()) return tensor.view(tensor.shape());
  if (tensor.writable()) fail(Code::unsupported, "torch has no negative strides; clone() the tensor first");
  return detail::is_on_device(tensor) ? tensor.clone() : tensor.clone({.memory = Memory::mem});
}

// Floats of 8 bits, and pairs of those of 4, go as uint8, because older versions of torch take no other through DLPack.
Tensor as_torch_has_it(Tensor tensor) {
  if (tensor.dtype() <= DType::complex128) return tensor;
  const Tensor paired = in_pairs(tensor);
  if (paired.dtype() == DType::float4_e2m1fn)
    fail(Code::unsupported, "torch has 4-bit floats only in pairs along the last axis");
  return detail::reinterpreted(paired, DType::uint8);
}

// Legacy capsules, which every torch takes, of memory that it may write if it is the host's. `stream_on` gives the
// stream that torch has on a device.
nb::list torch_capsules(nb::handle source, const nb::callable& stream_on, Exports* exports) {
  std::vector<Tensor> tensors;
  tensors.reserve(nb::len_hint(source));
  for_each_tensor(source, [&](const Tensor& tensor) { tensors.push_back(without_negative_strides(tensor)); });
  for (const Tensor& tensor : tensors) {
    if (!detail::is_on_device(tensor)) continue;
    tensor.use_on(stream_argument(stream_on(tensor.device())));
    // torch's record_stream() does nothing for memory that is not its own.
    detail::mark_exported(*detail::state_of(tensor).storage);
  }
  nb::list capsules;
  for (Tensor& view : without_gil([&] { return detail::private_views(tensors, true); })) {
    const Tensor tensor = as_torch_has_it(std::move(view));
    capsules.append(to_capsule(tensor, false, 0, exports != nullptr ? exports->add(tensor) : nullptr));
  }
  return capsules;
}

}  // namespace

void bind_torch_export(nb::module_& module) {
  nb::class_<Exports>(module, "Exports")
      .def(nb::init<>())
      .def("addresses", &Exports::addresses)
      .def("storages", &Exports::storages)
      .def("ranges", &Exports::ranges)
      .def("living_addresses", &Exports::living_addresses);
  module.def("dtypes_of", dtypes_of);
  module.def("torch_capsules", torch_capsules, "tensors"_a, "stream_on"_a, "exports"_a.none() = nb::none());
}

}  // namespace tensord::python
