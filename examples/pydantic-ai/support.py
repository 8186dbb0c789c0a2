"""A support agent in Pydantic AI, whose own `refund` function stands behind the gate."""

import os
import sys

from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.capabilities import Hooks
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.models.function import FunctionModel

from broker.client import BrokerError, Client
from broker.guard import guard

broker = Client(sys.argv[1])
hooks = Hooks()


@guard(broker, "billing.refund")
async def refund(order: str, amount: int) -> str:
    """Refund part or all of an order."""
    print(f"paying {amount} back for {order}")
    return f"{order} is refunded"


@hooks.on.tool_execute_error
async def tell_the_model(context, *, error, **_):
    """A denial's text has the rule's message and hint, which the model can act on."""
    raise ToolFailed(str(error)) if isinstance(error, BrokerError) else error


def scripted(messages, info):
    """Stands in for a model: it tries two refunds, and repeats what it was told of the last."""
    if orders := ["A-1", "B-2"][len(messages) // 2 :]:
        return ModelResponse([ToolCallPart("refund", {"order": orders[0], "amount": 300})])
    return ModelResponse([TextPart(messages[-1].parts[0].content)])


agent = Agent(os.environ.get("MODEL") or FunctionModel(scripted), tools=[refund], capabilities=[hooks])
with broker:
    print(agent.run_sync("Refund the orders A-1 and B-2, 300 each.").output)
