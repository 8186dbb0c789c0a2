"""The manual as an MCP server. It has no credential and no connection, so it can operate nothing."""

from importlib.metadata import version
from typing import Annotated

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.mcpserver.resources import TextResource
from mcp_types import ToolAnnotations
from pydantic import Field

from broker import manual
from broker.domain.errors import Refusal


def list_docs() -> str:
    """List the pages of the broker's manual, each with its name and what it covers."""
    return "\n".join(f"{page.name}: {page.title}. {page.summary}" for page in manual.pages().values())


def read_doc(
    page: Annotated[str, Field(max_length=200, description="A name from list_docs")],
    section: Annotated[str, Field(max_length=200, description="A heading. Default: the whole page")] = "",
) -> str:
    """Read one page of the broker's manual, or one of its sections, as Markdown."""
    try:
        return (manual.section(page, section) if section else manual.page(page)).markdown
    except Refusal as refusal:
        raise ToolError(str(refusal)) from None


def search_docs(
    query: Annotated[str, Field(min_length=1, max_length=500, description="A question, or a few words")],
) -> str:
    """Find the best sections of the broker's manual, each with an excerpt. read_doc gives one whole."""
    found = [
        f'From the page `{hit.section.page}`, section "{hit.section.heading}":\n{"".join(hit.excerpt)}'
        for hit in manual.search(query, excerpt_words=64)
    ]
    return "\n\n".join(found) or "No section has any of these words. Try others, or use list_docs."


def docs_server() -> MCPServer:
    server: MCPServer = MCPServer(
        "broker-docs",
        version=version("broker"),
        instructions=f"{manual.ABOUT} This server holds its manual, and cannot operate a broker.",
        log_level="WARNING",
    )
    read_only = ToolAnnotations(read_only_hint=True, open_world_hint=False)
    for tool in (list_docs, read_doc, search_docs):
        server.add_tool(tool, annotations=read_only, structured_output=False)
    for page in manual.pages().values():
        server.add_resource(
            TextResource(
                uri=f"broker-docs://manual/{page.name}.md",
                name=page.name,
                title=page.title,
                description=page.summary,
                mime_type="text/markdown",
                text=page.markdown,
            )
        )
    return server
