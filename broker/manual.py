"""The shipped docs as data, for the Workbench's Help and for `broker docs-mcp`."""

import re
import sqlite3
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from threading import Lock

from broker.domain.errors import Refusal, nearest, quoted
from broker.shipped import DOCS

ABOUT = "A capability broker for AI agents: finite grants, Cedar decisions, and a verifiable record."
_HEADING_OR_CODE = re.compile(r"^```.*?^```|^#{1,6} (?P<heading>[^\n]+)", re.MULTILINE | re.DOTALL)
_LINK = re.compile(r"!?\[([^\]]*)\]\([^)]*\)")
_MARKUP = re.compile(r"^```\w*|^\|[-| :]+$|\*\*|`", re.MULTILINE)
_MOST_WORDS = 32
_FILLERS = re.compile(
    "a|an|the|i|my|me|we|our|you|it|its|this|that|is|are|was|be|do|does|did|can|should|how|what|why|where"
    "|when|which|who|to|of|in|on|for|from|with|and|or|if|up|out"
)
_SEARCH = """SELECT rowid, snippet(sections, 2, char(2), char(2), '…', ?) FROM sections WHERE sections MATCH ?
    ORDER BY bm25(sections, 2, 8, 1) LIMIT ?"""
_searching = Lock()


@dataclass(frozen=True)
class Page:
    name: str
    title: str
    summary: str
    markdown: str


@dataclass(frozen=True)
class Section:
    page: str
    heading: str
    markdown: str


@dataclass(frozen=True)
class Hit:
    section: Section
    excerpt: list[str]
    """Plain text, in which every second piece is what matched."""


@cache
def pages() -> dict[str, Page]:
    return {path.stem: _page(path.stem, path.read_text("utf-8")) for path in sorted(DOCS.glob("*.md"))}


def _page(name: str, markdown: str) -> Page:
    title, *blocks = markdown.strip().split("\n\n")
    prose = next((block for block in blocks if not block.startswith(("#", "|", "!", "```"))), "")
    plain = _LINK.sub(r"\1", " ".join(prose.split()))
    return Page(name, title.lstrip("# "), re.split(r"(?<=\.) ", plain, maxsplit=1)[0], markdown)


def page(name: str) -> Page:
    if found := pages().get(name.removesuffix(".md")):
        return found
    raise Refusal("not_found", f"the manual has no page {quoted(name)}", nearest(name, pages()))


def index() -> str:
    """In the format of llms.txt."""
    links = "".join(f"- [{p.title}](/docs/{p.name}.md): {p.summary}\n" for p in pages().values())
    whole = "- [The whole manual](/llms-full.txt): every page above, in one file.\n"
    return f"# broker\n\n> {ABOUT}\n\n## Docs\n\n{links}\n## Optional\n\n{whole}"


def whole() -> str:
    return "\n\n".join(page.markdown for page in pages().values())


@cache
def _sections() -> list[Section]:
    sections = []
    for page in pages().values():
        headings = [match for match in _HEADING_OR_CODE.finditer(page.markdown) if match["heading"]]
        ends = [*(match.start() for match in headings[1:]), None]
        for match, end in zip(headings, ends, strict=False):
            sections.append(Section(page.name, match["heading"], page.markdown[match.start() : end].strip()))
    return sections


def section(name: str, heading: str) -> Section:
    own = [each for each in _sections() if each.page == page(name).name]
    if found := next((each for each in own if each.heading.casefold() == heading.strip().casefold()), None):
        return found
    headings = [each.heading for each in own]
    raise Refusal("not_found", f"that page has no section {quoted(heading)}", nearest(heading, headings))


@cache
def _text_index() -> sqlite3.Connection:
    connection = sqlite3.connect(":memory:", check_same_thread=False)
    connection.execute("CREATE VIRTUAL TABLE sections USING fts5(title, heading, text, tokenize = porter)")
    for number, each in enumerate(_sections()):
        text = _MARKUP.sub("", _LINK.sub(r"\1", each.markdown.partition("\n")[2]))
        row = (
            number,
            pages()[each.page].title,
            each.heading,
            " ".join(text.replace(" | ", " · ").replace("|", " ").split()),
        )
        connection.execute("INSERT INTO sections (rowid, title, heading, text) VALUES (?, ?, ?, ?)", row)
    return connection


@cache
def _words() -> set[str]:
    return set(re.findall(r"\w+", whole().casefold()))


def search(query: str, limit: int = 8, excerpt_words: int = 32) -> list[Hit]:
    """The best sections first. Neighbours also count as a phrase and as one word: `back up`, `backup`."""
    words = re.findall(r"\w+", query.casefold())[:_MOST_WORDS]
    terms = [word for word in words if not _FILLERS.fullmatch(word)] or words
    terms += [joint.join(pair) for pair in pairwise(words) if pair[0] in terms for joint in (" ", "")]
    # In `back up` and `log in`, the first word alone means something else.
    verbs = {verb for verb, rest in pairwise(words) if _FILLERS.fullmatch(rest) and verb + rest in _words()}
    if not (terms := [term for term in terms if term not in verbs]):
        return []
    wanted = " OR ".join(f'"{term}"' for term in dict.fromkeys(terms))
    with _searching:
        rows = _text_index().execute(_SEARCH, (excerpt_words, wanted, limit)).fetchall()
    return [Hit(_sections()[number], excerpt.split("\x02")) for number, excerpt in rows]
