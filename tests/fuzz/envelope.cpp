// A message in a link's ring, as a receiver reads it. An input is the count of its words, the words, and then what its
// buffers begin with.

#include "channel/envelope.hpp"

#include "buffers/local_storage.hpp"
#include "channel/dense_message.hpp"
#include "fuzz/harness.hpp"
#include "values/value_codec.hpp"
#include "wire/codec.hpp"

namespace tensord::fuzz {
namespace {

using namespace detail;

void insist_inside_buffer(const TensorState& tensor) {
  const ByteRange extent = tensor.layout.extent();
  INSIST(extent.empty() || extent.end <= tensor.storage->length());
}

// The shortest way must take nothing that the usual one would refuse, or read otherwise.
void insist_dense_agrees(const shared::Entry& entry, const Envelope& envelope) {
  TensorState dense;
  if (!DenseMessage::describe(dense, entry, DenseMessage::facts_in(entry))) return;
  INSIST(envelope.well_formed() && envelope.has_loan() && envelope.plain() && !envelope.has(Envelope::kRequest));
  if (dense.layout.nbytes() > 65536) return;
  TensorState usual{LocalStorage::on_heap(dense.layout.nbytes(), false)};
  envelope.unpack_plain(usual);
  INSIST(dense.layout == usual.layout && dense.base == usual.base && dense.is_view == usual.is_view && !usual.image);
}

std::string seed_of(const std::vector<std::uint64_t>& words, std::uint64_t flags, std::uint64_t high,
                    std::string text = "") {
  text.resize((text.size() + 7) / 8 * 8);
  const std::uint64_t used = 2 + words.size() + text.size() / 8;
  std::string seed =
      static_cast<char>(used) + bytes_of<std::uint64_t>(0) + bytes_of(used << 16 | flags << 24 | high << 32);
  for (const std::uint64_t word : words) seed += bytes_of(word);
  return seed + text;
}

}  // namespace

void try_input(std::string_view bytes) {
  Input input(bytes);
  shared::Entry entry{};
  const std::size_t words = input.below(shared::kMessageWords + 1);
  for (std::size_t word = 0; word < words; ++word) entry.words[word] = input.number<std::uint64_t>();
  Envelope envelope;
  envelope.read_from(entry);
  insist_dense_agrees(entry, envelope);
  // An indirect bundle's value comes from the daemon.
  if (!envelope.well_formed() || envelope.has(Envelope::kIndirect)) return;
  if (!envelope.has_loan()) {
    INSIST(envelope.text().size() <= Envelope::kMostText);
    return;
  }

  const std::string_view contents = input.bytes();
  std::vector<StorageRef> parts;
  for (std::size_t part = 0; part < envelope.parts(); ++part) {
    parts.push_back(LocalStorage::on_heap(envelope.part(part).length % 65536, true));
    contents.copy(reinterpret_cast<char*>(parts.back()->data()), parts.back()->length());
  }
  if (envelope.plain()) {
    TensorState tensor{parts.front()};
    envelope.unpack_plain(tensor);
    return insist_inside_buffer(tensor);
  }
  const Value value = envelope.unpack(parts);
  if (!value.is_bundle()) return insist_inside_buffer(state_of(value.tensor()));
  for (const auto& [key, tensor] : value.bundle()) insist_inside_buffer(state_of(tensor));
}

std::vector<std::string> seeds() {
  const std::int64_t shape[] = {2, 3};
  wire::Index columns;
  append_to_index(columns, "key", {.layout = Layout(DType::uint8, Dims(shape, 2))}, 0);
  const std::string index = wire::encode(columns);
  const std::string meta = wire::encode(wire::Annotations{.meta = {{"a", "b"}}});
  const std::uint64_t sizes = index.size() | meta.size() << 32;
  const std::uint64_t matrix = static_cast<std::uint64_t>(DType::uint8) | 2 << 8;
  return {seed_of({4}, Envelope::kDeclined, 0, "text"), seed_of({1, 64, 0, 2, 3}, Envelope::kPlain, matrix),
          seed_of({1, 64, 4, 2, 3, 1, 2}, Envelope::kPlain | Envelope::kStrided, matrix),
          seed_of({1, 64, sizes}, 0, 1, index + meta),
          seed_of({1, 64, 2, 200, sizes}, Envelope::kBundle | Envelope::kSpilled, 2) + index + meta};
}

}  // namespace tensord::fuzz
