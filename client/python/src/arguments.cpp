#include "base/fail.hpp"
#include "base/text.hpp"
#include "bindings.hpp"
#include "kept_streams.hpp"

namespace tensord::python {
namespace {

[[noreturn]] void fail_type(nb::handle object, std::string_view what, const char* wanted) {
  PyErr_Clear();
  std::string shown = nb::repr(object).c_str();
  if (PyUnicode_CheckExact(object.ptr())) shown = shown.substr(1, shown.size() - 2);
  fail(Code::invalid_argument, what, " must be ", wanted, ", not the ", nb::inst_name(object).c_str(), " ",
       quote(shown));
}

// Valid as long as the object.
std::string_view text_of(nb::handle object, std::string_view what) {
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(object.ptr(), &size);
  if (text == nullptr)
    fail_type(object, what, PyUnicode_Check(object.ptr()) ? "text that UTF-8 can encode" : "a string");
  return {text, static_cast<std::size_t>(size)};
}

std::int64_t integer_of(nb::handle object, const char* what) {
  const long long value = PyLong_AsLongLong(object.ptr());
  if (value == -1 && PyErr_Occurred() != nullptr) {
    fail_type(object, what,
              PyErr_ExceptionMatches(PyExc_OverflowError) != 0 ? "integers that do not overflow 64 bits" : "integers");
  }
  return value;
}

}  // namespace

std::string text_argument(nb::handle object, const char* what) { return std::string(text_of(object, what)); }

std::vector<std::int64_t> dims_argument(nb::handle object, const char* what) {
  if (PySequence_Check(object.ptr()) == 0 || PyUnicode_Check(object.ptr())) return {integer_of(object, what)};
  std::vector<std::int64_t> dims;
  for (const nb::handle item : object) dims.push_back(integer_of(item, what));
  return dims;
}

DType dtype_argument(nb::handle object) {
  if (PyUnicode_Check(object.ptr())) return parse_dtype(text_of(object, "a dtype"));
  return parse_dtype(text_of(from_package("_foreign", "dtype_name")(object), "a dtype"));
}

Seconds seconds_argument(nb::handle object) {
  if (object.is_none()) return kForever;
  const double seconds = PyFloat_AsDouble(object.ptr());
  if (PyErr_Occurred() != nullptr) fail_type(object, "a time", "a number of seconds or None");
  return Seconds(seconds);
}

Meta meta_argument(nb::handle object) {
  Meta meta;
  if (object.is_none()) return meta;
  if (!nb::hasattr(object, "items")) fail_type(object, "meta", "a mapping of strings to strings");
  for (const nb::handle item : object.attr("items")()) {
    const std::string key(text_of(item[0], "a key of meta"));
    const nb::object text = item[1];
    meta[key] = text_of(text, cat("the meta under ", quote(key)));
  }
  return meta;
}

std::uint32_t claims_argument(std::int64_t claims) {
  if (claims < 1 || claims > UINT32_MAX)
    fail(Code::invalid_argument, "claims must be 1 to ", UINT32_MAX, ", not ", claims);
  return static_cast<std::uint32_t>(claims);
}

void* stream_argument(nb::handle object) {
  if (object.is_none()) return nullptr;
  // As torch and CuPy name the handle.
  const std::int64_t handle =
      integer_of(nb::getattr(object, "cuda_stream", nb::getattr(object, "ptr", object)), "streams");
  // Anything above the default streams' numbers is an address, which the driver follows unchecked.
  if (handle < 0 || (handle > 2 && handle < 4096))
    fail(Code::invalid_argument, handle, " is not a CUDA stream's handle");
  if (handle > 2 && PyIndex_Check(object.ptr()) == 0) keep_stream(reinterpret_cast<void*>(handle), object);
  return handle == 1 ? nullptr : reinterpret_cast<void*>(handle);
}

Placement placement_argument(nb::handle pool, nb::handle memory, nb::handle device, nb::handle stream,
                             nb::handle timeout) {
  Placement placement{.timeout = seconds_argument(timeout)};
  if (!pool.is_none()) placement.pool = text_of(pool, "pool");
  if (!memory.is_none()) placement.memory = parse_memory(text_of(memory, "memory"));
  // A torch.device prints as its name.
  if (!device.is_none()) placement.device = text_of(nb::str(device), "device");
  placement.stream = stream_argument(stream);
  return placement;
}

Placement placement_argument(const nb::tuple& where) {
  return placement_argument(where[0], where[1], where[2], where[3], where[4]);
}

nb::tuple to_tuple(Dims dims) {
  auto tuple = nb::steal<nb::tuple>(PyTuple_New(std::ssize(dims)));
  for (std::size_t axis = 0; axis < dims.size(); ++axis)
    PyTuple_SetItem(tuple.ptr(), static_cast<Py_ssize_t>(axis), nb::int_(dims[axis]).release().ptr());
  return tuple;
}

std::uint32_t count_argument(nb::handle object, const char* what) {
  const long long count = PyLong_AsLongLong(object.ptr());
  if (count < 0 || count > UINT32_MAX) {
    PyErr_Clear();
    fail(Code::invalid_argument, what, " must be a count, not ", quote(nb::repr(object).c_str()));
  }
  return count;
}

std::optional<std::uint32_t> optional_count_argument(nb::handle object, const char* what) {
  return object.is_none() ? std::nullopt : std::optional(count_argument(object, what));
}

}  // namespace tensord::python
