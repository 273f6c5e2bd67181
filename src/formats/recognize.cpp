#include "formats/recognize.hpp"

#include <algorithm>
#include <array>

#include "formats/file_names.hpp"
#include "formats/json.hpp"
#include "formats/npy.hpp"

namespace tensord::formats {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kSpace = " \t\r\n";
constexpr std::string_view kFromTorch =
    "load it with Python's client.load, which uses torch.load(weights_only=True), or use the model's .safetensors "
    "file, "
    "or convert it with safetensors.torch.save_file";
constexpr std::string_view kFromNumpy = "convert it with safetensors.numpy.save_file(dict(numpy.load(FILE)), NEW_FILE)";

struct Signature {
  std::string_view start;
  std::string_view verdict;
};

constexpr std::array<Signature, 6> kOtherFormats{{
    {"GGUF", "it is a GGUF file; use the model's .safetensors files"},
    {"\x89HDF\r\n", "it is an HDF5 file; convert it to .safetensors"},
    {"\x1f\x8b\x08", "it is compressed with gzip; unpack it first"},
    {"\x28\xb5\x2f\xfd", "it is compressed with zstd; unpack it first"},
    {"\xfd\x37zXZ", "it is compressed with xz; unpack it first"},
    {"BZh", "it is compressed with bzip2; unpack it first"},
}};

std::string_view after_space(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(kSpace), text.size()));
}

// The 8 bytes of a header's length can spell another format's signature, so this is asked first.
bool is_surely_safetensors(std::string_view start) {
  return start.size() > 8 && start.substr(4, 4) == "\0\0\0\0"sv && after_space(start.substr(8)).starts_with('{');
}

void reject_other_binary(const InputFile& file, std::string_view start) {
  for (const Signature& signature : kOtherFormats) {
    if (start.starts_with(signature.start)) file.reject(signature.verdict);
  }
  if (start.starts_with("PK\3\4") || start.starts_with("PK\5\6")) {
    // The name of the archive's first member is among these bytes.
    if (start.find(".npy") != std::string_view::npos || has_ending(file.path(), ".npz")) {
      file.reject("it is a zip archive of arrays (.npz); ", kFromNumpy);
    }
    file.reject("it is a zip archive, as torch.save writes around a pickle; ", kFromTorch);
  }
  if (start.size() > 1 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5) {
    file.reject("it is a Python pickle, which can run code when it is read; ", kFromTorch);
  }
  if (start.size() > 8 && start.find_first_not_of('\0') == std::string_view::npos) {
    file.reject("it starts with nothing but zeros, as an unfinished download does; download or copy it again");
  }
}

void reject_other_text(const InputFile& file, std::string_view text) {
  if (text.starts_with("version https://git-lfs")) {
    file.reject("it is a Git LFS pointer, not the data; run 'git lfs pull' in its repository");
  }
  const bool tag = text.starts_with('<') && text.find('>') != std::string_view::npos;
  if (tag && text.find('\0') == std::string_view::npos) {
    file.reject("it is an HTML or XML page, not the data; log in if the site asks for it, and download the raw file ",
                "(on Hugging Face, with /resolve/ in place of /blob/ in the address)");
  }
}

}  // namespace

Format recognize(const InputFile& file) {
  if (file.size() == 0) file.reject("it is empty; download or copy it again");
  const std::string start = file.read(0, 1024);
  if (is_surely_safetensors(start)) return Format::safetensors;
  if (kNpyMagic.starts_with(std::string_view(start).substr(0, kNpyMagic.size()))) return Format::npy;
  reject_other_binary(file, start);

  const std::string decoded = decode_json_text(start);
  const std::string_view text = after_space(decoded);
  reject_other_text(file, text);
  const bool binary = text.find('\0') != std::string_view::npos;
  if ((text.starts_with('{') && !binary) || has_ending(file.path(), ".json")) return Format::shard_index;

  // What is wrong with a damaged file is best said by its format's reader.
  if (start.size() > 8 && start[8] == '{') return Format::safetensors;
  if (start.size() > 8 && start.find('\0') == std::string::npos && is_utf8(start.substr(0, 9))) {
    file.reject("it is text, not safetensors or .npy, and starts with ", quote(text.substr(0, 100)));
  }
  if (has_ending(file.path(), ".safetensors")) return Format::safetensors;
  file.reject("it is not safetensors, an index of safetensors shards, or .npy; convert it to one of them");
}

}  // namespace tensord::formats
