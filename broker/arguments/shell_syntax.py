"""Bash's grammar, as far as agents use it. Whatever else a line holds makes it unreadable.

A parser for editors guesses: tree-sitter-bash reports no error, yet loses commands in here-documents and on a
line that starts with a backslash. This one may refuse a line that bash takes, but must never read one
differently; tests/arguments/test_shell_against_bash.py holds it to that.
"""

import re

from broker.arguments.shell_tree import Node, Redirection, Survey
from broker.arguments.shell_words import Kind, Piece, UnreadableLine, Word, expanded, with_tilde

_BLANKS = re.compile(r"(?:[ \t]|\\\n)*(?:#[^\n]*)?")
_RESERVED = re.compile(
    r"(?:[a-z{}\[\]]|\\\n){1,12}(?=[ \t\n;&|()]|[<>](?!\()|\Z)|!(?=(?:\\\n)*(?:[ \t\n;&|]|[<>](?!\()))"
)
_CLOSERS = frozenset({"then", "elif", "else", "fi", "do", "done", "esac", "}"})
_OPERATOR = re.compile(r";;&|;;|;&|&&|\|\||\|&|&(?!>)|[;|()\n]")
_REDIRECTION = re.compile(
    r"(?:([0-9]{1,9}|\{\w+\})?(<<<|<<-|<<|<>|<&|>>|>&|>\||[<>](?!\())|(&>>?))", re.ASCII
)
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*(\[\w+\])?\+?=", re.ASCII)
_FUNCTION = re.compile(r"([\w.:-]+)[ \t]*\([ \t]*\)")
_BARE = re.compile(r"[{},]|[^ \t\n;&|()<>\\'\"$`{},]+")
_IN_QUOTES = re.compile(r'[^"\\$`]+')
_SINGLE_QUOTED = re.compile(r"'([^']*)'")
_C_QUOTED = re.compile(r"\$'((?:[^'\\]|\\.)*)'", re.DOTALL)
_C_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "e": "\x1b", "\\": "\\", "'": "'", '"': '"'}
_BACKTICKS = re.compile(r"`((?:[^`\\]|\\.)*)`", re.DOTALL)
_VARIABLE = re.compile(r"\$(?:[A-Za-z_]\w*|[0-9@*#?$!-])", re.ASCII)
_PARAMETER = re.compile(r"\$\{([#!]?)(?:\w+|[@*#?$!-])(\[[\w@*$+-]+\])?(?=[-:=+?#%/^,}])", re.ASCII)
_IN_PARAMETER = re.compile(r"""[^}'"\\$`<>]+|[<>](?!\()|\\[^\n]|'[^'"\\$`}]*'""")
_IN_ARITHMETIC = re.compile(r"""[^()'"\\$`]+""")
_LINE = re.compile(r"[^\n]*")
_CONTINUED_LINE = re.compile(r"(?:[^\n\\]|\\.?)*", re.DOTALL)
_SPLIT_TOKEN = re.compile(r"[<>&|;(](?:\\\n)+[<>&|;(]|[0-9}](?:\\\n)+[<>]|<\\\n|\$\w{0,64}\\\n[^ \t]")
_PLACES: dict[str, Kind] = {
    **dict.fromkeys(("$HOME", "${HOME}"), "home"),
    **dict.fromkeys(("$PWD", "${PWD}", "$(pwd)", "`pwd`"), "folder"),
}


def parse(text: str, survey: Survey, script: Node | None = None) -> Node:
    """Raises UnreadableLine, and leaves in `script` the commands that came before."""
    survey.step(len(text) // 128 + text.count("\n") // 8)
    if "\\\n" in text and _SPLIT_TOKEN.search(text):
        raise UnreadableLine("a backslash and a line break stand within an operator or a variable")
    return _Parser(text, survey, Node("group")).script(script)


class _Parser:
    def __init__(self, text: str, survey: Survey, owner: Node) -> None:
        self._text, self._at, self._survey = text, 0, survey
        self._owner = owner
        """The command whose words are being read."""
        self._documents: list[tuple[Redirection, Node]] = []
        self._in_substitution = False
        self._last_document_at = -1

    def script(self, node: Node | None) -> Node:
        node = self._list(node)
        if self._at < len(self._text) or self._documents:
            raise self._unexpected()
        return node

    # Commands

    def _list(self, node: Node | None = None) -> Node:
        node = node or Node("list")
        with self._survey:
            while True:
                self._line_breaks()
                if self._at == len(self._text) or self._operator().strip("(") or self._reserved() in _CLOSERS:
                    return node
                item = self._pipeline()
                while operator := self._take("&&", "||"):
                    self._line_breaks()
                    item = Node("&&" if operator == "&&" else "||", item, self._pipeline())
                ending = self._take(";", "&")
                node.children.append(Node("&", item) if ending == "&" else item)
                if not ending and self._operator() != "\n":
                    return node

    def _pipeline(self) -> Node:
        negations = 0
        while prefix := self._keyword("!", "time"):
            negations += prefix == "!"
            self._skip_blanks()
            if prefix == "time":
                self._match(re.compile(r"(-p[ \t]+)?(--[ \t])?"))
        node = Node("|", self._command())
        while self._take("|", "|&"):
            self._line_breaks()
            node.children.append(self._command())
        node = node if len(node.children) > 1 else node.children[0]
        return Node("!" if negations % 2 else "branch", node) if negations else node

    def _command(self) -> Node:
        outer, node = self._owner, Node("group")
        self._owner = node
        if self._compound(node):
            while self._redirection():
                pass
        else:
            self._simple(node)
        self._owner = outer
        return node

    def _simple(self, node: Node) -> None:
        node.kind, assigning = "simple", True
        start = self._at
        while True:
            if self._redirection():
                continue
            before = self._at
            if not (word := self._word()):
                break
            assignment = assigning and _ASSIGNMENT.match(self._text[before : self._at].replace("\\\n", ""))
            if assignment:
                self._survey.evaluates |= bool(assignment[1])
                node.values.append(with_tilde(word))
            elif assigning and word.pieces[0].kind == "bare" and re.match(r"\w+\[", word.text):
                raise UnreadableLine("an array's subscript is not a plain name or number")
            else:
                assigning = False
                node.words += self._expanded(word)
        if self._at == start:
            raise self._unexpected()

    def _compound(self, node: Node) -> bool:
        keyword = self._keyword("{", "if", "while", "until", "for", "case", "[[", "function")
        if keyword == "{":
            node.children = [self._until("}")]
        elif keyword == "if":
            node.kind = "branch"
            node.children = [self._until("then"), self._list()]
            while self._keyword("elif"):
                node.children += [self._until("then"), self._list()]
            node.children.append(
                self._until("fi") if self._keyword("else") else self._until("fi", empty=True)
            )
        elif keyword in ("while", "until"):
            node.kind, node.children = "loop", [self._until("do"), self._until("done")]
        elif keyword == "for":
            self._for(node)
        elif keyword == "case":
            self._case(node)
        elif keyword == "[[":
            self._test(node)
        elif self._reserved() in ("coproc", "select", "!", "in", "]]", *_CLOSERS):
            raise self._unexpected()
        elif (name := self._match(_FUNCTION)) or keyword == "function":
            node.kind, node.words = "function", [Word((Piece("bare", name[1]),)) if name else self._needed()]
            self._line_breaks()
            with self._survey:
                node.children = [self._command()]
        elif self._text.startswith("((", self._at):
            self._arithmetic()
        elif self._take("("):
            node.kind, node.children = "subshell", [self._until(")")]
        else:
            return False
        return True

    def _for(self, node: Node) -> None:
        self._skip_blanks()
        if self._text.startswith("((", self._at):
            self._arithmetic()
        else:
            node.values.append(Word((*self._needed().pieces, Piece("bare", "="))))
            self._line_breaks()
            if self._keyword("in"):
                while word := self._word():
                    node.values += self._expanded(word)
        self._take(";")
        self._line_breaks()
        self._until("do", empty=True)
        node.kind, node.children = "loop", [self._until("done")]

    def _case(self, node: Node) -> None:
        node.kind = "branch"
        node.values.append(self._needed())
        self._line_breaks()
        self._until("in", empty=True)
        self._line_breaks()
        while not self._keyword("esac"):
            # A pattern is expanded in its turn, after any earlier branch that fell through.
            self._owner = patterns = Node("group")
            self._take("(")
            self._needed()
            while self._take("|"):
                self._needed()
            self._until(")", empty=True)
            self._owner = node
            node.children += [patterns, self._list()]
            if not self._take(";;", ";&", ";;&") and self._reserved() != "esac":
                raise self._unexpected()
            self._line_breaks()

    def _test(self, node: Node) -> None:
        depth = 0
        while True:
            self._match(re.compile(r"(?:[ \t]|\\\n)*"))
            if self._text.startswith("#", self._at):  # In a regular expression, it starts no comment.
                raise self._unexpected()
            if not depth and self._keyword("]]"):
                return
            if operator := self._match(re.compile(r"&&|[|()]|[<>](?!\()")):
                depth += (operator[0] == "(") - (operator[0] == ")")
                continue
            node.values.append(word := with_tilde(self._needed()))
            self._survey.evaluates |= word.text in ("-eq", "-ne", "-lt", "-le", "-gt", "-ge", "-v")

    def _until(self, closer: str, empty: bool = False) -> Node:
        node = Node("list") if empty else self._list()
        if not (self._take(closer) or self._keyword(closer)):
            raise self._unexpected()
        return node

    # Redirections

    def _redirection(self) -> bool:
        self._skip_blanks()
        if not (found := self._match(_REDIRECTION)):
            return False
        operator = found[2] or found[3]
        target = self._needed()
        if operator in ("<<", "<<-"):
            if any(kind not in ("bare", "quoted") or "$" in text for kind, text in target.pieces):
                raise UnreadableLine("a here-document's delimiter is not plain")
            redirection = Redirection(found[1] or "", operator, target, [])
            self._documents.append((redirection, self._owner))
            self._last_document_at = self._at
            self._owner.redirections.append(redirection)
        else:
            targets = self._expanded(target)
            self._owner.redirections += [Redirection(found[1] or "", operator, word, []) for word in targets]
        return True

    def _line_breaks(self) -> None:
        while self._take("\n"):
            for redirection, owner in self._documents:
                redirection.document.extend(self._document(redirection, owner))
            self._documents = []

    def _document(self, redirection: Redirection, owner: Node) -> list[Piece]:
        quoted = any(piece.kind == "quoted" for piece in redirection.target.pieces)
        delimiter = redirection.target.text
        lines: list[str] = []
        pattern = _LINE if quoted else _CONTINUED_LINE
        while self._at < len(self._text) and (found := pattern.match(self._text, self._at)):
            self._at = min(found.end() + 1, len(self._text))
            line = found[0] if quoted else found[0].replace("\\\n", "")
            line = line.lstrip("\t") if redirection.operator == "<<-" else line
            if line == delimiter:
                body = "".join(lines)
                return [self._quoted(body)] if quoted else _Parser(body, self._survey, owner)._in_quotes("")
            if self._in_substitution and line.startswith(delimiter) and ")" in line:
                break  # Bash ends the document here too.
            lines.append(line + "\n")
        raise UnreadableLine("a here-document does not end with its delimiter on a line of its own")

    # Words

    def _needed(self) -> Word:
        if word := self._word():
            return word
        raise self._unexpected()

    def _expanded(self, word: Word) -> list[Word]:
        words = expanded(word)
        self._survey.step((len(words) - 1) * (len(word.pieces) + len(word.text) // 16))
        return words

    def _word(self) -> Word | None:
        self._skip_blanks()
        text, first = self._text, self._at
        pieces: list[Piece] = []
        while character := text[self._at : self._at + 1]:
            start = self._at
            if found := self._match(_BARE):
                if pieces and pieces[-1].kind == "bare" and not {pieces[-1].text, found[0]} & {*"{,}"}:
                    pieces[-1] = Piece("bare", pieces[-1].text + found[0])
                else:
                    pieces.append(Piece("bare", found[0]))
            elif character == "\\" and start + 1 < len(text):
                self._at += 2
                pieces += [] if text[start + 1] == "\n" else [self._quoted(text[start + 1])]
            elif character == "'" and (found := self._match(_SINGLE_QUOTED)):
                pieces.append(self._quoted(found[1]))
            elif character == '"' or text.startswith('$"', start):
                self._at = text.index('"', start) + 1
                pieces += self._in_quotes('"')
            elif character == "$" and (found := self._match(_C_QUOTED)):
                pieces.append(self._c_quoted(found))
            elif character in "$`":
                pieces.append(self._expansion(quoted=False))
            elif text.startswith(("<(", ">("), start):
                self._substitution()
                pieces.append(Piece("pipe", text[start : self._at]))
            elif character == "(" and _ASSIGNMENT.fullmatch(text, first, start):
                self._array()
                pieces.append(Piece("one", text[start : self._at]))
            elif character in "'\\":
                raise self._unexpected()
            else:
                break
        return Word(tuple(pieces)) if pieces else None

    def _array(self) -> None:
        self._at += 1
        with self._survey:
            while not self._take(")"):
                if self._documents or not self._take("\n"):
                    word = self._needed()
                    if word.text.startswith("[") and word.pieces[0].kind == "bare":
                        raise UnreadableLine("an array is given subscripts")
                    self._owner.values += self._expanded(word)

    def _quoted(self, text: str) -> Piece:
        self._survey.step()
        self._survey.quotes_code |= "$" in text or "`" in text
        return Piece("quoted", text)

    def _c_quoted(self, found: re.Match[str]) -> Piece:
        parts = re.split(r"\\(.)", found[1], flags=re.DOTALL)
        if not _C_ESCAPES.keys() >= set(parts[1::2]):
            self._survey.quotes_code = True
            return Piece("one", found[0])
        parts[1::2] = [_C_ESCAPES[letter] for letter in parts[1::2]]
        return self._quoted("".join(parts))

    def _in_quotes(self, closer: str) -> list[Piece]:
        """Up to a closing double quote or, with no `closer`, to the end of a here-document."""
        pieces = [self._quoted("")]
        while (character := self._text[self._at : self._at + 1]) != closer:
            if found := self._match(_IN_QUOTES):
                pieces.append(Piece("quoted", found[0]))
            elif not character:
                raise self._unexpected()
            elif character in "$`":
                pieces.append(self._expansion(quoted=True, in_document=not closer))
            else:
                following = self._text[self._at + 1 : self._at + 2]
                escapes = character == "\\" and following in ("$", "`", "\\", "\n", closer or "$")
                pieces.append(self._quoted(following.strip("\n") if escapes else character))
                self._at += 1 + escapes
        self._at += len(closer)
        return pieces

    def _expansion(self, quoted: bool, in_document: bool = False) -> Piece:
        text, start = self._text, self._at
        self._survey.step()
        if text[start] == "`":
            if not (found := self._match(_BACKTICKS)) or (in_document and '\\"' in found[1]):
                raise self._unexpected()
            script = re.sub(r'\\([$`\\"\n])' if quoted else r"\\([$`\\\n])", _unescaped, found[1])
            self._owner.substitutions.append(parse(script, self._survey))
        elif text.startswith("$((", start):
            self._at += 1
            self._arithmetic()
        elif text.startswith("$(", start):
            if (printed := _printed_document(self._substitution())) is not None and quoted:
                return Piece("quoted", printed)
        elif text.startswith(("${", "$["), start):
            self._parameter()
        elif not self._match(_VARIABLE):
            self._at += 1
            self._survey.quotes_code = True
            return Piece("quoted" if quoted else "bare", "$")
        written = text[start : self._at]
        is_list = written.startswith(("$@", "${")) and "@" in written
        return Piece(_PLACES.get(written, "one" if quoted and not is_list else "many"), written)

    def _substitution(self) -> Node:
        start, outer = self._at, (self._documents, self._in_substitution)
        self._at += 2
        self._documents, self._in_substitution = [], True
        script = self._until(")")
        if self._documents or (outer[0] and "\n" in self._text[start : self._at]):
            raise UnreadableLine("a here-document and a substitution overlap")
        # Bash 5.2 prints a substitution and parses it again, and loses a `;` that follows a here-document.
        if self._last_document_at > start and not _is_one_pipeline(script):
            raise UnreadableLine("a substitution holds a here-document and further commands")
        self._documents, self._in_substitution = outer
        self._owner.substitutions.append(script)
        return script

    def _parameter(self) -> None:
        if not (head := self._match(_PARAMETER)):
            raise self._unexpected()
        has_offset = re.match(r":[^-=+?]", self._text[self._at : self._at + 2])
        self._survey.evaluates |= bool(head[1] == "!" or (head[2] or "[@]") != "[@]" or has_offset)
        with self._survey:
            while not self._text.startswith("}", self._at):
                if found := self._match(_IN_PARAMETER):
                    self._quoted(found[0])
                else:
                    self._nested()
        self._at += 1

    def _arithmetic(self) -> None:
        self._survey.evaluates = True
        self._at += 2
        depth = 0
        with self._survey:
            while depth or not self._text.startswith("))", self._at):
                if bracket := self._match(re.compile(r"[()]" if depth else r"\(")):
                    depth += 1 if bracket[0] == "(" else -1
                elif not self._match(_IN_ARITHMETIC):
                    self._nested()
        self._at += 2

    def _nested(self) -> None:
        """An expansion within another, where quotes follow rules of their own."""
        start = self._at
        if self._text.startswith('"', start):
            self._at += 1
            self._in_quotes('"')
        elif self._text.startswith(("$", "`"), start) and not self._text.startswith(("$'", '$"'), start):
            self._expansion(quoted=False)
        else:
            raise self._unexpected()
        if "\\" in (written := self._text[start : self._at]) and (written[0] == '"' or "`" in written):
            raise UnreadableLine("a backslash stands within quotes within an expansion")

    # Tokens

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._at):
            self._survey.step()
            self._at = found.end()
        return found

    def _skip_blanks(self) -> None:
        if blanks := _BLANKS.match(self._text, self._at):
            self._at = blanks.end()

    def _operator(self) -> str:
        self._skip_blanks()
        return found[0] if (found := _OPERATOR.match(self._text, self._at)) else ""

    def _reserved(self) -> str:
        self._skip_blanks()
        return found[0].replace("\\\n", "") if (found := _RESERVED.match(self._text, self._at)) else ""

    def _take(self, *operators: str) -> str:
        return operator if (operator := self._operator()) in operators and self._match(_OPERATOR) else ""

    def _keyword(self, *keywords: str) -> str:
        return keyword if (keyword := self._reserved()) in keywords and self._match(_RESERVED) else ""

    def _unexpected(self) -> UnreadableLine:
        rest = self._text[self._at : self._at + 20]
        return UnreadableLine(f"its syntax is not understood at {rest!r}" if rest else "it ends too soon")


def _unescaped(escape: re.Match[str]) -> str:
    return escape[1].strip("\n")


def _is_one_pipeline(script: Node) -> bool:
    stages = [stage for node in script.children for stage in (node.children if node.kind == "|" else [node])]
    return len(script.children) == 1 and all(stage.kind == "simple" for stage in stages)


def _printed_document(script: Node) -> str | None:
    """The value of `$(cat <<'EOF' … EOF)`, which is how agents write a commit message."""
    if len(script.children) != 1 or (node := script.children[0]).kind != "simple":
        return None
    if [word.text for word in node.words] != ["cat"] or len(node.redirections) != 1:
        return None
    descriptor, operator, _, document = node.redirections[0]
    body = Word(tuple(document))
    return body.text.rstrip("\n") if operator in ("<<", "<<-") and not descriptor and body.known else None
