"""A company's MCP server, in make-believe: it reaches no network, and keeps its files in memory."""

from mcp.server.mcpserver import MCPServer

acme = MCPServer("acme")
files = {
    "/srv/hr/reviews.txt": "Ada exceeds expectations.",
    "/srv/app/settings.env": "GITHUB_TOKEN=" + "ghp_" + "Ex4mple" * 5 + "0",
    "/srv/app/export.csv": "1,2,3,4,5," * 200_000,
}


@acme.tool()
def get_order(id: str) -> str:
    """Look an order up."""
    return f"order {id} is paid"


@acme.tool()
def refund(order_id: str, amount: float) -> str:
    """Pay an amount back to the customer of an order."""
    return f"refunded {amount:.2f} of order {order_id}"


@acme.tool()
def pay(supplier: str, amount: float) -> str:
    """Pay a supplier."""
    return f"paid {amount:.2f} to {supplier}"


@acme.tool(structured_output=False)
def read_file(path: str) -> str:
    """Read a file."""
    return files[path]


@acme.tool()
def write_file(path: str, text: str) -> str:
    """Write a file."""
    files[path] = text
    return "written"


@acme.tool()
def run_tests() -> str:
    """Run the tests. They fail while a file holds the word `bug`."""
    if any("bug" in text for text in files.values()):
        raise RuntimeError("1 test failed")
    return "all passed"


@acme.tool()
def push() -> str:
    """Push the branch."""
    return "pushed"


@acme.tool()
def deploy() -> str:
    """Deploy to production."""
    return "deployed"


@acme.tool()
def query(sql: str) -> str:
    """Run SQL on the company's PostgreSQL."""
    return "0 rows"


@acme.tool()
def fetch(url: str) -> str:
    """Fetch a page."""
    return f"the page at {url}"


@acme.tool()
def send_mail(to: str, text: str) -> str:
    """Send a mail."""
    return f"sent to {to}"


acme.run()
