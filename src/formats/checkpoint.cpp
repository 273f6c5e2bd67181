#include "formats/checkpoint.hpp"

#include <filesystem>
#include <unordered_map>

#include "base/sizes.hpp"
#include "formats/file_names.hpp"
#include "formats/model_folder.hpp"
#include "formats/npy.hpp"
#include "formats/recognize.hpp"
#include "formats/safetensors.hpp"
#include "formats/shard_index.hpp"
#include "tensor/convert.hpp"

namespace tensord::formats {
namespace {

namespace fs = std::filesystem;

// Absolute, so that it outlasts a change of directory, but not normalized: "link/.." is not ".".
std::string entry_file_of(const std::string& path) {
  if (path.empty()) fail_load(Code::invalid_argument, path, "the path is empty");
  if (has_nul(path)) fail_load(Code::invalid_argument, path, "a path cannot have a NUL in it");
  std::error_code error;
  std::string absolute = fs::absolute(path, error);
  if (error) fail_system(cat("cannot load ", quote(path)), error.value());
  return fs::is_directory(absolute, error) ? find_entry_file(absolute) : absolute;
}

// The same order of elements, which in a .npy file may be by columns.
Layout retyped(const Layout& dense, DType dtype) {
  Layout by_rows(dtype, dense.shape());
  if (dense.contiguous()) return by_rows;
  std::vector<std::int64_t> strides = dense.strides().to_vector();
  for (std::int64_t& stride : strides) stride = stride / dense.item_size() * by_rows.item_size();
  return {dtype, dense.shape(), strides, 0};
}

}  // namespace

Checkpoint::Checkpoint(const std::string& path, std::optional<DType> dtype) : dtype_(dtype) {
  if (dtype) require_convertible(*dtype);
  const InputFile entry(entry_file_of(path));
  std::error_code ignored;
  origin_ = Origin(entry, fs::is_directory(path, ignored), dtype);
  switch (recognize(entry)) {
    case Format::safetensors: add_file(entry, read_safetensors_header(entry)); break;
    case Format::npy:
      is_bundle_ = false;
      add_file(entry, read_npy_header(entry));
      break;
    case Format::shard_index:
      add_shards(entry);
      origin_.add(entry.stamp());
      break;
  }
  for (const Source& source : sources_) origin_.add(source.stamp);
}

void Checkpoint::add_file(const InputFile& file, FileHeader header) {
  const std::size_t first = tensors_.size();
  for (StoredTensor& tensor : header.tensors) {
    const DType in_file = dtypes_in_files_.emplace_back(tensor.layout.dtype());
    if (dtype_ && in_file != *dtype_ && is_convertible(in_file)) {
      tensor.layout = retyped(tensor.layout, *dtype_);
      origin_.note_conversion();
    }
    const std::uint64_t offset = round_up(buffer_size_, kAlignment);
    buffer_size_ = offset + tensor.layout.nbytes();
    if (buffer_size_ > kMaxBytes) file.reject("the tensors take more than ", format_bytes(kMaxBytes));
    tensors_.push_back({std::move(tensor.key), tensor.layout.at_offset(offset)});
  }
  meta_.merge(header.meta);
  sources_.push_back({file.path(), file.stamp(), header.data_start, header.swap_width, first, tensors_.size()});
}

void Checkpoint::add_shards(const InputFile& index_file) {
  const ShardIndex index = read_shard_index(index_file);
  for (const std::string& shard_path : index.shard_paths) {
    const InputFile shard(shard_path);
    if (recognize(shard) != Format::safetensors) {
      shard.reject("it is not safetensors, as a shard of ", quote(index_file.path()), " must be");
    }
    add_file(shard, read_safetensors_header(shard));
  }

  // As in transformers, the index names the files, and every tensor in them is loaded.
  std::unordered_map<std::string_view, const Source*> homes(tensors_.size());
  for (const Source& source : sources_) {
    for (std::size_t at = source.first_tensor; at < source.end_tensor; ++at) {
      if (const auto [home, added] = homes.emplace(tensors_[at].key, &source); !added) {
        index_file.reject("tensor ", quote(home->first), " is in two shards, ", quote(home->second->path), " and ",
                          quote(source.path), "; they may come from different versions of the model");
      }
    }
  }
  for (const ShardIndex::Listing& listing : index.listings) {
    if (homes.contains(listing.key)) continue;
    index_file.reject("it lists tensor ", quote(listing.key), " in ", quote(listing.shard),
                      ", but no shard has it; the index and the shards may come from different versions of the model");
  }
}

}  // namespace tensord::formats
