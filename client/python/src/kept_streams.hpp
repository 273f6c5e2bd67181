#pragma once

#include <nanobind/nanobind.h>

namespace tensord::python {

// Keeps a library's stream object alive for as long as a buffer remembers its handle, which would otherwise be
// destroyed with it. It needs the GIL.
void keep_stream(void* handle, nanobind::handle object);

}  // namespace tensord::python
