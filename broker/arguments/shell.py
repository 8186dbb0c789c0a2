"""Reads a shell line: the simple commands that it may run, and the files that it may name. It does no I/O."""

import re
from typing import NamedTuple

from broker.arguments.shell_programs import inner_commands
from broker.arguments.shell_syntax import parse
from broker.arguments.shell_tree import Node, Redirection, Survey
from broker.arguments.shell_words import HOME, UnreadableLine, Word, is_relative

MAX_CHARACTERS = 131_072
MAX_COMMANDS = 200
MAX_FOLDERS = 16
"""That a line may be in at one point, since each `cd` may fail."""

Folder = tuple[str, ...] | None
"""The patterns of the `cd`s that lead to it from the working folder. None is one that cannot be told."""
Folders = frozenset[Folder]

_UNKNOWN: Folders = frozenset({None})
_CHANGES_THE_SHELL = re.compile(
    r"(PS4|BASH_ENV|BASH_ALIASES|BASH_CMDS|BASHOPTS|SHELLOPTS|CDPATH|GLOBIGNORE|ZDOTDIR)(\+?=|\[|$)|BASH_FUNC_"
)
_MOVES_A_PLACE = re.compile(r"(\w+=)?(HOME|PWD)(\+?=|\[|$)|IFS\+?=.")
_NUMERIC_VARIABLE = re.compile(r"(S?RANDOM|OPTIND|SECONDS|HISTCMD)\b")
_DECLARING = frozenset({"let", "declare", "typeset", "local", "readonly"})
_NAMING = frozenset({"read", "unset", "export", "mapfile", "readarray", "getopts", "wait", "env", "sudo"})
_FOLLOWED = frozenset({"cd", "pushd", "popd", "pwd", "cat", "command", "builtin"})
"""What these do is relied on, so no function may take their names."""


class SimpleCommand(NamedTuple):
    program: str
    arguments: tuple[str, ...]
    literal: bool
    alone: bool


class Candidate(NamedTuple):
    """A word that may name a file, or a redirection, which does."""

    pattern: str
    folders: Folders
    command: int | None
    """The index of its command. None if it is not any one command's."""
    redirected: bool = False
    written: bool = False


class Line(NamedTuple):
    commands: tuple[SimpleCommand, ...] = ()
    candidates: tuple[Candidate, ...] = ()
    unreadable: str | None = None
    """Why the line cannot be read. What was found in it is still listed, so that rules can deny it."""


def read_line(text: str) -> Line:
    if len(text) > MAX_CHARACTERS or "\0" in text or text.encode(errors="replace").decode() != text:
        return Line(unreadable=f"it has over {MAX_CHARACTERS:,} characters, or is not text")
    reader, script = _Reader(), Node("list")
    try:
        parse(text, reader.survey, script)
    except UnreadableLine as error:
        reader.doubt(str(error))  # Bash still runs the lines before a mistake.
    try:
        reader.visit(script, frozenset({()}), alone=True)
        reader.finish()
    except UnreadableLine as error:
        reader.doubt(str(error))
    commands = [
        command._replace(alone=False) if reader.unreadable else command for command in reader.commands
    ]
    return Line(tuple(commands), tuple(dict.fromkeys(reader.candidates)), reader.unreadable)


class _After(NamedTuple):
    """Where the shell may be after a command."""

    succeeded: Folders
    failed: Folders

    @property
    def either(self) -> Folders:
        return self.succeeded | self.failed


class _Reader:
    def __init__(self) -> None:
        self.survey = Survey()
        self.commands: list[SimpleCommand] = []
        self.candidates: list[Candidate] = []
        self.unreadable: str | None = None
        self._moves_a_place = False

    def doubt(self, reason: str) -> None:
        self.unreadable = self.unreadable or reason

    def finish(self) -> None:
        if self.survey.evaluates and self.survey.quotes_code:
            self.doubt("arithmetic may run a command that is quoted elsewhere in the line")
        for pattern, folders, _, redirected, _ in self.candidates:
            if redirected and None in folders and is_relative(pattern):
                self.doubt("a redirection's folder is not known until the line runs")
            if self._moves_a_place and "\0" in pattern:
                self.doubt("it both sets and uses `HOME` or `PWD`")

    def visit(self, node: Node, here: Folders, alone: bool = False) -> _After:
        if node.kind in ("&&", "||"):
            return self._chain(node, here)
        if len(here) > MAX_FOLDERS:
            here = frozenset({(), None})
        own = len(self.commands) if node.kind == "simple" and node.words else None
        first = len(self.candidates)
        after = self._run(node, here, alone)
        if own is not None and len(self.commands) != own + 1:
            own = None  # A wrapper hands its redirections on.
        for word in node.values:
            self._note_variable(word)
            self._name(word, here, None)
        for redirection in node.redirections:
            self._redirect(redirection, here, own)
        if node.kind == "loop" and after.either != here:
            # A further round starts where the last one ended.
            self.candidates[first:] = [
                c._replace(folders=c.folders | _UNKNOWN) for c in self.candidates[first:]
            ]
            after = _After(after.either | _UNKNOWN, after.either | _UNKNOWN)
        for script in node.substitutions:
            self.visit(script, here)
        return after

    def _run(self, node: Node, here: Folders, alone: bool) -> _After:
        after = _After(here, here)
        if node.kind == "simple" and node.words:
            return self._command(node.words, here, alone)
        if node.kind in ("list", "group", "subshell"):
            for child in node.children:
                after = self.visit(child, after.either, alone and len(node.children) == 1)
            if node.kind == "subshell":
                return _After(here, here)
            return _After(after.succeeded, after.failed | here) if node.redirections else after
        if node.kind == "!":
            return _After(*reversed(self.visit(node.children[0], here)))
        if node.kind == "function":
            self._deferred(node.children[0], here)
            if node.words[0].text in _FOLLOWED:
                self.doubt(f"it redefines `{node.words[0].text}`")
            return after
        for child in node.children:
            left = self.visit(child, here).either
            # In zsh, the end of a pipeline runs in the shell itself.
            if node.kind in ("branch", "loop") or (node.kind == "|" and child is node.children[-1]):
                here |= left
        return _After(here, here)

    def _chain(self, node: Node, here: Folders) -> _After:
        links = []
        while node.kind in ("&&", "||"):  # Not by recursion, as a chain may be long.
            links.append(node)
            node = node.children[0]
        after = self.visit(node, here)
        for link in reversed(links):
            if link.kind == "&&":
                last = self.visit(link.children[1], after.succeeded)
                after = _After(last.succeeded, last.failed | after.failed)
            else:
                last = self.visit(link.children[1], after.failed)
                after = _After(last.succeeded | after.succeeded, last.failed)
        return after

    def _deferred(self, body: Node, here: Folders) -> None:
        """A function or a trap, which may run at any later point."""
        first = len(self.commands)
        self.visit(body, here | _UNKNOWN)
        if any(command.program in ("cd", "pushd", "popd") for command in self.commands[first:]):
            self.doubt("a function or a trap changes the folder")

    def _command(self, words: list[Word], here: Folders, alone: bool) -> _After:
        after, index = _After(here, here), len(self.commands)
        if index == MAX_COMMANDS:
            raise UnreadableLine(f"it has over {MAX_COMMANDS} commands")
        self.survey.step(len(words) + sum(len(word.text) for word in words) // 128)
        try:
            program, arguments = words[0].program, words[1:]
            texts = tuple(word.text for word in arguments if word.text or word.known)
            self.commands.append(SimpleCommand(program, texts, all(word.known for word in words), alone))
            inner = inner_commands(program, arguments)
        except UnreadableLine as error:
            self.doubt(str(error))
            for word in words:
                self._name(word, here, None)
            return after
        self._note_builtin(program, arguments)
        # A program without a slash is sought on the PATH.
        for word in words if "/" in words[0].text else arguments:
            self._name(word, here, index)
        for words_run, script, gives_outcome, folder in inner:
            there = here if folder is None else here | _entered(here, folder)
            with self.survey:
                if script is not None and program == "trap":
                    self._deferred(parse(script, self.survey), here)
                elif script is not None:
                    self.visit(parse(script, self.survey), there, alone and gives_outcome)
                elif words_run:
                    moved = self._command(words_run, there, alone and gives_outcome)
                    if program in ("builtin", "command", "time"):
                        after = _After(moved.either, moved.either)
        if program in ("cd", "pushd", "popd"):
            return _After(self._changed_folder(words, here), here)
        return after

    def _changed_folder(self, words: list[Word], here: Folders) -> Folders:
        operands = [word for word in words[1:] if word.text not in ("--", "-L", "-P")]
        if words[0].text == "cd" and len(words) == 1:
            self.candidates.append(Candidate(HOME, here, len(self.commands) - 1))  # As `cd ~` does.
            return frozenset({(HOME,)})
        if (
            words[0].text not in ("cd", "pushd")
            or len(operands) != 1
            or operands[0].text.startswith(("-", "+"))
        ):
            return here | _UNKNOWN | {()}
        return _entered(here, operands[0])

    def _note_builtin(self, program: str, arguments: list[Word]) -> None:
        """Some builtins take a variable's name, and evaluate its subscript."""
        if program in ("printf", "test", "["):
            after_option = [word.text.startswith("-v") or word.splits for word in arguments]
            arguments = [
                word for at, word in enumerate(arguments) if any(after_option[max(at - 1, 0) : at + 1])
            ]
        elif program not in _DECLARING | _NAMING:
            return
        for word in arguments:
            self._note_variable(word)
            if program not in ("env", "sudo"):
                name = word.text.partition("=")[0]
                is_plain = not {*name} & {*"[$`"}
                self.survey.evaluates |= program in _DECLARING or not is_plain
                self._moves_a_place |= not is_plain and program not in ("test", "[", "wait", "printf")

    def _note_variable(self, word: Word) -> None:
        if _CHANGES_THE_SHELL.match(word.text):
            self.doubt("it sets a variable that changes what the shell runs")
        self._moves_a_place |= bool(_MOVES_A_PLACE.match(word.text))
        self.survey.evaluates |= bool(_NUMERIC_VARIABLE.match(word.text))

    def _name(self, word: Word, here: Folders, command: int | None) -> None:
        if pattern := word.pattern:
            self.candidates.append(Candidate(pattern, here, command))

    def _redirect(self, redirection: Redirection, here: Folders, command: int | None) -> None:
        descriptor, operator, target, _ = redirection
        if operator.startswith("<<") or [piece.kind for piece in target.pieces] == ["pipe"]:
            return
        if operator.endswith("&"):
            if re.fullmatch(r"[0-9]+-?|-", target.text):
                return
            if not re.fullmatch(r"[\w./][\w./-]*", target.text):  # Bash expands this word twice.
                self.doubt("the target of `>&` is not plain")
        if (pattern := target.pattern) is None:
            self.doubt("a redirection's file is not known until the line runs")
        elif pattern:
            # What is open as standard output can be written through /dev/stdout.
            written = ">" in operator or descriptor in ("1", "2")
            self.candidates.append(Candidate(pattern, here, command, True, written))


def _entered(here: Folders, target: Word) -> Folders:
    if (pattern := target.pattern) is None:
        return _UNKNOWN | here
    if not is_relative(pattern):
        return frozenset({(pattern,)})
    return frozenset(None if folder is None else (*folder, pattern) for folder in here)
