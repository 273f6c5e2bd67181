#include "formats/model_folder.hpp"

#include <algorithm>
#include <array>
#include <filesystem>
#include <optional>
#include <vector>

#include "formats/file_names.hpp"
#include "formats/input_file.hpp"
#include "formats/shard_index.hpp"

namespace tensord::formats {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

constexpr std::string_view kFileEnding = ".safetensors";
constexpr std::string_view kIndexEnding = ".safetensors.index.json";
constexpr std::string_view kIndexSuffix = kIndexEnding.substr(kFileEnding.size());
// What transformers and diffusers call their weights. Variants beside them have longer names.
constexpr std::array<std::string_view, 2> kUsualStems{"model", "diffusion_pytorch_model"};
constexpr std::array<std::string_view, 4> kTorchWeights{"pytorch_model.bin", "pytorch_model.bin.index.json",
                                                        "diffusion_pytorch_model.bin",
                                                        "diffusion_pytorch_model.bin.index.json"};

// Hidden files are left out: macOS copies "._model.safetensors" along with the real one.
Names list_folder(const fs::path& folder) {
  Names names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    std::string name = entry->path().filename();
    std::error_code ignored;
    if (!name.starts_with('.')) names.push_back(entry->is_directory(ignored) ? name + "/" : name);
  }
  if (error) fail_system(cat("cannot list ", quote(folder.native())), error.value());
  std::ranges::sort(names);
  return names;
}

Names ending_in(Names names, std::string_view ending) {
  std::erase_if(names, [&](const std::string& name) { return !has_ending(name, ending); });
  return names;
}

std::string listed(const Names& names) {
  constexpr std::size_t kShown = 12;
  std::string text;
  for (std::size_t at = 0; at < std::min(names.size(), kShown); ++at)
    text += cat(at == 0 ? "" : ", ", quote(names[at]));
  return names.size() > kShown ? cat(text, " and ", names.size() - kShown, " more") : text;
}

// As in "model-00002-of-00004.safetensors".
bool is_one_of_several_shards(std::string_view name) {
  const std::size_t mark = name.rfind("-of-");
  if (mark == std::string_view::npos) return false;
  std::string_view total = name.substr(mark + 4);
  total = total.substr(0, total.find_first_not_of("0123456789"));
  return total.starts_with('0') && total.substr(std::min(total.find_first_not_of('0'), total.size())) != "1";
}

Names usual_among(Names names, std::string_view ending) {
  std::erase_if(names, [&](std::string_view name) {
    return std::ranges::none_of(kUsualStems, [&](std::string_view stem) { return name == cat(stem, ending); });
  });
  return names;
}

std::optional<std::string> choose(const Names& candidates, std::string_view ending) {
  if (candidates.size() == 1 && !is_one_of_several_shards(candidates[0])) return candidates[0];
  const Names usual = usual_among(candidates, ending);
  return usual.size() == 1 ? std::optional(usual[0]) : std::nullopt;
}

std::uint64_t saved_at(const fs::path& file) { return InputFile(file).stamp().modified_ns; }

// Saving into a folder again leaves files of the save before. A copy can give files any times, so these never choose
// alone: they must also show one of the two histories that transformers and diffusers leave.
std::string saved_last(const fs::path& folder, const std::string& index_name, const std::string& single) {
  const InputFile index_file(folder / index_name);
  const ShardIndex index = list_shards(index_file);
  if (std::ranges::count(index.shard_paths, (folder / single).native()) != 0) return index_name;

  const std::uint64_t single_time = saved_at(folder / single);
  const auto is_later = [&](const std::string& path) { return saved_at(path) > single_time; };
  // Saving one file deletes the shards and leaves their index. Saving shards leaves the one file.
  if (index.missing.size() == index.shard_paths.size() && !is_later(index_file.path())) return single;
  if (index.missing.empty() && index_name == other_form_of(single) && is_later(index_file.path()) &&
      std::ranges::all_of(index.shard_paths, is_later))
    return index_name;
  fail_load(Code::invalid_argument, folder.native(), "the folder is ambiguous: it has both ", quote(single), " and ",
            quote(index_name), ", and either may be left from an earlier save; delete the stale one, or give the path ",
            "of the other");
}

// The index is written last, so a save or a download that was cut short leaves only shards.
void require_no_later_shards(const fs::path& folder, const std::string& single, const Names& files) {
  const std::string start = single.substr(0, single.size() - kFileEnding.size()) + "-";
  for (const std::string& name : files) {
    if (!name.starts_with(start) || !is_one_of_several_shards(name)) continue;
    // A variant's shard, such as "model-00001-of-00002.fp16.safetensors".
    if (name.find('.', start.size()) != name.size() - kFileEnding.size()) continue;
    if (saved_at(folder / name) <= saved_at(folder / single)) continue;
    fail_load(Code::invalid_argument, folder.native(), "the folder is ambiguous: the shard ", quote(name),
              " is newer than ", quote(single), " but has no index; save the model again, or give the file's path");
  }
}

// `chosen`, unless the folder also has the model in the other form, as shards or as one file.
std::string among_both_forms(const fs::path& folder, const std::string& chosen, const Names& files) {
  if (!has_ending(chosen, kIndexEnding)) {
    require_no_later_shards(folder, chosen, files);
    return chosen;
  }
  const std::string single = other_form_of(chosen);
  if (std::ranges::binary_search(files, single)) return saved_last(folder, chosen, single);
  const Names usual = usual_among(files, kFileEnding);
  return usual.empty() ? chosen : saved_last(folder, chosen, usual[0]);
}

// Beside weights in torch's own format, a file of another name may be only an adapter, a head or a variant.
void require_no_other_model(const std::string& folder, const std::string& chosen, const Names& names) {
  const std::string stem = chosen.substr(0, chosen.rfind(kFileEnding));
  if (stem == "pytorch_model" || std::ranges::count(kUsualStems, stem) != 0) return;
  for (const std::string_view other : kTorchWeights) {
    if (!std::ranges::binary_search(names, other)) continue;
    fail_load(Code::invalid_argument, folder, "the folder is ambiguous: the model seems to be ", quote(other),
              ", which is not safetensors; convert that, or give the path of ", quote(chosen), " if you mean it");
  }
}

// In a Hugging Face cache, a model's folder has the files of each revision below snapshots/.
std::optional<fs::path> current_snapshot(const fs::path& folder) {
  std::error_code ignored;
  if (!fs::is_directory(folder / "snapshots", ignored)) return std::nullopt;
  const Names revisions = ending_in(list_folder(folder / "snapshots"), "/");
  if (revisions.empty()) return std::nullopt;
  if (revisions.size() == 1) return folder / "snapshots" / revisions[0];
  if (fs::is_regular_file(folder / "refs/main", ignored)) {
    const std::string line = InputFile(folder / "refs/main").read(0, 256);
    const std::string revision = line.substr(0, line.find_first_of("\r\n")) + "/";
    if (std::ranges::binary_search(revisions, revision)) return folder / "snapshots" / revision;
  }
  fail_load(Code::invalid_argument, folder.native(), "it has several snapshots; give one of ", listed(revisions));
}

[[noreturn]] void fail_no_weights(const std::string& folder, const Names& names) {
  if (names.empty()) fail_load(Code::not_found, folder, "the folder is empty");
  for (const std::string_view ending : {".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".npz"}) {
    if (const Names others = ending_in(names, ending); !others.empty()) {
      fail_load(Code::not_found, folder, "the folder has no .safetensors file, only ", listed(others),
                "; download the model as safetensors, or convert it",
                ending == ".bin" || ending.starts_with(".pt") ? ", or give that file to Python's client.load" : "");
    }
  }
  fail_load(Code::not_found, folder, "the folder has no .safetensors file or index; give a file or a folder that has ",
            "one. It holds ", listed(names));
}

}  // namespace

std::string find_entry_file(const std::string& folder) {
  const Names names = list_folder(folder);
  const Names indexes = ending_in(names, kIndexEnding);
  Names candidates = indexes.empty() ? ending_in(names, kFileEnding) : indexes;
  if (candidates.empty()) {
    if (const auto snapshot = current_snapshot(folder)) return find_entry_file(*snapshot);
    fail_no_weights(folder, names);
  }
  if (const auto name = choose(candidates, indexes.empty() ? kFileEnding : kIndexEnding)) {
    require_no_other_model(folder, *name, names);
    return fs::path(folder) / among_both_forms(folder, *name, ending_in(names, kFileEnding));
  }

  std::erase_if(candidates, is_one_of_several_shards);
  // The index of a variant, such as "model.safetensors.index.fp16.json".
  for (const std::string& name : ending_in(names, ".json")) {
    if (name.find(".safetensors.index.") != std::string::npos && !has_ending(name, kIndexEnding))
      candidates.push_back(name);
  }
  if (candidates.empty()) {
    fail_load(Code::not_found, folder, "the folder has shards (", listed(ending_in(names, kFileEnding)),
              ") but no index; download the model's ", kIndexEnding, " too");
  }
  fail_load(Code::invalid_argument, folder, "it is not clear which file is the model; give one of ",
            listed(candidates));
}

std::string other_form_of(const std::string& entry_file) {
  return has_ending(entry_file, kIndexEnding) ? entry_file.substr(0, entry_file.size() - kIndexSuffix.size())
                                              : cat(entry_file, kIndexSuffix);
}

}  // namespace tensord::formats
