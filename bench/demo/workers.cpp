#include "workers.hpp"

#include <fcntl.h>

#include "base/mapped_file.hpp"
#include "base/sizes.hpp"
#include "base/time.hpp"
#include "formats/checkpoint.hpp"

namespace tensord::bench {
namespace {

struct Weight {
  std::string_view key;
  DType dtype;
  Dims shape;
  std::string_view bytes;
};

Weight weight_at(const formats::StoredTensor& stored, const std::byte* data) {
  const Layout& layout = stored.layout;
  return {stored.key, layout.dtype(), layout.shape(), {reinterpret_cast<const char*>(data), layout.nbytes()}};
}

std::uint64_t checksum(const std::vector<Weight>& weights) {
  std::uint64_t sum = 0;
  for (const Weight& weight : weights) {
    for (const std::string_view part : {weight.key, to_string(weight.dtype), weight.bytes})
      sum = sum * 31 + std::hash<std::string_view>()(part);
    for (const std::int64_t extent : weight.shape) sum = sum * 31 + extent;
  }
  return sum;
}

void serve(const test::Line& parent, Nanos start, const std::vector<Weight>& weights) {
  for (const Weight& weight : weights) {
    for (std::size_t at = 0; at < weight.bytes.size(); at += 4 * kKiB)
      static_cast<void>(*static_cast<const volatile char*>(&weight.bytes[at]));
  }
  parent.send(std::to_string(1000 * to_seconds(monotonic_now() - start)));
  while (parent.receive() != "<closed>") parent.send(std::to_string(checksum(weights)));
}

}  // namespace

void attach(const test::Line& parent, const test::Daemon& daemon) {
  const Nanos start = monotonic_now();
  const Value value = daemon.connect().get("model");
  const Bundle model = value.is_bundle() ? value.bundle() : Bundle{{"", value.tensor()}};
  std::vector<Weight> weights;
  for (const auto& [key, tensor] : model)
    weights.push_back(
        {key, tensor.dtype(), tensor.shape(), {static_cast<const char*>(tensor.raw_data()), tensor.nbytes()}});
  serve(parent, start, weights);
}

void map_the_files(const test::Line& parent, const std::string& path) {
  const Nanos start = monotonic_now();
  const formats::Checkpoint checkpoint(path);
  std::vector<MappedFile> files;
  std::vector<Weight> weights;
  for (const auto& source : checkpoint.sources()) {
    const Fd file(::open(source.path.c_str(), O_RDONLY | O_CLOEXEC));
    const std::byte* next = files.emplace_back(file.get(), 0, source.stamp.size, MappedFile::Access::read).data();
    next += source.data_start;
    for (std::size_t index = source.first_tensor; index < source.end_tensor; ++index) {
      weights.push_back(weight_at(checkpoint.tensors()[index], next));
      next += weights.back().bytes.size();
    }
  }
  serve(parent, start, weights);
}

void read_for_itself(const test::Line& parent, const std::string& path, std::optional<DType> dtype) {
  const Nanos start = monotonic_now();
  const formats::Checkpoint checkpoint(path, dtype);
  const auto memory = std::make_unique_for_overwrite<std::byte[]>(checkpoint.buffer_size());
  checkpoint.read_into(memory.get(), {});
  std::vector<Weight> weights;
  for (const formats::StoredTensor& stored : checkpoint.tensors())
    weights.push_back(weight_at(stored, memory.get() + stored.layout.offset()));
  serve(parent, start, weights);
}

}  // namespace tensord::bench
