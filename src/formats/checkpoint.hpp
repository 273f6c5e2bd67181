#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "formats/input_file.hpp"
#include "formats/origin.hpp"
#include "tensor/layout.hpp"

namespace tensord::formats {

struct FileHeader;

struct StoredTensor {
  std::string key;
  Layout layout;  // Its offset, a multiple of kAlignment, is where it lands in the destination buffer.
};

// Tensors on disk: a safetensors file, an index of safetensors shards, a model's folder or a .npy file. The content
// decides which. It keeps no file open.
class Checkpoint {
 public:
  using Progress = std::function<void(std::uint64_t done, std::uint64_t total)>;

  // Checks every header, and reads no tensor's data. With a dtype, floats are converted to it as they are read.
  explicit Checkpoint(const std::string& path, std::optional<DType> dtype = {});

  // False for .npy, which holds one tensor with the key "".
  [[nodiscard]] bool is_bundle() const { return is_bundle_; }
  // In the order of their data, with shards in the order of their names.
  [[nodiscard]] const std::vector<StoredTensor>& tensors() const { return tensors_; }
  // The files' __metadata__. Where shards disagree, the first wins.
  [[nodiscard]] const std::map<std::string, std::string>& meta() const { return meta_; }
  [[nodiscard]] std::uint64_t buffer_size() const { return buffer_size_; }

  [[nodiscard]] const auto& sources() const { return sources_; }
  [[nodiscard]] const Origin& origin() const { return origin_; }

  // Fills buffer_size() bytes: the tensors, and zeros between them. Fails with Code::changed when a file is no longer
  // the one whose header was checked. `progress` may be empty, and may throw to cancel. It is called from several
  // threads, one at a time. What was not in the page cache is not left there, if the file system allows that.
  void read_into(std::byte* buffer, const Progress& progress) const;

  // If not, `progress` is only called from the caller's thread, while no other reads.
  [[nodiscard]] bool may_start_threads() const;

  // As read_into(), for a buffer that the CPU cannot write. Several threads call `deliver`, each time for a range of up
  // to kLongestPiece bytes. It calls `fill` with memory of that size, and takes the bytes on from there.
  static constexpr std::uint64_t kLongestPiece = std::uint64_t{17} << 18;
  using Deliver = std::function<void(ByteRange range, const std::function<void(std::byte*)>& fill)>;
  void read_in_pieces(const Deliver& deliver, const Progress& progress) const;

 private:
  // A file whose data is that of tensors_[first_tensor, end_tensor), back to back.
  struct Source {
    std::string path;
    FileStamp stamp;
    std::uint64_t data_start;
    std::size_t swap_width;
    std::size_t first_tensor;
    std::size_t end_tensor;
  };
  class Reading;

  void add_file(const InputFile& file, FileHeader header);
  void add_shards(const InputFile& index_file);

  bool is_bundle_ = true;
  std::optional<DType> dtype_;
  std::vector<StoredTensor> tensors_;
  std::vector<DType> dtypes_in_files_;  // One for each of those.
  std::vector<Source> sources_;
  std::map<std::string, std::string> meta_;
  std::uint64_t buffer_size_ = 0;
  Origin origin_;
};

}  // namespace tensord::formats
