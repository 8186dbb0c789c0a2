"""The shipped docs as data, for the Workbench's Help and for `broker docs-mcp`."""

import re
from dataclasses import dataclass
from functools import cache

from broker.domain.errors import Refusal, nearest, quoted
from broker.shipped import DOCS

ABOUT = "A capability broker for AI agents: finite grants, Cedar decisions, and a verifiable record."
_HEADING_OR_CODE = re.compile(r"^```.*?^```|^#{1,6} (?P<heading>[^\n]+)", re.MULTILINE | re.DOTALL)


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


@cache
def pages() -> dict[str, Page]:
    return {path.stem: _page(path.stem, path.read_text("utf-8")) for path in sorted(DOCS.glob("*.md"))}


def _page(name: str, markdown: str) -> Page:
    title, *blocks = markdown.strip().split("\n\n")
    prose = next((block for block in blocks if not block.startswith(("#", "|", "!", "```"))), "")
    plain = re.sub(r"\[([^\]]*)\]\([^)]*\)", r"\1", " ".join(prose.split()))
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


def search(query: str, limit: int = 8) -> list[Section]:
    """The sections that hold every word, those that have them in the heading or most often first."""
    words = query.casefold().split()[:16]

    def weight(section: Section) -> int:
        heading, text = section.heading.casefold(), section.markdown.casefold()
        counts = [text.count(word) + 10 * (word in heading) for word in words]
        return sum(counts) if all(counts) else 0

    return sorted(filter(weight, _sections()), key=weight, reverse=True)[:limit]
