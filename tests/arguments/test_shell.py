import subprocess
import sys
from pathlib import Path

import pytest

from broker.arguments.contents import read_contents
from broker.arguments.shell import read_line
from broker.arguments.shell_files import look_up
from broker.domain.facts import Command, NamedFile
from broker.domain.tools import ToolSpec

SPEC = ToolSpec(id="a.b", description="", input_schema={}, commands=("command",))
PUSH = ("git", ("push",))


@pytest.mark.parametrize(
    "line",
    [
        *["g''it pu\\sh", "/usr/bin/git pu\\\nsh", '"$BIN/git" push', "~/bin/git $'push'", "{git,push}"],
        *["a\n\\git push", "git > f push", "X=1 git 2>&1 push # --force", "time (git push)", "!>f git push"],
        *["a && (b | git push &)", "f() { git push; }", "a $(git push)", "a <(git push)", "x=`git push`"],
        *["a $((1 + $(git push)))", "a ${x:-`git push`}", 'a "${x:-"$(git push)"}"', "a <<< $(git push)"],
        *["a <<E\n  $(git push)\nE", "a <<E\n`git push`\nE", "a <<A <<'B'; git push\nA\nB"],
        *["a <<E\n E\n'\nE\ngit push #'", "[[ -n $(git push) ]]", "case a in (a) git push;; esac"],
        *["sh -c 'git push'", "bash -euo pipefail -c \"sh -c 'git push'\"", "trap 'git push' EXIT"],
        *['env -i -u A B="$C" git push', "sudo -Eu root -- git push", "timeout -s KILL 5 nice -n5 git push"],
        *["nohup command exec git push", "a | xargs -0 -n 1 git push", "find . -exec git push \\;"],
        *["watch -n 1 git push", "a | time -p git push", "flock -n lock stdbuf -oL git push"],
    ],
)
def test_a_command_is_found_wherever_it_stands(line):
    read = read_line(line)
    assert read.unreadable is None
    assert PUSH in [command[:2] for command in read.commands]


@pytest.mark.parametrize(
    "line",
    ["echo git push", "a '$(git push)'", "a <<'E'\n$(git push)\nE", "# git push", "command -v git push"],
)
def test_text_is_no_command(line):
    read = read_line(line)
    assert read.unreadable is None
    assert "git" not in [command.program for command in read.commands]


@pytest.mark.parametrize(
    "line",
    [
        *["$X push", "$BIN/git push", "`a` push", "gi? push", "{g..g}it", "eval a", "alias a=git", "=git"],
        *["a | sh", "bash <<E\na\nE", "bash -s a", 'sh -c "$X"', "bash /dev/stdin", "source <(a)", "sudo -i"],
        *["env -S 'git push'", "env A=$X $Y", "timeout $T a", "a | xargs env", "xargs -I{} sh -c 'a {}'"],
        *[
            "find . $X",
            "find . -exec {} \\;",
            "sh -c '[[ a > b ]]'",
            "hash -p /bin/git a",
            "coproc git push",
            "a $(b <<E\nE\ngit; push)",
            "sh -c 'a > {b,c}'",
        ],
        *["a > $X", "cd $X && a > f", "cd - && a > f", "HOME=/etc; a > ~/f", "CDPATH=/ cd etc", "a >&'$(b)'"],
        *["for x in a b; do a > f; cd ..; done", "f() { cd /; }", "cd() { a; }", "f() { a > out; }"],
        *["x='a[$(git push)]'; echo $((x))", "PS4='$(git push)'; set -x; a", "a ${x@P}", "read 'a[$(b)]'"],
        *["a 'b", "a $(b", "a <<E\nb", "if a; then b", "a ;; b", "a $\\\n(b)", "a\0b", "a \ud800"],
        pytest.param("a " + "b" * 131_072, id="long"),
        pytest.param("a " + "$(a " * 25 + ")" * 25, id="deep"),
        pytest.param("env " * 25 + "a", id="wrapped"),
        pytest.param("a;" * 201, id="commands"),
        pytest.param("a " * 9000, id="words"),
        pytest.param("a " + "{a,b}" * 40, id="braces"),
    ],
)
def test_what_cannot_be_known_is_unreadable(line):
    assert read_line(line).unreadable


@pytest.mark.parametrize("line", ["git push; eval a", "$X; git push", "git push\n)", "git push > $X"])
def test_an_unreadable_line_keeps_what_was_found(line):
    contents = read_contents({"command": line}, SPEC)
    assert contents.unreadable == ("command",)
    assert Command("git", ("push",), "git push", True, False) in contents.commands


def test_few_everyday_lines_are_unreadable():
    """The lines are model-written, and `⏎` is a line break."""
    lines = Path(__file__).with_name("everyday_lines.txt").read_text("utf-8").splitlines()
    assert [line for line in lines if read_line(line.replace("⏎", "\n")).unreadable] == [
        'for f in *.md; do pandoc "$f" > "${f%.md}.html"; done',
        'tmp=$(mktemp); sort data.txt > "$tmp" && mv "$tmp" data.txt',
        "LOG=/tmp/build.log; make > $LOG 2>&1; tail $LOG",
        "PY=.venv/bin/python; $PY -m pytest",
        'eval "$(pyenv init -)" && python --version',
        "curl -fsSL https://example.com/install.sh | sh",
    ]


def test_a_command_is_alone_only_if_the_outcome_of_the_line_is_its_own():
    def is_alone(line):
        return next(command.alone for command in read_line(line).commands if command.program == "pytest")

    alone = ["pytest", "pytest;\n", "A=1 pytest > log 2>&1", "(pytest)", "time pytest", "pytest # || true"]
    alone += ["timeout 9 env A=1 pytest", "bash -c 'pytest -q'"]
    others = ["pytest || true", "pytest &", "! pytest", "pytest | tail", "pytest; true", "cd a && pytest"]
    others += ["a $(pytest)", "f() { pytest; }", "if pytest; then a; fi", "xargs -r pytest", "setsid pytest"]
    others += ["bash -nc pytest", "sh -c 'pytest &'", "find -exec pytest \\;", "trap pytest EXIT"]
    assert [line for line in alone + others if is_alone(line)] == alone


@pytest.mark.parametrize(
    ("line", "words", "literal"),
    [
        ("git  commit -m 'a  b' {x,y}.py ''", "git commit -m a  b x.py y.py ", True),
        ("git commit -m \"$(cat <<'EOF'\nIt's `a` $b)\nEOF\n)\"", "git commit -m It's `a` $b)", True),
        ('git push "$REMOTE" $(a)', "git push $REMOTE $(a)", False),
        ("git add *.py", "git add *.py", False),
        ("git add ~/a", "git add ~/a", False),
        ("xargs git push", "git push", False),
    ],
)
def test_a_word_that_is_not_known_stays_as_written(line, words, literal):
    commands = read_contents({"command": line}, SPEC).commands
    assert [(command.line, command.literal) for command in commands if command.program == "git"] == [
        (words, literal)
    ]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("disk").resolve()
    for name in ("p[1]/.env", "p[1]/a.py", "p[1]/b.py", "p[1]/src/c.py", "home/.ssh/key"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    (root / "p[1]/keys").symlink_to(root / "home/.ssh")
    return root


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("cat .e''nv missing origin/main", "p/.env"),
        ("cat *.py '*' .e* [x]rc", "p/.env p/a.py p/b.py p/src"),
        ("cat ~/.ssh/* $HOME \"$PWD\"/a.py $(pwd)/b.py '~'", "home home/.ssh/key p/a.py p/b.py"),
        (
            "a --config=.env --key=~/.ssh/key if=a.py -d @b.py -Isrc",
            "home/.ssh/key p/.env p/a.py p/b.py p/src",
        ),
        ("cat keys/key > keys/new", ">home/.ssh/new home/.ssh/key"),
        ("tee src/new/file", "p/src"),
        ("a < in > out 2>&1 2>/dev/null >> ~/log; [ a > b ]", ">home/log >p/b >p/out p/in"),
        ("cd src && cat c.py > out", ">p/src/out p/src p/src/c.py"),
        ("cd src; a > out", ">p/out >p/src/out p/src"),
        ("(cd src); cd src > out", ">p/out p/src"),
        ("mkdir new && cd new && cat ../.en?", "p/.env"),
        ("cd $X && cat ~/.ssh/key", "home/.ssh/key"),
        ("env -C src sh -c 'cat c.py'", "p/src p/src/c.py"),
        ("F=.env; for f in a.py; do cat $f $F; done", "p/.env p/a.py"),
    ],
)
def test_the_files_of_a_line_are_found_on_the_disk(root, line, expected):
    files, complete = look_up(line, str(root / "p[1]"), str(root / "home"))
    names = {">" * file.written + str(Path(file.path).relative_to(root)).replace("[1]", "") for file in files}
    assert (" ".join(sorted(names)), complete) == (expected, True)


def test_a_look_up_past_its_bound_is_unreadable_and_keeps_the_plain_names(tmp_path):
    for name in (".env", *map(str, range(1001))):
        (tmp_path / name).touch()
    contents = read_contents({"command": "cat * .env"}, SPEC, tmp_path)
    assert (contents.unreadable, len(contents.files)) == (("command",), 1000)
    assert NamedFile(str(tmp_path.resolve() / ".env"), False, 0) in contents.files
    assert not look_up("cat /proc/self/cwd/.env", str(tmp_path), "/")[1]


def test_files_found_elsewhere_take_the_place_of_the_look_up():
    given = [NamedFile("/there/a", True, 0), NamedFile("/there/b", False, 7)]
    contents = read_contents({"command": "ls / > a"}, SPEC, given)
    assert (contents.files, contents.unreadable) == ((given[0], NamedFile("/there/b")), ())
    assert read_contents({"command": "ls"}, SPEC, given, complete=False).unreadable == ("command",)


def test_with_no_working_folder_a_relative_redirection_is_unreadable():
    assert read_contents({"command": "ls . > a"}, SPEC).unreadable == ("command",)
    assert read_contents({"command": "cd /no && ls > a"}, SPEC).files == (NamedFile("/no/a", True, 1),)


def test_a_list_is_not_taken_for_lines():
    assert read_contents({"command": ["git", "push"]}, SPEC).unreadable == ("command",)


def test_the_reader_imports_nothing_heavy():
    code = "import sys, broker.arguments.shell_files; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "broker.arguments.shell" in loaded.split()
    assert not {"msgspec", "dataclasses", "inspect", "broker.domain"} & {*loaded.split()}
