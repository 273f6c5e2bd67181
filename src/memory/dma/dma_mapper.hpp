#pragma once

#include "memory/mapper.hpp"

namespace tensord::memory {

const Mapper& dma_mapper();

// These take a mapping that it has made.

// From now on a device may be working on the buffer, so that its fences are looked at.
void note_device_use(Mapping& mapping);
// Another descriptor for the DMA-BUF, for a device.
Fd export_dma_buf(Mapping& mapping);

}  // namespace tensord::memory
