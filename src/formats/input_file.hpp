#pragma once

#include <sys/uio.h>

#include <cstdint>
#include <string>
#include <vector>

#include "base/fail.hpp"
#include "base/fd.hpp"
#include "base/text.hpp"

namespace tensord::formats {

// Tells one state of a file from another. The device is left out because containers number it differently.
struct FileStamp {
  std::uint64_t inode = 0;
  std::uint64_t size = 0;
  std::uint64_t modified_ns = 0;
  std::uint64_t changed_ns = 0;

  bool operator==(const FileStamp&) const = default;
};

template <class... Parts>
[[noreturn]] void fail_load(Code code, std::string_view path, const Parts&... cause) {
  fail(code, "cannot load ", quote(path), ": ", cause...);
}

// A regular file, open for reading. Its errors name it.
class InputFile {
 public:
  explicit InputFile(std::string path);
  // Opens a file again, and fails if it is no longer as it was.
  InputFile(std::string path, const FileStamp& expected);

  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] const FileStamp& stamp() const { return stamp_; }
  [[nodiscard]] std::uint64_t size() const { return stamp_.size; }
  [[nodiscard]] int descriptor() const { return fd_.get(); }
  // This same file with O_DIRECT, or nothing if that is refused or its path now leads to another.
  [[nodiscard]] Fd open_direct() const;

  // Up to `count` bytes: fewer where the file ends.
  [[nodiscard]] std::string read(std::uint64_t offset, std::uint64_t count) const;
  // Fills every place. There may be up to IOV_MAX, none of them empty.
  void read_scattered(std::uint64_t offset, std::vector<iovec> places) const;

  void require_unchanged() const;
  // Fails as truncated unless the file has `end` bytes, which `what` needs.
  void require_size(std::uint64_t end, std::string_view what) const;

  template <class... Parts>
  [[noreturn]] void reject(const Parts&... cause) const {
    fail_load(Code::invalid_argument, path_, cause...);
  }

 private:
  void open();
  [[nodiscard]] FileStamp current_stamp() const;
  [[noreturn]] void fail_changed(std::string_view how) const;

  std::string path_;
  Fd fd_;
  FileStamp stamp_;
};

}  // namespace tensord::formats
