"""Help: the manual as pages for people, and as Markdown for agents, who need no session to read it."""

import re
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import pairwise
from typing import TYPE_CHECKING

from litestar import Response
from markupsafe import Markup

from broker import manual
from broker.domain.errors import Refusal, quoted
from broker.shipped import DOCS
from broker.web.visit import Reply, Visit, page

if TYPE_CHECKING:
    from markdown_it.token import Token

_PAGE_LINK = re.compile(r"([\w-]+)\.md(#.*)?")


def anchor(heading: str) -> str:
    """As GitHub makes it, so that the manual's own links hold."""
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


def _all(tokens: list["Token"]) -> Iterator["Token"]:
    for token in tokens:
        yield token
        yield from _all(token.children or [])


@lru_cache(64)
def _html(name: str) -> Markup:
    from markdown_it import MarkdownIt

    markdown = MarkdownIt("commonmark", {"html": False}).enable("table")
    tokens = markdown.parse(manual.page(name).markdown)
    for token, following in pairwise(_all(tokens)):
        token.attrs.pop("style", None)  # A column's alignment, which the security policy would refuse.
        if token.type == "heading_open":
            token.attrSet("id", anchor(following.content))
        elif token.type == "table_open":
            token.attrSet("tabindex", 0)
        elif token.type == "th_open" and not following.content:
            token.tag = "td"
        elif token.type == "link_open" and (link := _PAGE_LINK.fullmatch(str(token.attrs["href"]))):
            token.attrSet("href", link[1] + (link[2] or ""))
        elif token.type == "link_open" and str(token.attrs["href"]).startswith("../"):
            token.attrSet("title", f"In the repository: {str(token.attrs.pop('href'))[3:]}")
    html = markdown.renderer.render(tokens, markdown.options, {})
    # What scrolls sideways must take the focus, or a keyboard could not scroll it.
    return Markup(html.replace("<pre>", '<pre tabindex="0">').replace("<td></th>", "<td></td>"))


@page("/help", "signed in")
async def contents(visit: Visit) -> Reply:
    query = visit.query.get("q", "").strip()[:200]
    pages, found = await visit.bench.off_loop(lambda: (manual.pages(), manual.search(query, 10)))
    return await visit.show("help.html", pages=pages, query=query, found=found, anchor=anchor)


@page("/help/{name:str}", "signed in")
async def one_page(visit: Visit) -> Reply:
    doc = await visit.bench.off_loop(partial(manual.page, visit.segment("name")))
    return await visit.show("doc.html", doc=doc, html=await visit.bench.off_loop(partial(_html, doc.name)))


@page("/help/images/{name:str}", "signed in")
async def image(visit: Visit) -> Reply:
    for path in (DOCS / "images").glob("*.png"):
        if path.name == visit.segment("name"):
            return Response(await visit.bench.off_loop(path.read_bytes), media_type="image/png")
    raise Refusal("not_found", f"the manual has no image {quoted(visit.segment('name'))}")


@page("/llms.txt", "anyone")
async def index_for_agents(visit: Visit) -> Reply:
    return Response(await visit.bench.off_loop(manual.index), media_type="text/plain")


@page("/llms-full.txt", "anyone")
async def whole_manual(visit: Visit) -> Reply:
    return Response(await visit.bench.off_loop(manual.whole), media_type="text/plain")


@page("/docs/{name:str}", "anyone")
async def markdown_page(visit: Visit) -> Reply:
    try:
        doc = await visit.bench.off_loop(partial(manual.page, visit.segment("name")))
    except Refusal as missing:
        return Response(str(missing), status_code=404, media_type="text/plain")
    return Response(doc.markdown, media_type="text/plain")
