"""MCP's methods for resources, prompts and completion. Each is a call of an ordinary tool of the gate."""

import asyncio
import math
import re
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any

import mcp_types as types
from mcp.server import Server
from mcp.shared.exceptions import MCPError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from msgspec import structs

from broker.domain.errors import BrokerError, quoted
from broker.domain.operations import Operation
from broker.domain.requests import ToolDescription
from broker.mcp import results
from broker.mcp.asking import Asking, Context, protocol_error
from broker.mcp.names import mcp_name

Json = dict[str, Any]

NOT_CARRIED_OUT = -31000
"""For an operation that was denied, failed or has not ended. These methods have no `isError`."""
_NOT_FOUND_BEFORE_2026 = -32002
_QUALIFIED = re.compile(r"broker\+([a-z0-9-]+)\+(.+)", re.DOTALL)
_KEYS = {"resources": "uri", "resourceTemplates": "uriTemplate"}


async def _serving(asking: Asking, action: str) -> dict[str, ToolDescription]:
    """By upstream, the tools for `action` that the client may see."""
    tools = await asking.agent.current_tools()
    return {tool.domain: tool for tool in tools if tool.method and tool.id == f"{tool.domain}.{action}"}


async def _gathered(asking: Asking, action: str, arguments: Json, member: str) -> dict[str, list[Json]]:
    """One upstream that is down, or denied, takes only its own entries from a list."""
    tools = await _serving(asking, action)
    quiet = replace(asking, notify=None)
    answers = await asyncio.gather(
        *(quiet.run(tool.id, arguments) for tool in tools.values()), return_exceptions=True
    )
    lists = {}
    for domain, answer in zip(tools, answers, strict=True):
        if isinstance(answer, Operation) and answer.status == "succeeded" and answer.result:
            lists[domain] = answer.result[member]
        elif isinstance(answer, BaseException) and not isinstance(answer, BrokerError):
            raise answer
    return lists


async def _list_resources(member: str, asking: Asking, params: Any) -> Json:
    """A URI stays as it is, so that a link in a tool's result leads to it, unless two servers have it."""
    key = _KEYS[member]
    lists = await _gathered(asking, "resources.list", {} if key == "uri" else {"templates": True}, member)
    known = asking.agent.uris[member] = {domain: {entry[key] for entry in lists[domain]} for domain in lists}
    servers = Counter(uri for uris in known.values() for uri in uris)
    entries = [
        entry | {key: f"broker+{domain}+{entry[key]}"}
        if servers[entry[key]] > 1 or _QUALIFIED.match(entry[key])
        else entry
        for domain in lists
        for entry in lists[domain]
    ]
    return {member: list(map(results.without_bad_dates, entries))}


def _likeliest(asking: Asking, uri: str, domains: list[str]) -> tuple[bool, list[str]]:
    """Whether a server listed `uri` or a template for it, and those that did, or else those of its scheme."""

    def claim(domain: str) -> float:
        listed = [each for known in asking.agent.uris.values() for each in known.get(domain, ())]
        stems = [each.partition("{")[0] for each in listed if "{" in each]
        if uri in listed:
            return math.inf
        in_scheme = any(each.partition(":")[0] == uri.partition(":")[0] for each in listed)
        return max((len(stem) for stem in stems if stem and uri.startswith(stem)), default=0) or in_scheme / 2

    claims = {domain: claim(domain) for domain in domains}
    best = max(claims.values())
    return best >= 1, [domain for domain in domains if claims[domain] == best > 0]


async def _resource(asking: Asking, uri: str, action: str) -> tuple[str, str]:
    """The tool's id, and the server's own URI. Were servers tried in turn, each would learn the URI."""
    tools = await _serving(asking, f"resources.{action}")
    domains = list(tools)
    if qualified := _QUALIFIED.fullmatch(uri):
        domains, uri = [domain for domain in domains if domain == qualified[1]], qualified[2]
    if len(domains) > 1:
        if not _likeliest(asking, uri, domains)[0]:
            for member in _KEYS:
                await _list_resources(member, asking, None)
        domains = _likeliest(asking, uri, domains)[1]
    if len(domains) != 1:
        hint = f"; name its server, as in `broker+{(domains or [*tools])[0]}+URI`" if len(tools) > 1 else ""
        raise _not_found(asking, f"no single server that you may read has {quoted(uri)}{hint}", uri)
    return tools[domains[0]].id, uri


def _not_found(asking: Asking, message: str, uri: str) -> MCPError:
    modern = asking.version in MODERN_PROTOCOL_VERSIONS
    return MCPError(types.INVALID_PARAMS if modern else _NOT_FOUND_BEFORE_2026, message, {"uri": uri})


async def _prompt(asking: Asking, name: str, action: str) -> tuple[str, str] | None:
    """The tool's id, and the name as its server has it."""
    for domain, tool in (await _serving(asking, f"prompts.{action}")).items():
        for own in tool.input_schema["properties"]["name"].get("enum", ()):
            if mcp_name(f"{domain}.{own}") == name:
                return tool.id, own
    return None


def _servers_error(operation: Operation) -> int | None:
    match operation.result:
        case {"_meta": {"broker/error": {"code": int(code)}}} if operation.status == "failed":
            return code
    return None


def _result_of(asking: Asking, operation: Operation) -> Json:
    if operation.status == "succeeded" and operation.error is None:
        return results.stamped(operation.result, operation)
    described = results.described(structs.replace(operation, result=None), asking.longest_wait_s)
    said = described["error"] or {"message": f"it is `{operation.status}`", "hint": described["next_step"]}
    rules = f" (rules: {', '.join(said['rules'])})" if said.get("rules") else ""
    message = f"{said['message']}{rules}; {said['hint']}; the operation_id is {operation.operation_id}"
    code = types.INVALID_PARAMS if _servers_error(operation) == types.INVALID_PARAMS else NOT_CARRIED_OUT
    raise MCPError(code, message, described)


async def _read(asking: Asking, params: types.ReadResourceRequestParams) -> Json:
    tool_id, uri = await _resource(asking, params.uri, "read")
    operation = await asking.run(tool_id, {"uri": uri}, to_end=True)
    if operation.error and _servers_error(operation) in (types.INVALID_PARAMS, _NOT_FOUND_BEFORE_2026):
        raise _not_found(asking, operation.error.message, params.uri)
    return _result_of(asking, operation)


async def _list_prompts(asking: Asking, params: Any) -> Json:
    lists = await _gathered(asking, "prompts.list", {}, "prompts")
    return {
        "prompts": [
            p | {"name": mcp_name(f"{domain}.{p['name']}")} for domain in lists for p in lists[domain]
        ]
    }


async def _get_prompt(asking: Asking, params: types.GetPromptRequestParams) -> Json:
    if (found := await _prompt(asking, params.name, "get")) is None:
        raise MCPError(types.INVALID_PARAMS, f"there is no prompt {quoted(params.name)} that you may get")
    arguments = {"name": found[1], "arguments": params.arguments or {}}
    result = _result_of(asking, await asking.run(found[0], arguments, to_end=True))
    messages = [m | {"content": results.carried(m["content"], asking.version)} for m in result["messages"]]
    return result | {"messages": messages}


async def _complete(asking: Asking, params: types.CompleteRequestParams) -> Json:
    """No suggestions is the answer wherever a server gives none, or may not be asked."""
    ref = params.ref
    nothing: Json = {"completion": {"values": []}}
    try:
        if isinstance(ref, types.PromptReference):
            key, found = "name", await _prompt(asking, ref.name, "complete")
        else:
            key, found = "uri", await _resource(asking, ref.uri, "complete")
    except MCPError:
        found = None
    if found is None:
        return nothing
    arguments: Json = {key: found[1], "argument": params.argument.name, "value": params.argument.value}
    if params.context and params.context.arguments:
        arguments["arguments"] = params.context.arguments
    operation = await asking.run(found[0], arguments)
    return nothing if _servers_error(operation) == types.METHOD_NOT_FOUND else _result_of(asking, operation)


_METHODS: dict[str, tuple[type[types.RequestParams], Callable[[Asking, Any], Awaitable[Json]]]] = {
    "resources/list": (types.PaginatedRequestParams, partial(_list_resources, "resources")),
    "resources/templates/list": (types.PaginatedRequestParams, partial(_list_resources, "resourceTemplates")),
    "resources/read": (types.ReadResourceRequestParams, _read),
    "prompts/list": (types.PaginatedRequestParams, _list_prompts),
    "prompts/get": (types.GetPromptRequestParams, _get_prompt),
    "completion/complete": (types.CompleteRequestParams, _complete),
}


def serve_offerings(server: Server[Any], asking_of: Callable[[Context], Asking]) -> None:
    async def answer(context: Context, params: Any) -> Json:
        require_first_page(params)
        asking = asking_of(context)
        asking.agent.wanted.add(context.method.partition("/")[0])
        try:
            return await _METHODS[context.method][1](asking, params) | UNCACHED
        except BrokerError as error:
            raise protocol_error(
                error, types.INVALID_PARAMS if error.code == "invalid_request" else NOT_CARRIED_OUT
            ) from None

    for method, (params_type, _) in _METHODS.items():
        server.add_request_handler(method, params_type, answer)


UNCACHED = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
"""Whatever a server says, the next read is decided anew."""


def require_first_page(params: object) -> None:
    """Each list has one page, because several clients never ask for a second."""
    if getattr(params, "cursor", None):
        raise MCPError(types.INVALID_PARAMS, "the list has one page, so there is no such cursor")
