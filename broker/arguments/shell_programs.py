"""Programs that run another program: which of their words are that program, and how it is run."""

import re
from typing import NamedTuple

from broker.arguments.shell_words import Piece, UnreadableLine, Word, plain


class Inner(NamedTuple):
    """A command, or a script, that another runs."""

    words: list[Word]
    script: str | None = None
    gives_outcome: bool = True
    """Whether the outer command succeeds only if this one ran and succeeded."""
    folder: Word | None = None
    """Where it runs, if somewhere else."""


class _Options(NamedTuple):
    """Any option that is not listed makes the line unreadable, since it may take the next word."""

    flags: str = ""
    valued: str = ""
    operands: int = 0
    """How many words stand between the options and the program."""


_WRAPPERS = {
    "builtin": _Options(),
    "busybox": _Options(),
    "caffeinate": _Options("-d -i -m -s -u", "-t"),
    "chrt": _Options("-b -f -i -o -r", operands=1),
    "command": _Options("-p -v -V"),
    "doas": _Options("-n", "-u"),
    "env": _Options("-i -0 -v --ignore-environment --null", "-u -C --unset --chdir"),
    "exec": _Options("-c -l", "-a"),
    "flock": _Options("-n -s -x -u -o --nonblock --shared --exclusive", "-w --timeout", 1),
    "ionice": _Options("-t", "-c -n --class --classdata"),
    "nice": _Options(" ".join(f"-{digit}" for digit in range(10)), "-n --adjustment"),
    "nohup": _Options(),
    "setsid": _Options("-c -f -w --fork --wait"),
    "stdbuf": _Options("", "-i -o -e --input --output --error"),
    "strace": _Options("-c -f -q -r -t -T -v -y", "-e -p -s"),
    "sudo": _Options("-E -H -k -n -S --preserve-env --non-interactive", "-u -g -D --user --group --chdir"),
    "taskset": _Options("-a -c --cpu-list", operands=1),
    "time": _Options("-a -l -p -v --verbose", "-f -o --format --output"),
    "timeout": _Options("-v --foreground --preserve-status --verbose", "-k -s --kill-after --signal", 1),
    "watch": _Options("-d -e -g -t", "-n --interval"),
    "xargs": _Options(
        "-0 -r -t -x --null --no-run-if-empty --verbose",
        "-a -d -E -I -L -n -P -s --arg-file --delimiter --max-args --max-procs",
    ),
}
_SHELLS = frozenset({"bash", "rbash", "sh", "dash", "ash", "ksh", "mksh", "zsh"})
_OPAQUE = frozenset(
    {"eval", "alias", "enable", "fc", "bind", "compgen", "complete", "fish", "csh", "tcsh"}
    | {"noglob", "nocorrect", "repeat", "emulate", "setopt"}
    | {"su", "runuser", "sg", "newgrp", "pkexec", "script", "parallel", "chroot", "nsenter", "unshare"}
)
"""They run text, or change what a later word means, in ways that are not followed here."""
_OPAQUE_OPTIONS = {
    "hash": "-.*p.*",
    "jobs": "-.*x.*",
    "mapfile": "-.*C.*",
    "readarray": "-.*C.*",
    "set": "[-+][a-zA-Z]*[kBH].*|keyword|histexpand|braceexpand",
    "shopt": "(?!-[suqp]$|nullglob$|failglob$).*",
}
_ONLY_IN_BASH = re.compile(r"""\$['"]|\[\[|(?<!\$)\(\(|&>|[0-9]{2}[<>]|\}[<>]|\{[^{}]*,""")
_FIND_ACTIONS = ("-exec", "-execdir", "-ok", "-okdir")
_ANYWHERE = Word((Piece("one", ""),))
_INPUT = Word((Piece("many", ""),))
"""What `xargs` adds."""


def inner_commands(program: str, arguments: list[Word]) -> list[Inner]:
    program = program.lower()  # macOS finds `ENV` too.
    if program in _OPAQUE or program.startswith(("-", "=")):  # In zsh, `=git` and `- git` run git.
        raise UnreadableLine(f"what `{program}` runs cannot be told")
    if pattern := _OPAQUE_OPTIONS.get(program):
        for word in arguments:
            if word.text == "--":
                break
            if not word.known or re.fullmatch(pattern, word.text):
                raise UnreadableLine(f"`{program}` changes how the line is run")
    if program in _SHELLS:
        return _shell(program, arguments)
    if program in ("source", "."):
        _require_file([word for word in arguments if word.text != "--"])
    if program == "trap":
        words = [word for word in arguments if word.text not in ("--", "-", "-p", "-l")]
        return [Inner([], _known(words[0]), False, _ANYWHERE)] if words else []
    if program == "find":
        return _find(arguments)
    return _wrapped(program, arguments) if program in _WRAPPERS else []


def _wrapped(program: str, arguments: list[Word]) -> list[Inner]:
    if [word.text for word in arguments] in (["--version"], ["--help"]):
        return []
    options, words = _options(program, arguments)
    if program in ("env", "sudo"):
        while words and any(kind in ("bare", "quoted") and "=" in text for kind, text in words[0].pieces):
            _single(words.pop(0))
    if not words or (program == "command" and options.keys() & {"-v", "-V"}):
        return []
    if words[0].text.startswith("-"):
        raise UnreadableLine(f"an option of `{program}` is not understood")
    if program == "watch":
        return [Inner([], _portable(" ".join(map(_known, words))), False)]
    if program == "xargs":
        filled = [_filled(word, _known(options["-I"])) for word in words] if "-I" in options else words
        replaces = "-I" in options and not options.keys() & {"-L", "-n", "--max-args"}
        return [Inner(filled if replaces else [*filled, _INPUT], gives_outcome=False)]
    folders = [options[name] for name in ("-C", "-D", "--chdir") if name in options]
    folder = _ANYWHERE if len(folders) > 1 else next(iter(folders), None)
    return [Inner(words, gives_outcome=program != "setsid", folder=folder)]


def _options(program: str, arguments: list[Word]) -> tuple[dict[str, Word], list[Word]]:
    """The wrapper's options, and the words after its operands."""
    flags, valued, operands = _WRAPPERS[program]
    options: dict[str, Word] = {}
    words = list(arguments)
    while words and words[0].text.startswith("-"):
        word = words.pop(0)
        text = word.text if word.text == "-I{}" else _known(word)
        if text == "--":
            break
        if text.startswith("--"):
            name, equals, value = text.partition("=")
            given = [(name, value if equals else None)]
        else:
            given = [(f"-{letter}", text[at:] or None) for at, letter in enumerate(text[1:64], 2)]
        for name, attached in given or [("-", None)]:
            if name in valued.split() and (attached is not None or words):
                options[name] = _single(words.pop(0)) if attached is None else plain(attached)
                break
            if name not in flags.split() or len(text) > 64:
                raise UnreadableLine(f"an option of `{program}` is not understood")
            options[name] = word
    for word in words[:operands]:
        _known(word)
    return options, words[operands:]


def _shell(program: str, arguments: list[Word]) -> list[Inner]:
    words, letters = list(arguments), ""
    while words and words[0].text.startswith(("-", "+")):
        text = _known(words.pop(0))
        if text == "--":
            break
        if text in ("--version", "--help"):
            return []
        if text in ("--login", "--noprofile", "--norc"):
            continue
        if not re.fullmatch(r"-[celnuvx]*o?", text) or text == "-":
            raise UnreadableLine(f"`{program}` reads its input, or has an option that is not understood")
        if text.endswith("o") and not (words and words.pop(0).text in ("pipefail", "errexit", "nounset")):
            raise UnreadableLine(f"an option of `{program}` is not understood")
        letters += text
    if "c" not in letters or not words:
        _require_file(words)
        return []
    script = _known(words[0])
    return [Inner([], script if program == "bash" else _portable(script), "n" not in letters)]


def _portable(script: str) -> str:
    if _ONLY_IN_BASH.search(script):
        raise UnreadableLine("a script for another shell has syntax that shells read differently")
    return script


def _require_file(words: list[Word]) -> None:
    """What a script's file holds is not looked into, but the script must not come from the line itself."""
    pattern = words[0].pattern if words else None
    if (
        pattern is None
        or words[0].is_glob
        or re.search(r"(^|/)(dev|proc|fd)/|(^|/)std(in|out|err)$", pattern)
    ):
        raise UnreadableLine("a shell reads its input, or a script that is not known")


def _find(arguments: list[Word]) -> list[Inner]:
    found: list[Inner] = []
    texts = [word.text for word in arguments]
    ends = [at for at, text in enumerate(texts) if text == ";" or texts[at - 1 : at + 1] == ["{}", "+"]]
    unknown = [at for at, word in enumerate(arguments) if word.pattern is None]
    if sum(text in _FIND_ACTIONS for text in texts) > 16:
        raise UnreadableLine("`find` has too many actions")
    for at, word in enumerate(arguments):
        if word.text in _FIND_ACTIONS:
            end = next((end for end in ends if end > at), len(arguments))
            words = [_filled(word, "{}") for word in arguments[at + 1 : end]]
            found.append(Inner(words, None, False, _ANYWHERE if word.text.endswith("dir") else None))
        elif word.pattern is None:
            # It may be `-exec`, if a program and a `;` can follow.
            may_end = max(ends[-1:] + unknown[-1:]) > at + 1
            if word.splits or (may_end and not texts[at + 1].startswith(("-", "{}"))):
                raise UnreadableLine("a word of `find` that is not known may run a program")
    return found


def _filled(word: Word, placeholder: str) -> Word:
    return Word((Piece("many" if word.splits else "one", word.text),)) if placeholder in word.text else word


def _single(word: Word) -> Word:
    if word.splits or word.is_glob:
        raise UnreadableLine("a word before a program may become several")
    return word


def _known(word: Word) -> str:
    if not word.known:
        raise UnreadableLine("a script or an option is not known until the line runs")
    return word.text
