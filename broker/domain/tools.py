"""What policy and discovery know of a tool."""

from typing import Any, Literal, get_args

from msgspec import Struct

Band = Literal["read_only", "standard", "elevated", "critical"]
BANDS: tuple[Band, ...] = get_args(Band)

BUILTIN_DOMAINS = frozenset(
    {"tasks", "experiments", "simulation", "evidence", "artifacts", "grants", "people", "broker"}
    | {"agent_conversation", "coding_agent"}
)

CONTENT_KEYS = ("urls", "emails", "sql", "commands")
"""The fields of a ToolSpec that name arguments to be parsed."""
SQL_DIALECTS = ("bigquery", "duckdb", "mysql", "postgres", "snowflake", "sqlite", "tsql")


class ToolSpec(Struct, frozen=True, kw_only=True):
    id: str
    description: str
    input_schema: dict[str, Any]
    output_schema: dict[str, Any] | None = None
    band: Band = "standard"
    writes: bool = False
    discloses: bool = False
    labels: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()
    """Arguments that hold a path or a list of paths."""
    redact: tuple[str, ...] = ()
    """Arguments that Cedar does not see, and that receipts hold as keyed digests."""
    urls: tuple[str, ...] = ()
    """Arguments that hold a URL or a list of them. Here and below, `a.b` names a field of an object."""
    emails: tuple[str, ...] = ()
    """Arguments that hold mail addresses."""
    sql: dict[str, str] = {}
    """Arguments that hold SQL, each with its dialect."""
    commands: tuple[str, ...] = ()
    """Arguments that hold a shell line."""
    external: bool = False
    """Its caller runs it, and reports the outcome."""
    record_results: bool = False
    """Receipts hold what was released."""
    salt_results: bool = False
    """`result_sha256` confirms no guess."""

    @property
    def domain(self) -> str:
        return self.id.partition(".")[0]

    @property
    def reads_resources(self) -> bool:
        """Its `paths` come from its `uri`."""
        return self.id.endswith(".resources.read") and "paths" in self.paths


class Catalog(Struct, frozen=True, kw_only=True):
    """All that rules can name."""

    tools: tuple[ToolSpec, ...]
    tasks: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    """Groups of people, for `@approval`."""
    group_sizes: dict[str, int] = {}
    """For `@quorum`, where they are known."""
