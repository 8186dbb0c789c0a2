"""Checks that a database would split a text into strings, comments and code just where sqlglot did.

One quote that the two read differently hides a whole statement. So each string and comment must have a form
that leaves no doubt, and the code between them must hold nothing that could start another.
"""

import re

from sqlglot.tokenizer_core import Token, TokenType

from broker.arguments.contents import Unreadable

MAX_DEPTH = 20
"""Of brackets."""

_LINE = r"[^\x00-\x08\n-\x1f\x85\u2028\u2029]*+(?:\r?\n|\Z)"
_BLOCK = r"/\*(?!M?!)(?:(?!/\*|\*/).)*+\*/"
"""Neither nested, nor one that MySQL or MariaDB runs."""
_BETWEEN = re.compile(rf"(?:[ \t\r\n]|(?:--|#){_LINE}|{_BLOCK})*+", re.DOTALL)
_QUOTED = re.compile(
    r"""[nebx]?'(?:[^']|'')*+'|"(?:[^"]|"")*+"|`(?:[^`]|``)*+`|\[[^\]]*+\]"""
    r"|(\$(?:[a-z_][a-z0-9_]*)?\$)(?:(?!\1).)*+\1",
    re.DOTALL | re.IGNORECASE | re.ASCII,
)
_ESCAPED_QUOTE = re.compile(r"""(?<!\\)(?:\\\\)*+\\['"`]""")
"""Whether it ends the string depends on a setting of the server, or of the session."""
_WITHOUT_ESCAPES = {"sqlite", "tsql"}
_DOUBTFUL_CODE = re.compile(r"""['"`\\]|--|/\*|\$\w*+\$|[\w$]\0\$|\bu&\0|\|>""", re.IGNORECASE)
"""A NUL stands for a quoted token. sqlglot rewrites a query with pipes, at a cost that we cannot bound."""
_DOUBTFUL_IN = {
    "sqlite": re.compile(r"[$@:#][\w$:]*+\(|\["),  # A variable such as `$a(')` runs to its bracket.
    "mysql": re.compile("#"),
    "bigquery": re.compile("#"),
    "snowflake": re.compile("//"),
    "tsql": re.compile(r"\["),
}
_NESTING = dict.fromkeys("([{", 1) | dict.fromkeys(")]}", -1)


def check_tokens(text: str, tokens: list[Token], dialect: str) -> None:
    code, position, depth = [], 0, 0
    for token in tokens:
        if token.start > position:
            _check_between(text[position : token.start])
            code.append(" ")
        written, position = text[token.start : token.end + 1], token.end + 1
        if token.token_type == TokenType.HINT:
            _check_between(written)
        elif token.text != written and _QUOTED.fullmatch(written):
            _check_quoted(written, token, dialect)
            code.append(f"\0{written[0]}" if written[0] == "$" else "\0")
        elif written.isascii() or (written.isidentifier() and not written.upper().isascii()):
            code.append(written)  # Python's capitals would make a keyword of a word with a long s.
            depth += _NESTING.get(written, 0)
        else:
            raise Unreadable
        if depth > MAX_DEPTH:
            raise Unreadable
    _check_between(text[position:])
    bare, own = "".join(code), _DOUBTFUL_IN.get(dialect)
    if "\0" in text or _DOUBTFUL_CODE.search(bare) or (own and own.search(bare)):
        raise Unreadable


def _check_between(gap: str) -> None:
    # To MySQL, two hyphens before any other space than these are two minus signs.
    if gap != " " and (not _BETWEEN.fullmatch(gap) or re.search(r"--[^\S \t\r\n]", gap)):
        raise Unreadable


def _check_quoted(written: str, token: Token, dialect: str) -> None:
    if "\\" not in written or written[0] == "$":
        return
    if token.token_type == TokenType.IDENTIFIER:
        raise Unreadable
    if dialect not in _WITHOUT_ESCAPES and _ESCAPED_QUOTE.search(written):
        raise Unreadable
