"""The flag reference in Markdown: `python -m forerun.cli.reference`."""

from collections.abc import Iterable, Iterator

from forerun.cli.arguments import GENERAL_FLAGS
from forerun.cli.commands import COMMANDS
from forerun.cli.help import IGNORED, default_of, groups, usage_of
from forerun.settings.base import Declaration, Settings

_INTRODUCTION = """\
# Flags

`make docs` writes this page from the settings' declarations. A command's own flags are also keys
in a `--config` file and keywords in Python. Flags take underscores or dashes. A boolean takes
`--x`, `--x=True`, `--x false` or `--nox`. A list takes commas or spaces. Flags win over the config
file, and that over the recipe.

For the Tab key to complete commands, flags and choices, put one line in your shell's start-up file:

| shell | line |
|---|---|
| bash | `eval "$(forerun completion bash)"` |
| zsh, after `compinit` | `eval "$(forerun completion zsh)"` |
| fish | `source (forerun completion fish \\| psub)` |

`forerun --version` prints the version."""


def reference() -> str:
    parts = [_INTRODUCTION, "## Every command", _table(GENERAL_FLAGS)]
    first_listed: dict[Declaration, str] = {}
    for name, summary, settings in commands():
        parts += [f"## {name}", summary]
        for title, members in groups(settings).items():
            owners = {first_listed.setdefault(member, name) for member in members}
            if len(owners) == 1 and name not in owners and title != "Start here":
                owner = owners.pop()
                parts.append(f"**{title}:** as for [{owner}](#{owner.replace(' ', '-')}).")
            else:
                parts += [f"**{title}**", _table(members)]
        parts += [IGNORED] if settings.ignored() else []
    return "\n\n".join(parts) + "\n"


def commands() -> Iterator[tuple[str, str, type[Settings]]]:
    for name, command in COMMANDS.items():
        for variant, settings in (command.variants() or {"": command.settings()}).items():
            yield f"{name} {variant}".rstrip(), command.summary, settings


def _table(members: Iterable[Declaration]) -> str:
    rows = [("flag", "default", "meaning"), ("---",) * 3]
    rows += [(f"`{usage_of(flag)}`", default_of(flag), flag.help) for flag in members]
    return "\n".join("| " + " | ".join(c.replace("|", "\\|") for c in row) + " |" for row in rows)


if __name__ == "__main__":
    print(reference(), end="")
