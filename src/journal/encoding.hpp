#pragma once

#include <span>
#include <string_view>

#include "broker/state/records.hpp"
#include "journal/pool_identity.hpp"

// The contents of the journal's entries, as journal.hpp specifies them.
namespace tensord::journal {

// Bytes that grow at the end, with less checking for each byte than a std::string does.
class Bytes {
 public:
  // All the room at the end. Say with filled() how far it was used.
  std::span<char> room() { return std::span(memory_).subspan(size_); }
  [[gnu::noinline]] std::span<char> grow(const char* end, std::size_t at_least) {
    filled(end);
    memory_.resize(2 * (size_ + at_least));
    return room();
  }
  void filled(const char* end) { size_ = end - memory_.data(); }
  void clear() { size_ = 0; }
  [[nodiscard]] std::string_view view() const { return {memory_.data(), size_}; }

 private:
  std::string memory_;
  std::size_t size_ = 0;
};

void encode(const broker::Record& record, Bytes& out);
void encode(const std::vector<PoolIdentity>& pools, Bytes& out);

// Each takes its bytes from the front. It throws `unsupported` for a kind or a field that only a later format has, and
// `invalid_argument` for anything else that it cannot read.
broker::Record decode_record(std::string_view& bytes);
std::vector<PoolIdentity> decode_pools(std::string_view& bytes);

}  // namespace tensord::journal
