#pragma once

#include "connection.hpp"

// What the sink offers upstream, so that frames are made in a pool of tensord. Any thread may use them.
namespace tensord::gst {

// It waits for room in the pool until `sink` flushes. If it cannot have pool memory it gives ordinary memory, and the
// sink reports the cause when it fails to copy that.
Owned<GstAllocator> new_allocator(GstElement* sink, const std::shared_ptr<const Client>& client, std::string pool);

// Frames for these caps, from that allocator. Empty if the caps are not those of raw video.
Owned<GstBufferPool> new_frame_pool(GstAllocator* allocator, GstCaps* caps, guint size);

}  // namespace tensord::gst
