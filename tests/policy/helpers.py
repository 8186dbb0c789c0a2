"""A small catalog, and short ways to write rules and facts against it."""

from broker.domain.tools import Catalog, ToolSpec
from broker.policy.engine import Policy
from broker.policy.rules import read_files
from broker.policy.schema import actions_of
from broker.review.explain import imagined_facts

TEXT, INTEGER, NUMBER = {"type": "string"}, {"type": "integer"}, {"type": "number"}


def tool(tool_id, properties=None, required=(), **traits):
    schema = {"type": "object", "properties": properties or {}, "required": list(required)}
    return ToolSpec(id=tool_id, description="", input_schema=schema, **traits)


CATALOG = Catalog(
    tools=(
        tool("tasks.discover", band="read_only"),
        tool("experiments.save", {"task": TEXT, "name": TEXT}, ["task"], writes=True),
        tool("experiments.read", {"revision": TEXT}, band="read_only", discloses=True),
        tool("simulation.start", {"runs": INTEGER, "seed": INTEGER}, ["runs", "seed"], writes=True),
        tool(
            "shop.refund",
            {
                "amount": NUMBER,
                "note": TEXT,
                "tags": {"type": "array", "items": TEXT},
                "to": {"type": "object", "properties": {"bank": TEXT}},
                "extra": {},
            },
            ["amount"],
            writes=True,
            discloses=True,
            labels=("outbound",),
        ),
        tool("files.read", {"path": TEXT}, ["path"], discloses=True, paths=("path",), labels=("private",)),
        tool(
            "files.write",
            {"paths": {"type": "array", "items": TEXT}, "note": TEXT},
            band="elevated",
            writes=True,
            discloses=True,
            paths=("paths",),
            redact=("note",),
        ),
    ),
    tasks=("reach", "push"),
    groups=("finance",),
)
ACTIONS = actions_of(CATALOG)
SHIPPED = read_files(None)


def policy_with(text=""):
    return Policy.validated(SHIPPED | {"mine.cedar": text}, ACTIONS)


def facts(tool_id, **table):
    return imagined_facts({"tool": tool_id, **table}, CATALOG)


def forbid(condition, action='== Action::"shop.refund"', name="mine", notes=""):
    return f'@id("{name}") {notes}\nforbid (principal, action {action}, resource)\nwhen {{ {condition} }};\n'


def gate(condition, name="mine", approver="finance", **head):
    lifted = f'{condition} && !context.approvals.contains("{name}")'
    return forbid(lifted, name=name, notes=f'@approval("{approver}")', **head)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder
