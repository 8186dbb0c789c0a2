"""A shop's MCP server. It knows nothing of the broker."""

from typing import Annotated

from mcp.server.mcpserver import MCPServer
from pydantic import Field

shop = MCPServer("shop")
refunded: dict[str, float] = {}


@shop.tool()
def refund(order: str, amount: Annotated[float, Field(gt=0)]) -> str:
    """Pay an amount back to the customer of an order."""
    refunded[order] = refunded.get(order, 0) + amount
    return f"order {order}: {refunded[order]:.2f} refunded in all"


shop.run()
