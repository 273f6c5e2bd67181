// Images and DMA-BUFs. tensord.Image is in _image.py.

#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "base/fail.hpp"
#include "bindings.hpp"

namespace tensord::python {
namespace {

using namespace nb::literals;
using Planes = std::vector<std::pair<std::uint64_t, std::uint32_t>>;

Image image_argument(nb::handle object) {
  using Fields = std::tuple<std::uint32_t, std::uint32_t, std::uint32_t, Planes, std::uint64_t>;
  const auto [fourcc, width, height, planes, modifier] = nb::cast<Fields>(from_package("_image", "fields")(object));
  Image image{fourcc, width, height, {}, modifier};
  for (const auto& [offset, pitch] : planes) image.planes.push_back({offset, pitch});
  return image;
}

nb::object image_of(const PyTensor& self) {
  const std::optional<Image> image = self.tensor.image();
  if (!image) return nb::none();
  Planes planes;
  for (const Plane& plane : image->planes) planes.emplace_back(plane.offset, plane.pitch);
  return from_package("_image", "Image")(fourcc_name(image->fourcc), image->width, image->height, planes,
                                         image->modifier);
}

// It is called, and dropped, on a thread of the library.
std::function<void()> callback_argument(nb::handle callable) {
  if (callable.is_none()) return {};
  if (PyCallable_Check(callable.ptr()) == 0) fail(Code::invalid_argument, "on_release must be callable or None");
  const std::shared_ptr<PyObject> owned(callable.inc_ref().ptr(),
                                        [](PyObject* object) { python_deleter([object] { Py_DECREF(object); })(); });
  return python_deleter([owned] {
    PyObject* result = nullptr;
    acquire_or_sleep([&] { result = PyObject_CallNoArgs(owned.get()); });
    if (result == nullptr) PyErr_WriteUnraisable(owned.get());
    Py_XDECREF(result);
  });
}

PyTensor import_dma_buf(const Client& client, int descriptor, nb::handle shape, nb::handle dtype, nb::handle pool,
                        nb::handle on_release) {
  const ImportOptions options{.shape = shape.is_none() ? std::vector<std::int64_t>() : dims_argument(shape, "a shape"),
                              .dtype = dtype_argument(dtype),
                              .pool = pool.is_none() ? "" : text_argument(pool, "a pool"),
                              .on_release = callback_argument(on_release)};
  return {without_gil([&] { return client.import_dma_buf(descriptor, options); })};
}

// For pickle, which has the elements without the rows' padding.
PyTensor with_image(const PyTensor& pixels, nb::handle described) {
  const Image image = image_argument(described);
  const Tensor& source = pixels.tensor;
  // Only an image of one plane has its pixels as its elements. Any other has all its bytes.
  if (source.shape().size() == 1) return {source.as_image(image), pixels.meta, pixels.revision};
  const Tensor padded = zeros({image.height, image.planes.at(0).pitch}, DType::uint8).as_image(image);
  padded.copy_from(source);
  return {padded.clone(), pixels.meta, pixels.revision};
}

}  // namespace

void bind_devices(nb::module_& module) {
  nb::borrow<nb::class_<PyTensor>>(module.attr("Tensor"))
      .def_prop_ro("image", image_of, "Its Image, with offsets from the start of the buffer; None if it is not one.")
      .def(
          "as_image",
          [](const PyTensor& self, nb::handle image) { return PyTensor{self.tensor.as_image(image_argument(image))}; },
          "image"_a.none(),
          "Views a contiguous tensor's bytes as a picture. Rows have no padding unless the planes give a pitch.")
      .def(
          "plane", [](const PyTensor& self, std::int64_t index) { return PyTensor{self.tensor.plane(index)}; },
          "index"_a, "One plane of an image, as rows by columns and, if it has several, by channels.")
      .def(
          "export_dma_buf", [](const PyTensor& self) { return self.tensor.export_dma_buf(); },
          "A new descriptor of a dma tensor's buffer, which you close. Keep the tensor while a device uses it.");

  module.def("parse_fourcc", [](nb::handle name) { return parse_fourcc(text_argument(name, "a fourcc")); });
  module.def("with_image", with_image);
  module.def("fourcc_name", fourcc_name);
  module.def(
      "empty_image",
      [](const Client& client, nb::handle image, const nb::tuple& where) {
        const Placement placement = placement_argument(where);
        return PyTensor{
            without_gil([&, wanted = image_argument(image)] { return client.empty_image(wanted, placement); })};
      },
      "client"_a, "image"_a.none(), "where"_a);
  module.def("import_dma_buf", import_dma_buf, "client"_a, "fd"_a, "shape"_a.none(), "dtype"_a.none(), "pool"_a.none(),
             "on_release"_a.none());
}

}  // namespace tensord::python
