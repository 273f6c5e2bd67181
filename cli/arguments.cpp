#include "cli/arguments.hpp"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>

#include <algorithm>
#include <charconv>

#include "base/fail.hpp"
#include "base/option_values.hpp"
#include "base/text.hpp"
#include "base/version.hpp"
#include "cli/completion.hpp"

namespace tensord::cli {
namespace {

// A name may be any text, but CLI11 reads "[a,b]" as a list, gives "{}" and "++" meanings of its own, and heeds "--"
// only while an operand is missing. So operands pass through it behind this mark.
constexpr char kMark = '\x01';

// Marks the operands and returns the verb, if there is one.
std::optional<std::string> mark_operands(std::vector<std::string>& words) {
  std::optional<std::string> verb;
  std::vector<std::string> marked;
  bool options_ended = false;
  for (const std::string& word : words) {
    const bool is_option = !options_ended && word.starts_with('-');
    if (is_option && word == "--") {
      options_ended = true;
    } else if (is_option) {
      // With nothing after the sign, as from an empty variable, CLI11 would take the next word for the value.
      marked.push_back(word.starts_with("--") && word.find('=') == word.size() - 1 ? word + kMark : word);
    } else if (!verb && (marked.empty() || marked.back() != "--socket")) {
      verb = word;
      marked.push_back(word);
    } else {
      marked.push_back(kMark + word);
    }
  }
  words = std::move(marked);
  return verb;
}

std::string unmark(const std::string& word) { return word.substr(word.starts_with(kMark) ? 1 : 0); }

CLI::Option* add_text(CLI::App& app, const std::string& name, std::string& target, const std::string& help) {
  return app.add_option(name, target, help)->transform(unmark)->type_name("");
}

void add_common_options(CLI::App& app, Arguments& arguments) {
  add_text(app, "--socket", arguments.socket, "The daemon's socket (overrides TENSORD_SOCKET)")
      ->check(refuse_empty)
      ->type_name("PATH")
      ->take_last();
  app.add_flag("--json", arguments.json, "Print one JSON document");
}

Seconds parse_seconds(const std::string& option, const std::string& word, bool zero_allowed) {
  const std::string text = unmark(word);
  if (text == "inf") return kForever;
  return parse_time_option(option, text, zero_allowed);
}

void add_seconds(CLI::App& app, const std::string& option, Seconds& target, bool zero_allowed,
                 const std::string& help) {
  const auto set = [=, &target](const std::string& word) { target = parse_seconds(option, word, zero_allowed); };
  app.add_option_function<std::string>(option, set, help)->type_name("SECONDS");
}

void add_interval(CLI::App& app, Arguments& arguments, const std::string& help) {
  const auto set = [&arguments](const std::string& word) {
    arguments.interval = parse_seconds("--interval", word, false);
    if (arguments.interval > std::chrono::hours(1)) throw CLI::ValidationError("--interval", "it can be at most 3600");
  };
  app.add_option_function<std::string>("--interval", set, help)->type_name("SECONDS");
}

void add_pid(CLI::App& app, Arguments& arguments, const std::string& help) {
  const auto set = [&arguments](const std::string& word) {
    const std::string text = unmark(word);
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), arguments.pid);
    if (error != std::errc() || end != text.data() + text.size() || arguments.pid <= 0)
      throw CLI::ValidationError("PID", cat(quote(text), " is not a process's number"));
  };
  app.add_option_function<std::string>("PID", set, help)->type_name("");
}

void add_dtype(CLI::App& app, Arguments& arguments, const std::string& help) {
  const auto set = [&arguments](const std::string& word) {
    for (const DType dtype : {DType::float16, DType::bfloat16, DType::float32, DType::float64}) {
      if (to_string(dtype) == unmark(word)) arguments.dtype = dtype;
    }
    if (!arguments.dtype)
      throw CLI::ValidationError("--dtype", cat(quote(unmark(word)), " is not float16, bfloat16, float32 or float64"));
  };
  app.add_option_function<std::string>("--dtype", set, help)->type_name("DTYPE");
}

void add_verbs(CLI::App& app, Arguments& arguments) {
  const auto add = [&](Verb verb, const char* name, const char* help) -> CLI::App& {
    CLI::App& command = *app.add_subcommand(name, help)->group("Verbs");
    command.callback([&arguments, verb] { arguments.verb = verb; });
    add_common_options(command, arguments);
    return command;
  };
  add(Verb::status, "status", "Show the daemon's state");
  add(Verb::pools, "pools", "List the pools and what they hold");

  CLI::App& ls = add(Verb::ls, "ls", "List the names");
  add_text(ls, "PREFIX", arguments.prefix, "Only the names that start with this");

  CLI::App& watch = add(Verb::watch, "watch", "List the names, and then each change as it comes");
  add_text(watch, "PREFIX", arguments.prefix, "Only the names that start with this");

  CLI::App& show = add(Verb::show, "show", "Show a name's details, meta, tensors and holders");
  add_text(show, "NAME", arguments.name, "The name to show")->required();

  CLI::App& clients = add(Verb::clients, "clients", "List the connected processes and what they hold");
  add_pid(clients, arguments, "List the names and revisions that this process holds");

  CLI::App& channels = add(Verb::channels, "channels", "List the channels' ends with their rates, queues and drops");
  add_interval(channels, arguments, "How long to measure the rates (default: 1)");

  CLI::App& top = add(Verb::top, "top", "Watch pools, clients, names and channels; q quits");
  add_interval(top, arguments, "The time between pictures (default: 1)");

  CLI::App& put = add(Verb::put, "put", "Load a file under a name, replacing what the name held");
  add_text(put, "NAME", arguments.name, "The name to publish")->required();
  add_text(put, "FILE", arguments.file, "A .safetensors or .npy file, a sharded index or a model's folder")->required();
  add_text(put, "--pool", arguments.pool, "The pool to load into")->check(refuse_empty)->type_name("POOL");
  add_dtype(put, arguments, "Convert floats to float16, bfloat16, float32 or float64");
  add_seconds(put, "--ttl", arguments.ttl, false, "Remove the name after this long");
  CLI::Option* evictable =
      put.add_flag("--evictable", arguments.evictable, "Let the daemon remove it for room, while nobody holds it");
  put.add_flag("--persist", arguments.persist, "Keep it on the pool's disk, through a stop and a power cut")
      ->excludes(evictable);

  CLI::App& get = add(Verb::get, "get", "Save what a name holds to a file");
  add_text(get, "NAME", arguments.name, "The name to save")->required();
  add_text(get, "FILE", arguments.file, "A path that ends in .safetensors or, for one tensor, .npy")->required();
  add_seconds(get, "--timeout", arguments.timeout, true, "How long to wait for the name (default: 0; inf: for ever)");

  CLI::App& rm = add(Verb::rm, "rm", "Remove names; processes keep what they already got");
  rm.add_option("NAME", arguments.names, "The names to remove")->transform(unmark)->type_name("");
  add_text(rm, "--prefix", arguments.prefix, "Remove all names that start with this, which must not be empty")
      ->check(refuse_empty)
      ->type_name("PREFIX");

  CLI::App& trim = add(Verb::trim, "trim", "Return pooled memory to the system");
  add_text(trim, "POOL", arguments.pool, "Only this pool")->check(refuse_empty);

  add(Verb::metrics, "metrics", "Print the daemon's figures for Prometheus");
  add(Verb::doctor, "doctor", "Check the daemon and this machine, and say how to mend what is wrong");

  CLI::App& stop = add(Verb::stop, "stop", "Stop the daemon, unless something would be lost");
  stop.add_flag("--force", arguments.force, "Stop it even then");

  CLI::App& completion =
      *app.add_subcommand("completion", "Print a script that completes tensorctl's words")->group("Verbs");
  add_text(completion, "SHELL", arguments.shell, "bash or zsh")->required();
}

std::vector<std::string> verb_names(const CLI::App& app) {
  std::vector<std::string> names;
  for (const CLI::App* verb : app.get_subcommands({})) names.push_back(verb->get_name());
  return names;
}

[[noreturn]] void refuse_verb(const CLI::App& app, const std::string& problem) {
  std::string list;
  for (const std::string& name : verb_names(app)) list += cat(list.empty() ? "" : ", ", name);
  throw UsageError(cat(problem, "; use one of ", list, " (see 'tensorctl --help')"));
}

Notice completion_for(const std::string& shell, const CLI::App& app) {
  if (shell != "bash" && shell != "zsh")
    throw UsageError(cat("there is no completion for ", quote(shell), "; use bash or zsh"));
  return {shell == "bash" ? bash_completion(app) : zsh_completion(app)};
}

}  // namespace

std::variant<Arguments, Notice> parse_arguments(std::vector<std::string> words) {
  Arguments arguments;
  CLI::App app("Looks into and manages a tensord daemon.", "tensorctl");
  app.get_formatter()->column_width(22);
  app.get_formatter()->label("SUBCOMMAND", "VERB");
  app.get_formatter()->label("REQUIRED", "");
  app.set_version_flag("--version", cat("tensorctl ", release_version()), "Print the version and exit");
  add_common_options(app, arguments);
  add_verbs(app, arguments);
  app.require_subcommand(1);
  app.footer("'tensorctl VERB --help' describes a verb.\nExit status: 0, 1 on failure, 2 on wrong usage.");

  const std::optional<std::string> verb = mark_operands(words);
  const bool known = verb && std::ranges::count(verb_names(app), *verb) > 0;
  try {
    app.parse(std::vector<std::string>(words.rbegin(), words.rend()));
  } catch (const CLI::CallForHelp&) {
    return Notice{app.help()};
  } catch (const CLI::CallForVersion& version) {
    return Notice{cat(version.what(), "\n")};
  } catch (const CLI::ParseError& error) {
    const std::vector<std::string> extras = app.remaining(true);
    const bool bad_option = !extras.empty() && extras[0].starts_with('-');
    const std::string help = cat(" (see 'tensorctl ", known ? *verb + " " : "", "--help')");
    if (bad_option) throw UsageError(cat("unknown option ", quote(extras[0]), help));
    if (verb && !known) refuse_verb(app, "unknown verb " + quote(*verb));
    if (!extras.empty()) throw UsageError(cat("unexpected argument ", quote(unmark(extras[0])), help));
    if (!verb && error.get_name() == "RequiredError") refuse_verb(app, "no verb is given");
    throw UsageError(error.what() + help);
  }
  if (verb == "completion") return completion_for(arguments.shell, app);
  if (arguments.verb == Verb::rm && arguments.names.empty() && arguments.prefix.empty())
    throw UsageError("NAME is required, or --prefix (see 'tensorctl rm --help')");
  return arguments;
}

}  // namespace tensord::cli
