"""A whole folder of rules as texts by name: rules, tallies, patterns, overrides, tests and guarantees."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unicodedata import normalize

from broker.domain.errors import SetupError, quoted
from broker.domain.tools import Catalog
from broker.policy.engine import Policy, load_policy
from broker.policy.rules import OVERRIDES, PATTERNS, SHIPPED, TALLIES, files_in, read_files, read_text
from broker.review.proof.files import GUARANTEES, read_guarantees
from broker.workspace import make_folder, sync_folder, write_private

MOST_FILES = 500
_LONGEST_NAME_BYTES = 200
_TEST_FOLDERS = ("tests/", OVERRIDES)
_NAME = re.compile(
    r"tallies\.toml|patterns\.toml"
    r"|(guarantees/|overrides/)?[^./\\][^/\\]*\.(?ai:cedar)|(tests|overrides)/[^./\\][^/\\]*\.(?ai:toml)"
)


def _tests(folder: Path) -> dict[str, str]:
    """One that cannot be read stops no rule from loading. `policy test` reports it."""
    found = {}
    for inner in _TEST_FOLDERS:
        with suppress(OSError):
            for path in files_in(folder / inner, ".toml"):
                with suppress(OSError, SetupError):
                    if path.name.isprintable():
                        found[inner + path.name] = read_text(path, path.name)
    return found


def read_folder(folder: Path, loaded: Policy | None = None) -> dict[str, str]:
    """Raises InvalidPolicy. Rules that were `loaded` from it are not read again, as they may have changed."""
    rules = loaded.files if loaded else read_files(folder)
    own = {name: text for name, text in rules.items() if not name.startswith(SHIPPED)}
    return own | read_guarantees(folder) | _tests(folder)


def load(files: Mapping[str, str], catalog: Catalog) -> Policy:
    """By way of a folder, so that it is the very set that the next start would read."""
    with scratch_folder(files) as folder:
        return load_policy(folder, catalog)


def guarantees_in(files: Mapping[str, str]) -> dict[str, str]:
    return {name: files[name] for name in sorted(files) if name.startswith(GUARANTEES)}


def changed(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    return sorted(name for name in {*before, *after} if before.get(name) != after.get(name))


def checked(files: Mapping[str, str]) -> dict[str, str]:
    """Files from another machine, as they would read once written. Raises ValueError for an unsafe name."""
    if len(files) > MOST_FILES:
        raise ValueError(f"a folder of rules has at most {MOST_FILES} files")
    seen: dict[str, str] = {}
    for name in files:
        if not (name.isprintable() and len(name.encode()) <= _LONGEST_NAME_BYTES and _NAME.fullmatch(name)):
            raise ValueError(
                f"{quoted(name)} is not the name of a file of rules, which is NAME.cedar, tallies.toml,"
                " patterns.toml, tests/NAME.toml, guarantees/NAME.cedar or one of overrides/"
            )
        if (other := seen.setdefault(normalize("NFC", name).casefold(), name)) != name:
            raise ValueError(f"{quoted(name)} and {quoted(other)} would be one file on some disks")
    return {name: re.sub("\r\n?", "\n", text.lstrip("\ufeff")) for name, text in files.items()}


def write_folder(folder: Path, files: Mapping[str, str]) -> None:
    """Leaves exactly these files of rules, and any other kind as it is. It can be run again after a crash."""
    places = [folder / inner for inner in ("", GUARANTEES, *_TEST_FOLDERS)]
    present = [
        path for place in (folder, folder / GUARANTEES, folder / OVERRIDES) for path in files_in(place)
    ]
    present += [path for path in files_in(folder, ".toml") if path.name.lower() in (TALLIES, PATTERNS)]
    for path in {*present, *(folder / name for name in _tests(folder))} - {folder / name for name in files}:
        path.unlink()
    for name, text in files.items():
        path, content = folder / name, text.encode()
        with suppress(OSError, SetupError):
            if read_text(path, name) == text:
                continue
        for place in (folder, path.parent):
            make_folder(place)
        write_private(path, content)
    for place in filter(Path.is_dir, places):
        sync_folder(place)


@contextmanager
def scratch_folder(files: Mapping[str, str]) -> Iterator[Path]:
    with TemporaryDirectory(prefix="broker-rules-") as scratch:
        for name, text in files.items():
            (path := Path(scratch, name)).parent.mkdir(exist_ok=True)
            path.write_bytes(text.encode())
        yield Path(scratch)
