"""Scanning against SHA-256 of the same bytes, how often it fires on source, and the parsers' worst inputs."""

import hashlib
import json
import sysconfig
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import process_time

from benchmarks.report import Figure, main
from broker.arguments.contents import load_readers, read_contents
from broker.arguments.scanning import Scanner, Unscannable
from broker.domain.tools import ToolSpec

ROOT = Path(__file__).parent.parent
SUFFIXES = {".py", ".md", ".toml", ".json", ".cedar", ".sql", ".html", ".js"}
SPEC = ToolSpec(id="a.b", description="", input_schema={}, urls=("u",), emails=("e",), sql={"q": "postgres"})
QUERY = "SELECT c.name, sum(o.total) FROM orders o JOIN customers c ON c.id = o.customer GROUP BY 1 LIMIT 10"
HOSTILE_TEXTS = ["4", "4 ", "4000 ", "5900000000000000,", "-eyJ", " sk-", "-----BEGIN " + "PRIVATE KEY-----a"]
HOSTILE_ARGUMENTS = [
    *({"q": "SELECT 1" + part * count} for part, count in [(",", 16_000), (",a", 990), ("+a.b", 490)]),
    *({"q": "SELECT 1 FROM a" + part * count} for part, count in [(" JOIN a", 40), (" UNION TABLE a", 660)]),
    {"q": "SELECT " + "$a " * 5400},
    {"q": "BEGIN SHOW " * 1400},
    {"u": ["http://" + "".join(map(chr, range(0x4E00, 0x4E00 + 4000)))] * 8},
    {"u": "http://a.test/" + "%61" * 10_900},
    {"e": ["a@" + "ü." * 120 + "test"] * 4},
    {"e": ["a " * 70 + "<a@b.test>"] * 100},
]


def _seconds(run: Callable[[], object]) -> float:
    """The least CPU time of three runs."""
    times = []
    for _ in range(3):
        began = process_time()
        with suppress(Unscannable):
            run()
        times.append(process_time() - began)
    return min(times)


def _sources(folders: Iterable[Path]) -> Iterator[str]:
    for path in sorted(path for folder in folders for path in folder.rglob("*") if path.suffix in SUFFIXES):
        if path.is_file():
            yield path.read_text("utf-8", "replace")


def _hits(scanner: Scanner, name: str, texts: Iterable[str]) -> list[Figure]:
    files, size, kinds = 0, 0, Counter[str]()
    for text in texts:
        files, size = files + 1, size + len(text)
        try:
            kinds.update(scanner.find(text))
        except Unscannable:
            kinds["unscannable"] += 1
    corpus = f"{name} ({files:,} files, {size / 1e6:.0f} MB)"
    return [Figure(f"{corpus}: {kind}", kinds[kind], "files") for kind in (*scanner.kinds, "unscannable")]


def measure(quick: bool) -> list[Figure]:
    scanner, size = Scanner({}), 1 << (18 if quick else 23)
    own = list(
        _sources(ROOT / name for name in ("broker", "tests", "docs", "policies", "schemas", "examples"))
    )
    prose = "".join(own)
    text = (prose * (size // len(prose) + 1))[:size]
    rows = [{"id": n, "name": f"user {n}", "note": text[n * 90 : n * 90 + 90]} for n in range(size // 140)]
    data, encoded = text.encode(), json.dumps(rows)
    rate = len(data) / 1e6 / _seconds(partial(scanner.find, text))
    hashing = len(data) / 1e6 / _seconds(partial(hashlib.sha256, data))
    in_rows, decoding = (
        len(encoded) / 1e6 / _seconds(run)
        for run in (partial(scanner.find, rows), partial(json.loads, encoded))
    )
    hostile = max(_seconds(partial(scanner.find, unit * (size // len(unit)))) for unit in HOSTILE_TEXTS)
    load_readers(SPEC)
    ordinary = _seconds(lambda: [read_contents({"q": QUERY}, SPEC) for _ in range(100)]) / 100
    worst = max(_seconds(lambda sent=sent: read_contents(dict(sent), SPEC)) for sent in HOSTILE_ARGUMENTS)
    installed = _sources([Path(sysconfig.get_path("purelib")) / ("mcp" if quick else "")])
    return [
        Figure("Scanning ordinary text", rate, "MB/s", at_least=100),
        Figure("The same, beside a hash", rate, "MB/s", hashing, "SHA-256"),
        Figure("Scanning small JSON records", in_rows, "MB/s", decoding, "json.loads"),
        Figure(
            "Scanning the slowest hostile text", hostile * 1e3, "ms", len(data) / rate / 1e3, "ordinary text"
        ),
        Figure(
            "Reading the slowest hostile argument", worst * 1e3, "ms", ordinary * 1e3, "an ordinary query"
        ),
        *_hits(scanner, "This repository", own),
        *_hits(scanner, "Installed packages", installed),
    ]


if __name__ == "__main__":
    main(measure)
