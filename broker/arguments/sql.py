"""Reads which kinds of statement a text of SQL holds, and which tables and functions it names.

sqlglot is lenient, since it is made to translate SQL that is known to be good. Whatever it keeps as text,
or takes for a bare expression, is unreadable here. This file alone overrides its private methods.
"""

import logging
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from sqlglot import Dialect, exp
from sqlglot.tokenizer_core import Token, TokenType

from broker.arguments.contents import Text, Unreadable
from broker.arguments.sql_tokens import check_tokens
from broker.domain.facts import Sql

MAX_CHARACTERS = 16_384
MAX_TOKENS = 2_000
MAX_STEPS = 3_000
"""All three are for a whole call. A step is a token read, or read again: the parser backtracks."""
MAX_NAME_PARTS = 4
_SCOPE_LEVELS = 40
"""How far up the tree a `WITH` is sought. Further from it, a name is listed as a table."""

logging.getLogger("sqlglot").disabled = True  # Its warnings quote the text.

_KINDS: dict[type, tuple[str, ...]] = {
    **dict.fromkeys((exp.Select, exp.Union, exp.Intersect, exp.Except), ("select",)),
    exp.Insert: ("insert",),
    exp.Update: ("update",),
    exp.Delete: ("delete",),
    exp.TruncateTable: ("delete",),
    exp.Merge: ("insert", "update", "delete"),
    exp.Create: ("create",),
    exp.Drop: ("drop",),
    exp.Alter: ("alter",),
    **dict.fromkeys((exp.Transaction, exp.Commit, exp.Rollback, exp.Set, exp.Use, exp.Pragma), ("other",)),
    **dict.fromkeys((exp.Show, exp.Describe, exp.Summarize, exp.Analyze, exp.Comment), ("other",)),
    **dict.fromkeys((exp.Grant, exp.Revoke, exp.Copy, exp.Attach, exp.Detach), ("other",)),
}
"""The statements that are readable."""
_CLAUSES: dict[type, tuple[str, ...]] = {
    exp.Into: ("create",),
    exp.Lock: ("update",),
    exp.NextValueFor: ("other",),
}
_PLAIN_OBJECTS = {"TABLE", "VIEW", "INDEX", "SCHEMA", "DATABASE", "SEQUENCE"}
"""What can be created with no body of code, which would be text to us."""
_OPAQUE = (exp.Command, exp.DynamicIdentifier, exp.VirtualProperty)
_SOURCES = (exp.Table, exp.Subquery, exp.Values, exp.Lateral, exp.TableFromRows, exp.Unnest)
_RUNS_TEXT = re.compile(
    r"(query|table|cursor|schema|database)_to_xml\w*|dblink\w*|ts_stat|ts_rewrite|crosstab\d?|connectby"
    r"|xpath_table|query|query_table|json_execute_serialized_sql|(postgres|mysql|sqlite)_(query|execute|scan)"
    r"|openquery|openrowset|opendatasource|external_query|identifier|to_query|eval"
)
"""Well-known functions that take a query, or the name of a table, as a string."""
_TSQL_STATEMENT = re.compile(
    r"alter|backup|begin|break|bulk|checkpoint|close|commit|continue|create|dbcc|deallocate|declare|delete|deny"
    r"|drop|exec|execute|fetch|go|goto|grant|if|insert|kill|merge|open|print|raiserror|readtext|reconfigure"
    r"|restore|return|revert|revoke|rollback|save|select|set|setuser|shutdown|trigger|truncate|update"
    r"|updatetext|use|waitfor|while|writetext",
    re.IGNORECASE,
)
"""T-SQL needs no semicolon, and sqlglot takes the `DELETE` of `SELECT 1 DELETE FROM t` for an alias."""
_POSTGRES_NAME_BYTES = 63
"""It cuts a longer name short."""


def read_sql(texts: list[Text], dialects: Mapping[str, str]) -> list[Sql]:
    if sum(len(text.value) for text in texts) > MAX_CHARACTERS:
        raise Unreadable
    found, tokens_left, steps = [], MAX_TOKENS, iter(range(MAX_STEPS))
    for text in texts:
        dialect = dialects[text.argument]
        parser = parser_of(dialect)(dialect=dialect)
        parser.steps, parser.called = steps, set()
        try:
            tokens = parser.dialect.tokenize(text.value)
            if (tokens_left := tokens_left - len(tokens)) < 0:
                raise Unreadable
            check_tokens(text.value, tokens, dialect)
            found.append(_facts(parser.parse(tokens, text.value), tokens, parser.called, dialect))
        except Exception:  # On odd input sqlglot raises many kinds of error besides its own.
            raise Unreadable from None
    return found


@cache
def parser_of(dialect: str) -> Any:
    base: Any = Dialect.get_or_raise(dialect).parser_class

    class Parser(base):  # type: ignore[misc]
        FUNCTIONS: dict[str, Any] = {}
        """sqlglot would rename the functions that it knows, and drop some of their arguments."""
        steps: Iterator[int]
        called: set[tuple[str, ...]]

        def _advance(self, times: int = 1) -> None:
            if next(self.steps, None) is None:
                raise Unreadable
            super()._advance(times)

        def _parse_function_call(self, *arguments: Any, **options: Any) -> Any:
            index = self._index
            call = super()._parse_function_call(*arguments, **options)
            if call is not None and not isinstance(call, exp.SubqueryPredicate | exp.Case):
                self.called.add(_dotted_name(self._tokens, index))
            return call

    return Parser


def _dotted_name(tokens: list[Token], last: int) -> tuple[str, ...]:
    first = last
    while first >= 2 and tokens[first - 1].token_type == TokenType.DOT:
        if tokens[first - 2].token_type == TokenType.R_PAREN:
            break
        first -= 2
    return tuple(token.text for token in tokens[first : last + 1 : 2])


def _facts(parsed: list[Any], tokens: list[Token], called: set[tuple[str, ...]], dialect: str) -> Sql:
    statements = [root.unnest() for root in parsed if root and not isinstance(root, exp.Semicolon)]
    if not statements or any(type(root) not in (*_KINDS, exp.Values) for root in statements):
        raise Unreadable
    nodes = [node for root in parsed if root for node in root.walk()]
    for node in nodes:
        _check(node, dialect)
    # A subquery that is missing from the tree was dropped, or kept as text.
    selects = sum(isinstance(node, exp.Select | exp.GrantPrivilege) for node in nodes)
    if selects < sum(token.token_type == TokenType.SELECT for token in tokens):
        raise Unreadable
    kinds = {kind for node in nodes for kind in _kinds(node)}
    kinds |= {"select" for root in statements if isinstance(root, exp.Values)}
    functions = _spellings(called | {("unnest",) for node in nodes if isinstance(node, exp.Unnest)})
    if dialect == "postgres":
        functions |= _spellings(set(_called_as_fields(nodes, functions)))
    if any(map(_RUNS_TEXT.fullmatch, functions)):
        raise Unreadable
    tables = _spellings({name for node in nodes if (name := _table(node, dialect))})
    return Sql(tuple(sorted(kinds)), tuple(sorted(tables)), tuple(sorted(functions)))


def _check(node: Any, dialect: str) -> None:
    if isinstance(node, exp.Identifier):
        doubtful = (dialect == "postgres" and len(node.name.encode()) > _POSTGRES_NAME_BYTES) or (
            dialect == "tsql" and not node.quoted and bool(_TSQL_STATEMENT.fullmatch(node.name))
        )
    elif isinstance(node, exp.From | exp.Join):
        doubtful = not isinstance(node.this, _SOURCES)
    elif isinstance(node, exp.Lateral | exp.TableFromRows):
        source = node.this.expression if isinstance(node.this, exp.Dot) else node.this
        doubtful = not isinstance(source, exp.Subquery | exp.Func | exp.Unnest)
    elif isinstance(node, exp.Anonymous) and node.name.lower() == "table":
        doubtful = not all(isinstance(argument, exp.Anonymous) for argument in node.expressions)
    elif isinstance(node, exp.Create):
        doubtful = node.kind not in _PLAIN_OBJECTS
    else:
        doubtful = isinstance(node, _OPAQUE)
    if doubtful:
        raise Unreadable


def _kinds(node: Any) -> Iterator[str]:
    yield from _KINDS.get(type(node)) or _CLAUSES.get(type(node), ())
    if str(node.args.get("alternative")).upper() == "REPLACE" or node.args.get("overwrite"):
        yield "delete"
    if isinstance(node, exp.Create) and node.args.get("replace"):
        yield "drop"
    if isinstance(node, exp.OnConflict) and node.expressions:
        yield "update"
    if isinstance(node, exp.WithTableHint) and any(
        hint.name.upper() != "NOLOCK" for hint in node.expressions
    ):
        yield "other"


def _spellings(names: set[tuple[str, ...]]) -> set[str]:
    """`a.b.c` is also `b.c` and `c`."""
    if any(len(parts) > MAX_NAME_PARTS for parts in names):
        raise Unreadable
    return {".".join(parts[start:]).lower() for parts in names for start in range(len(parts))}


def _called_as_fields(nodes: list[Any], functions: set[str]) -> Iterator[tuple[str]]:
    """To PostgreSQL, `(x).f` may mean `f(x)`, and so may `x.f` where `x` is what a function returned."""
    results = functions | {
        node.alias.lower()
        for node in nodes
        if isinstance(node, exp.Unnest)
        or (
            isinstance(node, exp.Table | exp.Lateral)
            and not isinstance(node.this, exp.Identifier | exp.Query)
        )
    }
    for node in nodes:
        if isinstance(node, exp.Dot) and isinstance(node.expression, exp.Identifier | exp.Column):
            if not isinstance(node.this, exp.Identifier):
                yield (node.name,)
        elif (
            isinstance(node, exp.Column) and node.table and node.table.lower() in results and not node.is_star
        ):
            yield (node.name,)


def _table(node: Any, dialect: str) -> tuple[str, ...]:
    """The parts of the name, if `node` names a table."""
    if isinstance(node, exp.Table):
        if node.arg_key == "indexed" or isinstance(node.parent, exp.Lock) or _is_cte(node):
            return ()
        parts = node.parts
    elif dialect == "sqlite" and isinstance(node, exp.In) and (field := node.args.get("field")):
        parts = field.parts if isinstance(field, exp.Column) else [field]  # `a IN t` reads `t`.
    elif isinstance(node, exp.Show) and (target := node.args.get("target")):
        parts = [target]
    else:
        return ()
    if parts and isinstance(parts[-1], exp.Func) and dialect != "sqlite":
        return ()  # In SQLite, `t('x')` searches the table `t`.
    if not all(isinstance(part, exp.Identifier | exp.Anonymous) and "*" not in part.name for part in parts):
        raise Unreadable
    return tuple(part.name for part in parts)


def _is_cte(table: exp.Table) -> bool:
    """Whether every database would take the name for a `WITH` query. If in doubt, it is a real table."""
    clause = table.parent
    if not (isinstance(clause, exp.From | exp.Join) and isinstance(clause.parent, exp.Select)):
        return False
    if len(table.parts) != 1 or not isinstance(table.this, exp.Identifier):
        return False
    trail: list[Any] = [table]
    while (node := trail[-1].parent) is not None and len(trail) <= _SCOPE_LEVELS:
        visible = []
        if isinstance(node, exp.With) and isinstance(own := trail[-1], exp.CTE):
            # A query sees those before it, and itself only in the last arm of a recursive union.
            in_last_arm = type(own.this) is exp.Union and trail[-3] is own.this.expression
            recurs = node.recursive and in_last_arm and not own.this.args.get("by_name")
            visible = node.expressions[: (own.index or 0) + bool(recurs)]
        elif (queries := node.args.get("with_")) and queries is not trail[-1]:
            visible = queries.expressions
        for query in visible:
            name = query.args["alias"].this
            if (name.this, name.quoted) == (table.this.this, table.this.quoted):
                return True
        trail.append(node)
    return False
