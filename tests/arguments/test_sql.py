import random
import sqlite3
from collections import Counter
from contextlib import closing

import pytest

from broker.arguments.contents import read_contents
from broker.domain.facts import Contents
from broker.domain.tools import SQL_DIALECTS, ToolSpec


def read(text, dialect="postgres"):
    return read_contents({"q": text}, ToolSpec(id="a.b", description="", input_schema={}, sql={"q": dialect}))


@pytest.mark.parametrize("dialect", SQL_DIALECTS)
def test_an_ordinary_query_is_read_in_every_dialect(dialect):
    text = """-- Who's first?\r
        WITH big AS (SELECT id, SUM(total) AS t FROM Shop.Orders WHERE note <> 'a -- é' GROUP  BY id)
        SELECT CASE WHEN t > 1.5e3 THEN 1 END, COUNT(*) /* all */ FROM big JOIN café c ON c.id = big.id
        WHERE EXISTS (SELECT 1) AND c.x IN (1, 2) ORDER\nBY 1; -- Done."""
    (sql,) = read(text, dialect).sql
    assert (sql.kinds, sql.tables) == (("select",), ("café", "orders", "shop.orders"))
    assert sql.functions == ("count", "sum")


@pytest.mark.parametrize(
    ("dialect", "text", "kinds", "tables"),
    [
        ("postgres", "SELECT 1; DROP TABLE a, b", "drop select", "a b"),
        ("postgres", "WITH d AS (DELETE FROM a RETURNING *) SELECT * FROM d", "delete select", "a"),
        ("postgres", "SELECT * INTO b FROM a", "create select", "a b"),
        ("postgres", "SELECT * FROM a x FOR UPDATE OF x", "select update", "a"),
        ("postgres", "WITH a AS (SELECT * FROM a) SELECT * FROM a", "select", "a"),
        ("postgres", "WITH a AS (SELECT 1) SELECT * FROM s.a", "select", "a s.a"),
        ("postgres", "WITH a AS (SELECT 1) DELETE FROM a", "delete select", "a"),
        ("postgres", 'WITH "A" AS (SELECT 1) SELECT * FROM A', "select", "a"),
        ("postgres", "WITH b AS (TABLE a), a AS (SELECT 1) TABLE b", "select", "a"),
        ("postgres", "SELECT * FROM (WITH a AS (SELECT 1) TABLE a) x, a", "select", "a"),
        ("postgres", "WITH RECURSIVE a AS (SELECT 1 UNION SELECT * FROM a) TABLE a", "select", ""),
        ("duckdb", "WITH RECURSIVE a AS (FROM a UNION SELECT 1) FROM a", "select", "a"),
        ("postgres", "INSERT INTO a VALUES (1) ON CONFLICT (x) DO UPDATE SET y = 1", "insert update", "a"),
        ("postgres", "TRUNCATE a; ALTER TABLE b RENAME TO c", "alter delete", "a b c"),
        ("postgres", "BEGIN; COPY a TO STDOUT; VALUES ($1, $x$'$x$, '\\d')", "other select", "a"),
        ("postgres", "SELECT x::int, y->>'k', ARRAY[1], INTERVAL '1 day' FROM a", "select", "a"),
        ("sqlite", "SELECT 1 WHERE 1 IN main.a AND 'x' LIKE 'y' ESCAPE '\\'", "select", "a main.a"),
        ("sqlite", "INSERT OR REPLACE INTO [a] SELECT * FROM b('x')", "delete insert select", "a b"),
        ("mysql", "SHOW COLUMNS FROM `a` # Why?", "other", "a"),
        ("bigquery", "SELECT * FROM `p.d.a`", "select", "a d.a p.d.a"),
        ("tsql", "SELECT TOP 1 [delete], N'x' FROM a WITH (NOLOCK)", "select", "a"),
    ],
)
def test_every_statement_counts_at_any_depth(dialect, text, kinds, tables):
    (sql,) = read(text, dialect).sql
    assert (" ".join(sql.kinds), " ".join(sql.tables)) == (kinds, tables)


def test_functions_are_named_as_they_are_written():
    text = "SELECT pg_catalog.PG_SLEEP(1), now(), \"F\"(1), ('x').g, r.h, current_user FROM s.rows_of(1) r"
    expected = "current_user f g h now pg_catalog.pg_sleep pg_sleep rows_of s.rows_of"
    assert " ".join(read(text).sql[0].functions) == expected


@pytest.mark.parametrize(
    ("dialect", "text"),
    [
        *[
            ("postgres", text)
            for text in ("", ";", "vacuum", "checkpoint", "listen x", "SELECT 'a", "CALL f()")
        ],
        ("postgres", "EXPLAIN ANALYZE DELETE FROM a"),
        ("postgres", "CREATE FUNCTION f() RETURNS int AS $$ DELETE FROM a $$ LANGUAGE sql"),
        ("postgres", 'SELECT * FROM U&"\\0061"'),
        ("postgres", "SELECT * FROM U&\"!0061\" UESCAPE '!'"),
        ("postgres", "SELECT 'a\\', '; DROP TABLE a; --'"),
        ("postgres", "SELECT 1 {# ; DROP TABLE a; #}"),
        ("postgres", "SELECT 1 /* /* */ */"),
        ("postgres", "SELECT 1 AS x\u00a0FROM a"),
        ("postgres", "\u017felect 1"),
        ("postgres", "SELECT 1\0"),
        ("postgres", "SELECT query_to_xml('TABLE a', true, true, '')"),
        ("postgres", "TABLE " + "a" * 64),
        ("mysql", "SELECT 1 /*! , (SELECT x FROM a) */"),
        ("mysql", "SELECT 1 /*M! , (SELECT x FROM a) */"),
        ("mysql", "SELECT 'a\\'; DROP TABLE a; -- '"),
        ("mysql", "SELECT 1 -- x\r'\n; DROP TABLE a; -- '"),
        ("mysql", "SELECT 1 --\u00a0, (SELECT x FROM a)"),
        ("mysql", "SELECT * FROM a INTO OUTFILE 'x'"),
        ("sqlite", "VACUUM INTO 'x'"),
        ("sqlite", "SELECT $a(') FROM a --')"),
        ("sqlite", "SELECT 1 WHERE 1 IN 'a'"),
        ("duckdb", "FROM query_table('a')"),
        ("bigquery", "SELECT * FROM `d.a*`"),
        ("snowflake", "SELECT * FROM IDENTIFIER('a')"),
        ("snowflake", "SELECT * FROM TABLE('a')"),
        ("snowflake", "SELECT * FROM TABLE($name)"),
        ("tsql", "SELECT 1 DELETE FROM a"),
        pytest.param("postgres", f"SELECT '{'a' * 20_000}'", id="long"),
        pytest.param("postgres", ["SELECT 1" + ",1" * 100] * 20, id="many tokens"),
        pytest.param("postgres", f"SELECT {'(' * 21}1{')' * 21}", id="deep"),
        pytest.param("postgres", f"SELECT {'NOT ' * 2000}1", id="deep with no brackets"),
        pytest.param("postgres", "SELECT 1 FROM a" + " JOIN a" * 40, id="backtracking"),
    ],
)
def test_doubtful_sql_is_unreadable_and_never_logged(dialect, text, caplog):
    assert read(text, dialect) == Contents(unreadable=("sql",))
    assert not caplog.records


GRAMMAR = {
    "S": [
        *["Q", "Q", "Q", "W DELETE FROM T WHERE E", "W UPDATE T SET x = E", "W INSERT INTO T Q", "S ; S"],
        *["DROP TABLE T", "CREATE TABLE n AS Q", "REPLACE INTO T Q", "ALTER TABLE T ADD y int"],
    ],
    "Q": ["W SELECT E FROM F", "W SELECT E", "W SELECT x FROM F WHERE E", "SELECT E UNION SELECT x FROM F"],
    "W": ["", "", "", "WITH N AS ( Q )", "WITH RECURSIVE N AS ( Q )", "WITH N AS ( Q ) , N AS ( Q )"],
    "F": ["T", "T", "T z", "( Q ) z", "( T )", "T JOIN ( SELECT 1 FROM T ) z ON E"],
    "T": ["N", "N", "main . N"],
    "N": ["a", "b", "c", "A", '"a"', "[b]", "`c`", "'a'"],
    "E": ["1", "1", "'x'", "( Q )", "1 IN T", "abs ( E )", "coalesce ( E , E )", "EXISTS ( Q )", "E + E"],
}
NOISE = [
    "/*",
    "*/",
    "--",
    "\n",
    "\r",
    "'",
    "\\",
    '"',
    "{#",
    "#}",
    "/* ' */",
    "-- '\n",
    "$a(",
    ")",
    "[",
    "]",
    "#",
]
ACTIONS = {
    sqlite3.SQLITE_READ: None,
    sqlite3.SQLITE_INSERT: "insert",
    sqlite3.SQLITE_UPDATE: "update",
    sqlite3.SQLITE_DELETE: "delete",
    sqlite3.SQLITE_DROP_TABLE: "drop",
}


def generated(chance, grammar=GRAMMAR, noise=NOISE):
    def expand(symbol, depth):
        if symbol not in grammar:
            return [symbol]
        choice = chance.choice(grammar[symbol][: 2 if depth > 4 and symbol not in "NT" else None])
        return [word for part in choice.split() for word in expand(part, depth + 1)]

    words = expand("S", 0)
    for _ in range(chance.choice([0, 0, 1, 2, 3])):
        words.insert(chance.randrange(len(words) + 1), chance.choice(noise))
    return " ".join(words)


def what_sqlite_does(text):
    """The tables that its statements touch, and how, up to the first that fails."""
    done, pending = set(), set()

    def authorize(action, table, column, database, _):
        # With no column, SQLite reports a `WITH` query as it does a table, but with no database.
        if action in ACTIONS and table in ("a", "b", "c") and database:
            pending.add((table, ACTIONS[action]))
        return sqlite3.SQLITE_OK

    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript("CREATE TABLE a (x); CREATE TABLE b (x); CREATE TABLE c (x)")
        database.set_authorizer(authorize)
        database.set_trace_callback(lambda _: done.update(pending))
        database.set_progress_handler(lambda: 1, 5000)
        try:
            database.executescript(text)
        except sqlite3.Error:
            return done
    return done | pending


def test_whatever_sqlite_touches_was_listed_or_unreadable():
    chance, seen = random.Random(1), Counter()
    for _ in range(2500):
        text = generated(chance)
        if not (touched := what_sqlite_does(text)):
            continue
        contents = read(text, "sqlite")
        seen.update(contents.unreadable)
        for sql in contents.sql:
            for table, kind in touched:
                assert table in sql.tables, text
                assert kind in (None, *sql.kinds) or (kind == "delete" and "drop" in sql.kinds), text
                seen[kind] += 1
    assert all(seen[outcome] > 20 for outcome in ("sql", *ACTIONS.values())), seen
