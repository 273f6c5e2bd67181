#include "cli/completion.hpp"

#include <CLI/App.hpp>

#include <set>

#include "base/fail.hpp"

namespace tensord::cli {
namespace {

template <class Words>
std::string joined(const Words& words, std::string_view separator) {
  std::string text;
  for (const std::string& word : words) text += cat(text.empty() ? "" : separator, word);
  return text;
}

std::vector<std::string> spellings_of(const CLI::Option& option) {
  std::vector<std::string> names;
  for (const std::string& name : option.get_snames()) names.push_back("-" + name);
  for (const std::string& name : option.get_lnames()) names.push_back("--" + name);
  return names;
}

bool takes_value(const CLI::Option& option) { return option.get_items_expected_max() > 0; }
bool takes_path(const CLI::Option& option) {
  return option.get_name() == "FILE" || option.get_type_name().starts_with("PATH");
}
std::string choices_of(const CLI::Option& option) { return option.get_name() == "SHELL" ? "bash zsh" : ""; }

std::string bash_settings(const CLI::App& command) {
  std::vector<std::string> options;
  std::string words;
  int file_at = -1;
  for (int place = 1; const CLI::Option* option : command.get_options()) {
    std::ranges::copy(spellings_of(*option), std::back_inserter(options));
    if (!option->get_positional()) continue;
    if (takes_path(*option)) file_at = place;
    words += choices_of(*option);
    ++place;
  }
  for (const CLI::App* verb : command.get_subcommands({})) words += cat(words.empty() ? "" : " ", verb->get_name());
  return cat("options='", joined(options, " "), "' words='", words, "' file_at=", file_at);
}

std::string zsh_escaped(std::string_view text) {
  std::string escaped;
  for (const char letter : text) {
    if (std::string_view("[]:\\").find(letter) != std::string_view::npos) escaped += '\\';
    escaped += letter == '\'' ? "'\\''" : std::string(1, letter);
  }
  return escaped;
}

std::string zsh_arguments(const CLI::App& command) {
  std::string text = "_arguments";
  for (const CLI::Option* option : command.get_options()) {
    const std::string action = takes_path(*option) ? "_files" : cat("( ", choices_of(*option), ")");
    if (option->get_positional()) text += cat(" ':", option->get_name(), ":", action, "'");
    for (const std::string& name : spellings_of(*option)) {
      text += cat(" '", name, takes_value(*option) ? "=[" : "[", zsh_escaped(option->get_description()), "]",
                  takes_value(*option) ? cat(":value:", action) : "", "'");
    }
  }
  return text;
}

}  // namespace

std::string bash_completion(const CLI::App& program) {
  std::set<std::string> with_value;
  std::set<std::string> with_path;
  std::string verbs;
  for (const CLI::App* verb : program.get_subcommands({})) {
    verbs += cat("    ", verb->get_name(), ") ", bash_settings(*verb), " ;;\n");
    for (const CLI::Option* option : verb->get_options()) {
      for (const std::string& name : spellings_of(*option)) {
        if (takes_value(*option)) with_value.insert(name);
        if (takes_path(*option)) with_path.insert(name);
      }
    }
  }
  const std::string& name = program.get_name();
  return cat("_", name, "() {\n  local word=$2 operands=() at ", bash_settings(program), R"sh(
  COMPREPLY=()
  case $3 in
    )sh",
             joined(with_path, "|"), ") compopt -o default 2>/dev/null; return ;;\n    ", joined(with_value, "|"),
             R"sh() return ;;
  esac
  for ((at = 1; at < COMP_CWORD; at++)); do
    case ${COMP_WORDS[at]} in
      )sh",
             joined(with_value, "|"), R"sh() [[ ${COMP_WORDS[++at]} == = ]] && ((++at)) ;;
      -*) ;;
      *) operands+=("${COMP_WORDS[at]}") ;;
    esac
  done
  case ${operands[0]-} in
)sh",
             verbs, R"sh(  esac
  if [[ $word == -* ]]; then
    words=$options
  elif ((${#operands[@]} == file_at)); then
    compopt -o default 2>/dev/null
  fi
  mapfile -t COMPREPLY < <(compgen -W "$words" -- "$word")
}
complete -F _)sh",
             name, " ", name, "\n");
}

// It works both as a file on $fpath and when it is sourced.
std::string zsh_completion(const CLI::App& program) {
  std::string summaries;
  std::string verbs;
  for (const CLI::App* verb : program.get_subcommands({})) {
    summaries += cat(" '", verb->get_name(), ":", zsh_escaped(verb->get_description()), "'");
    verbs += cat("    operands:", verb->get_name(), ") ", zsh_arguments(*verb), " ;;\n");
  }
  const std::string& name = program.get_name();
  return cat("#compdef ", name, "\n_", name, "() {\n  local context state state_descr line verbs=(", summaries,
             " )\n  local -A opt_args\n  ", zsh_arguments(program), R"sh( ':verb:->verb' '*:: :->operands' && return
  case $state:$line[1] in
    verb:*) _describe verb verbs ;;
)sh",
             verbs, "  esac\n}\nif [[ $funcstack[1] == _", name, " ]]; then _", name, " \"$@\"; else compdef _", name,
             " ", name, "; fi\n");
}

}  // namespace tensord::cli
