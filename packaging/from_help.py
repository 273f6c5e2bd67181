"""Writes the manual pages and shell completions from the programs' --help, so that they cannot differ from it.

usage: from_help.py PROGRAM_FOLDER SHARE_FOLDER
"""

import re
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Item:
    """An option, an operand or a verb."""

    names: list[str]
    value: str
    text: str

    @property
    def is_path(self) -> bool:
        return (self.value or self.names[0]) in ("FILE", "PATH")


@dataclass
class Command:
    summary: str
    usage: str
    options: list[Item]
    operands: list[Item]
    verbs: dict[str, "Command"] = field(default_factory=dict)


def output_of(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def items_under(heading: str, text: str) -> list[Item]:
    section = re.search(rf"^{heading}:\n((?: .*\n)+)", text, re.MULTILINE | re.IGNORECASE)
    items = []
    # A description that does not fit beside its term is on the next line.
    for line in re.sub(r"\n {4,}", "  ", section[1] if section else "").splitlines():
        term, description = re.split(r" {2,}", line.strip(), maxsplit=1)
        names, _, value = term.partition(" ")
        items.append(Item(names.split(","), value.strip(" ."), description))
    return items


def read_help(*command: str) -> Command:
    text = output_of(*command, "--help")
    usage = re.search(r"^Usage: (.*)", text, re.MULTILINE)
    options = items_under("Options", text)
    if not usage or not options:
        sys.exit(f"cannot understand the output of {' '.join(command)} --help")
    verbs = {verb.names[0]: read_help(*command, verb.names[0]) for verb in items_under("Verbs", text)}
    return Command(text.splitlines()[0], usage[1], options, items_under("Positionals", text), verbs)


def roff(text: str) -> str:
    return text.replace("\\", r"\e").replace("-", r"\-").replace("'", r"\(aq")


def roff_list(items: list[Item]) -> str:
    terms = [
        rf"\fB{roff(', '.join(item.names))}\fR" + (rf" \fI{item.value}\fR" if item.value else "") for item in items
    ]
    return "".join(f".TP\n{term}\n{roff(item.text)}\n" for term, item in zip(terms, items, strict=True))


def manual(template: str, version: str, command: Command) -> str:
    verbs = "".join(
        f".SS {roff(verb.usage)}\n{roff(verb.summary)}.\n"
        + roff_list(verb.operands + [option for option in verb.options if option not in command.options])
        for verb in command.verbs.values()
    )
    parts = {"VERSION": version, "USAGE": roff(command.usage), "OPTIONS": roff_list(command.options), "VERBS": verbs}
    return re.sub(r"@([A-Z]+)@", lambda mark: parts[mark[1]].rstrip("\n"), template)


def bash(name: str, command: Command) -> str:
    def names(options: list[Item]) -> list[str]:
        return [each for option in options for each in option.names]

    with_path = "|".join(names([option for option in command.options if option.is_path]))
    return f"""\
_{name}() {{
  COMPREPLY=()
  case $3 in {with_path}) compopt -o default 2>/dev/null; return ;; esac
  [[ $2 != -* ]] || mapfile -t COMPREPLY < <(compgen -W '{" ".join(names(command.options))}' -- "$2")
}}
complete -F _{name} {name}
"""


def zsh(name: str, command: Command) -> str:
    def spec(option: str, item: Item) -> str:
        text = re.sub(r"([][:\\])", r"\\\1", item.text).replace("'", r"'\''")
        value = f":{item.value}:{'_files' if item.is_path else '( )'}" if item.value else ""
        return f"'{option}{'=' if item.value else ''}[{text}]{value}'"

    specs = (spec(option, item) for item in command.options for option in item.names)
    return f"#compdef {name}\n_arguments {' '.join(specs)}\n"


def completion(shell: str, program: str, command: Command) -> str:
    if "completion" in command.verbs:
        return output_of(program, "completion", shell)
    return {"bash": bash, "zsh": zsh}[shell](Path(program).name, command)


def main() -> None:
    programs, share = map(Path, sys.argv[1:])
    for name, section in (("tensord", 8), ("tensorctl", 1)):
        program = str(programs / name)
        command = read_help(program)
        template = (Path(__file__).parent / f"{name}.{section}.in").read_text()
        files = {
            f"man/man{section}/{name}.{section}": manual(template, output_of(program, "--version").strip(), command),
            f"bash-completion/completions/{name}": completion("bash", program, command),
            f"zsh/vendor-completions/_{name}": completion("zsh", program, command),
        }
        for path, text in files.items():
            (share / path).parent.mkdir(parents=True, exist_ok=True)
            (share / path).write_text(text)


if __name__ == "__main__":
    main()
