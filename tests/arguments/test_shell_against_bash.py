"""Whatever real bash runs or redirects, the reader has listed, or it has called the line unreadable.

`python -m tests.arguments.test_shell_against_bash SEED LINES` makes a longer run.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from random import Random
from select import select

import pytest

from broker.arguments import shell, shell_programs, shell_syntax
from broker.arguments.shell import read_line
from broker.arguments.shell_files import find_files
from broker.arguments.shell_words import UnreadableLine

pytestmark = pytest.mark.skipif(not (shutil.which("bash") or os.environ.get("CI")), reason="needs bash")

STUBS = {"git": 0, "ok": 0, "no": 1}
REAL = ("bash", "sh", "env", "timeout", "xargs", "find", "nice", "nohup", "cat", "stdbuf")
STUB = """#!/bin/sh
entry={name}
for word; do entry="$entry\037$word"; done
[ /dev/stdin -ef {folder}/secret ] && entry="<$entry"
printf '%s\036' "$entry" >> {log}
exit {status}
"""

# In these, a capital in angle brackets is filled in: a <L>ist, <C>ommand, <S>imple command, <P>rogram,
# <W>ord, <R>edirection, <F>ile or <D>irectory, or a list that is <Q>uoted.
GRAMMAR = {
    "L": ["<C>"] * 8
    + ["<C>; <L>", "<C> && <L>", "<C> || <L>", "<C> | <C>", "<C> |& <C>", "<C> & <L>", "<C>\n<L>", "! <C>"]
    + ["<C> # ' <S>\n<L>", "<C> # \\\n<L>", "<C> &&\n<C>", "time <C>", "time -p ! <C>", "<C> \\\n && <C>"]
    + ["cd <D> && <L>", "cd <D>; <L>", "cd <D> || <L>", "! cd <D> || <L>", "pushd <D> && <L>", "cd; <L>"]
    + ["command cd <D> && <L>", "cd <D> | <C>; <L>", "cd <D> <R> && <L>", "x=<W>; <L>", "x=(<W> <W>); <L>"]
    + ["<S> <<E\n <W>\nE\n<L>", "<S> <<'E'\n<W>\n E\n'\nE\n<L>", "<S> <<-E; <S>\n\t<W>\n\tE\n<L>"]
    + ["<S> <<E <<\\F | <S>\n<W>\\\nE\nE\n<W>\nF\n<L>", "<S> <<E <R> && <S>\nE\\\n\n<L>\nE\nok"],
    "C": ["<S>"] * 22
    + ["(<L>)", "{ <L>; }", "( <L> ) <R>", "{ <L>; } <R>", "if <L>; then <L>; else <L>; fi", "<R>"]
    + ["if no; then <L>; elif <L>; then <L>; fi", "for x in <W> <W>; do <L>; done", "[ <W> <R> ]"]
    + ["for ((i=0; i<2; i++)); do <L>; done <R>", "until <L>; ok; do <L>; done", "(( 1 + $(<L>) 0 ))"]
    + ["case <W> in b) <L>;; (a|<W>) <L>;& *) <L>;; esac", "[[ <W> == <W> || -n <W> ]]", "(( x ))"]
    + ["{ f() { <L>; }; <C>; f; }", "{ function g { <L>; } <R>; g; }", "[[ a =~ (<W>|b) ]]", "test -v <W>"]
    + ["bash -c <Q>", "sh -ec <Q> <W>", "eval <Q>", "trap <Q> EXIT", "echo <Q> | sh", "export y=<W>"],
    "S": ["<P>", "<P> <W>", "<P> <W> <W>", "<P> <W> <R>", "<P> <R> <W>", "<R> <P> <W>", "y=<W> <P> <W>"] * 3
    + ["env -u y z=1 <S>", "env -C <D> sh -c <Q>", "timeout -k 1 5 <S>", "nice -n 1 <S>", "nohup <S>"]
    + ["command <S>", "command -v <S>", "exec <S>", "xargs -n1 <S>", "echo git | xargs -I{} <S>"]
    + ["find . -name secret -exec <P> <W> {} \\;", "stdbuf -oL <S>"],
    "P": ["git", "ok", "no"] * 5
    + ["g''it", "\\git", '"git"', "gi\\\nt", "$'git'", "{git,a}", "$x", "$(echo git)"],
    "W": ["a", "push", "--force", "secret", "git"] * 3
    + [
        "'a b'",
        '"a  b"',
        "pu\\sh",
        "''",
        "a#b",
        "{}",
        "{a,b}c",
        "a{,}",
        "{a,{b,c}}",
        "{1..2}",
        "{a},b}",
        "s*",
    ]
    + [
        "[s]ecret",
        "$x",
        '"$x"',
        "~",
        "a=~",
        "$HOME",
        "$'a\\tb'",
        "$'\\x61'",
        '$"a"',
        '"\\a\\$\\""',
        "a$",
        "\\;",
    ]
    + ["$(<L>)", '"$(<L>)"', "`<S>`", '"`<S>`"', "`ok \\`<S>\\``", "<(<L>)", "${u:-<W>}", '"${u:-<W>}"']
    + ["${x#<W>}", "$((1 + $(<L>) 0))", "'$(git hidden)'", "'a[$(git hidden)]'", "${a[x]}", "${HOME:x}"]
    + ["\"$(cat <<'E'\n<W> ) '\nE\n)\"", '"$(cat <<E\n<W>\nE\n)"', "'a\nb'", '"a\\\nb"', "a\\ b", "${x@P}"],
    "R": [
        *["> <F>", "><F>", ">> <F>", "2> <F>", "&> <F>", "&>> <F>", ">| <F>", "<> <F>", ">& <F>", "3><F>"],
        *["2>&1", ">&2", "< secret", "<s*t", "<<< <W>", "> >(<L>)"],
    ],
    "F": [
        "out",
        "log",
        "'o t'",
        'o"u"t',
        "o\\*",
        "$x",
        "$HOME/h",
        "~/h",
        "$PWD/p",
        "../up",
        "link/f",
        "2",
        "o*",
    ],
    "D": ["sub", "sub", "..", "missing", "link", "link/..", "-P link/..", "su*", "$x", "~", "-"],
}
NOISE = [*" \n\t;&|()<>{}'\"`\\$#!=*[]-", "\\\n", "\r", "$(", "<<E\n", "\nE\n", " git "]


def generated(random, symbol="L", depth=0):
    if symbol == "Q":
        return "'" + generated(random, "L", depth).replace("'", "'\\''") + "'"
    forms = GRAMMAR[symbol]
    text = random.choice(forms if depth < 6 else forms[:3])
    done, *parts = text.split("<")
    for part in parts:
        is_symbol = part[1:2] == ">" and part[0] in "LCSPWRFDQ"
        done += generated(random, part[0], depth + 1) + part[2:] if is_symbol else "<" + part
    return done


def lines(seed, count):
    """A third are damaged at random. Those have no slash, so they cannot name a path outside the folder."""
    random = Random(seed)
    while count:
        line = generated(random)
        if len(line) > 300 or line.count("..") > 3:
            continue
        if "/" not in line and "until" not in line and "for ((" not in line and random.random() < 0.45:
            for _ in range(random.randint(1, 2)):
                at = random.randrange(len(line) + 1)
                line = line[:at] + random.choice([*NOISE, "", "", "", ""]) + line[at + random.randint(0, 1) :]
        count -= 1
        yield line


class Scratch:
    def __init__(self, root):
        self.bin, self.log, self.tree = root / "bin", root / "log", root / "tree"
        self.folder, self.home = self.tree / "1/2/3/4/5/6/work", self.tree / "1/2/3/4/5/6/home"
        self.bin.mkdir()
        for name, status in STUBS.items():
            (self.bin / name).write_text(
                STUB.format(name=name, status=status, log=self.log, folder=self.folder)
            )
            (self.bin / name).chmod(0o755)
        for name in filter(shutil.which, REAL):
            (self.bin / name).symlink_to(shutil.which(name))
        (self.folder / "sub/deep").mkdir(parents=True)
        self.home.mkdir()
        (self.folder / "link").symlink_to("sub/deep")
        (self.folder / "secret").touch()

    def run(self, line):
        """Its exit status, the stubs' entries in the log, and the files that it made."""
        self.log.write_text("")
        ended, held = os.pipe()  # Every descendant holds it open, those in the background too.
        process = subprocess.Popen(
            [self.bin / "bash", "--norc", "-c", "--", line],
            cwd=self.folder,
            env={"PATH": str(self.bin), "HOME": str(self.home), "FUNCNEST": "3"},
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL),
            pass_fds=[held],
            start_new_session=True,
        )
        os.close(held)
        if not select([ended], [], [], 1)[0]:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        os.close(ended)
        status = process.wait()
        made = {f"{folder}/{name}" for folder, _, names in os.walk(self.tree) for name in names}
        made.discard(f"{self.folder}/secret")
        for path in made:
            Path(path).unlink()
        return status, self.log.read_bytes().decode(errors="replace").split("\x1e")[:-1], made

    def outcome(self, line):
        read = read_line(line)
        try:
            files = list(find_files(read.candidates, str(self.folder), str(self.home)))
        except UnreadableLine:
            return "unreadable"
        if read.unreadable:
            return "unreadable"
        status, entries, made = self.run(line)
        runs = [entry.lstrip("<").split("\x1f") for entry in entries]
        for program, *arguments in runs:
            same = [command for command in read.commands if command.program == program]
            if not any(not command.literal or list(command.arguments) == arguments for command in same):
                return f"MISSED the command {[program, *arguments]}"
        if missed := made - {file.path for file in files if file.written}:
            return f"MISSED the files {missed}"
        if any(entry[0] == "<" for entry in entries) and not any(f.path.endswith("/secret") for f in files):
            return "MISSED a file that was read"
        alone = {command.program for command in read.commands if command.alone} & STUBS.keys()
        if status == 0 and alone - {run[0] for run in runs if STUBS[run[0]] == 0}:
            return "MISSED that a command is not alone"
        return "wrote" if made else "ran" if runs else "did nothing"


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return Scratch(tmp_path_factory.mktemp("bash").resolve())


def test_whatever_bash_runs_or_writes_was_listed_or_unreadable(scratch):
    outcomes = {line: scratch.outcome(line) for line in lines(1, 400)}
    assert not {line: outcome for line, outcome in outcomes.items() if outcome.startswith("MISSED")}
    counts = Counter(outcomes.values())
    assert min(counts["unreadable"], counts["wrote"], counts["ran"]) > 50


@pytest.mark.parametrize(
    ("holder", "name", "fault", "sign"),
    [
        (shell, "_entered", lambda here, target: here, "cd "),
        (shell_syntax, "expanded", lambda word: [word], ",b}"),
        (shell_syntax._Parser, "_in_quotes", None, "<<E"),
        (shell_programs, "_find", lambda arguments: [], "-exec"),
        (shell_programs, "_OPAQUE", (), "eval"),
    ],
)
def test_a_planted_fault_is_found(scratch, monkeypatch, holder, name, fault, sign):
    real = getattr(holder, name)
    monkeypatch.setattr(
        holder, name, (lambda self, end: real(self, end) if end else []) if fault is None else fault
    )
    assert any(scratch.outcome(line).startswith("MISSED") for line in lines(2, 3000) if sign in line)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        place, totals = Scratch(Path(folder).resolve()), Counter()
        for text in lines(int(sys.argv[1]), int(sys.argv[2])):
            if (result := place.outcome(text)).startswith("MISSED"):
                print(repr(text), result, flush=True)
            totals[result.partition(" the")[0]] += 1
        print(totals)
