"""Which tools and tasks a workspace has. Works with no host."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from importlib.resources import files

from msgspec import json, structs

from broker.config import Config, ToolSettings, load_config
from broker.config.state import read_state
from broker.config.upstreams import result_settings
from broker.domain.errors import SetupError, nearest, quoted
from broker.domain.tools import BANDS, Catalog
from broker.gate.tool import Tool
from broker.simulation.experiment import SimulationError
from broker.simulation.runner import Runner
from broker.simulation.tasks import PICK_PLACE, Task, builtin_tasks, own_network, own_task
from broker.tools.conversation import CONVERSATION_TOOLS
from broker.tools.evidence import evidence_tools
from broker.tools.experiments import experiment_tools
from broker.tools.external import external_tools
from broker.tools.grants import DELEGATE
from broker.tools.people import PEOPLE_TOOLS
from broker.tools.plugins import plugin_tools
from broker.tools.simulation import simulation_tools
from broker.upstream.servers import Servers
from broker.workspace import Workspace, expand_home

_CODING_AGENT = "coding_agent."


def load_tasks(workspace: Workspace, config: Config | None = None) -> dict[str, Task]:
    config, tasks = config or load_config(workspace), builtin_tasks()
    for name, own in config.tasks.items():
        place = f"{workspace.config}: the task {quoted(name)}"
        if name in tasks and name != PICK_PLACE:  # An owner may have taken that name before it shipped.
            raise SetupError("invalid_config", f"{place} is built in", "give yours another name")
        with _loading(place):
            tasks[name] = own_task(
                name, workspace.root / expand_home(own.mjcf), **own.model_dump(exclude={"mjcf"})
            )
    for name, controller in config.controllers.items():
        place = f"{workspace.config}: the controller {quoted(name)}"
        with _loading(place):
            network = own_network(workspace.root / expand_home(controller.onnx), controller.sha256)
        if not any(network.fits(task.robot) for task in tasks.values()):
            message = f"{place} has {network.inputs} inputs and {network.outputs} outputs, and fits no task"
            raise SetupError("invalid_controller", message, "; ".join(task.shape for task in tasks.values()))
        for task in tasks.values():
            task.networks[name] = network
    return tasks


@contextmanager
def _loading(place: str) -> Iterator[None]:
    try:
        yield
    except SimulationError as error:
        raise SetupError(error.code, f"{place}: {error.message}", error.hint) from None


def fixed_tools(
    workspace: Workspace, config: Config, tasks: Mapping[str, Task], runner: Runner
) -> list[Tool]:
    """All but the upstreams'."""
    defined = [
        *experiment_tools(tasks),
        *simulation_tools(workspace, tasks, runner),
        *evidence_tools(workspace, runner),
        DELEGATE,
        *PEOPLE_TOOLS,
        *CONVERSATION_TOOLS,
    ]
    first = json.decode(files("broker.tools").joinpath("first_schemas.json").read_bytes())
    defined = [replace(tool, first_schemas=first.get(tool.spec.id, {})) for tool in defined]
    own = {name: table for name, table in config.tools.items() if not name.startswith(_CODING_AGENT)}
    others = [*_configured(workspace, defined, own), *plugin_tools(config.plugins, config.upstreams)]
    return with_external_tools(workspace, config, others)


def with_external_tools(workspace: Workspace, config: Config, others: list[Tool]) -> list[Tool]:
    own = {name: table for name, table in config.tools.items() if name.startswith(_CODING_AGENT)}
    if own and not config.coding_agent:
        message = f"{workspace.config}: `tools` names {quoted(min(own))}, which is not turned on"
        raise SetupError("invalid_config", message, "add a `[coding_agent]` table")
    tools = external_tools(config)
    for domain in {tool.spec.domain for tool in tools} & {tool.spec.domain for tool in others}:
        raise SetupError("invalid_config", f"a plug-in has the domain {quoted(domain)}", "rename one")
    return [*others, *_configured(workspace, tools, own)]


def _configured(workspace: Workspace, defined: list[Tool], tables: Mapping[str, ToolSettings]) -> list[Tool]:
    tools = {tool.spec.id: tool for tool in defined}
    for name, settings in tables.items():
        place = f"{workspace.config}: `tools`"
        if name not in tools:
            raise SetupError(
                "invalid_config", f"{place} has no built-in {quoted(name)}", nearest(name, tools)
            )
        spec = tools[name].spec
        band = settings.band or spec.band
        if BANDS.index(band) < BANDS.index(spec.band):
            raise SetupError("invalid_config", f"{place} cannot lower {quoted(name)} below `{spec.band}`")
        spec = structs.replace(spec, band=band, labels=settings.labels, **result_settings(settings))
        tools[name] = replace(tools[name], spec=spec)
    return list(tools.values())


def catalog_of(tools: Iterable[Tool], tasks: Iterable[str], groups: Iterable[str]) -> Catalog:
    return Catalog(tools=tuple(tool.spec for tool in tools), tasks=tuple(tasks), groups=tuple(groups))


def load_catalog(workspace: Workspace) -> Catalog:
    config = load_config(workspace)
    tasks = load_tasks(workspace, config)
    tools = Servers(workspace, config, fixed_tools(workspace, config, tasks, Runner(1))).tools()
    sizes: Counter[str] = Counter()
    if workspace.has_state:
        with read_state(workspace) as store:
            sizes.update(group for person in store.people.all() for group in set(person.groups))
    return structs.replace(catalog_of(tools, tasks, sorted(sizes)), group_sizes=dict(sorted(sizes.items())))
