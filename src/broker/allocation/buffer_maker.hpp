#pragma once

#include "broker/lifetime/holds.hpp"
#include "broker/pools/placement.hpp"

namespace tensord::broker {

// Makes a buffer in a given spot, with its control cell and its first hold. The cell is reset before the client hears
// of the buffer, but only once the records are safe: if they were lost, the cell might still be its previous buffer's.
class BufferMaker {
 public:
  BufferMaker(Context& context, Segments& segments, Holds& holds)
      : context_(context), segments_(segments), holds_(holds) {}

  // It is writable, and charged to the client's user.
  wire::Grant make(ClientId client, std::uint64_t length, Spot spot);
  // The caller gives it a daemon reference.
  BufferId make_unheld(Uid charged_to, std::uint64_t length, Spot spot);
  void reset_cell_later(BufferId buffer) { cells_to_reset_.push_back(buffer); }
  void publish();

 private:
  Context& context_;
  Segments& segments_;
  Holds& holds_;
  std::vector<BufferId> cells_to_reset_;
};

}  // namespace tensord::broker
