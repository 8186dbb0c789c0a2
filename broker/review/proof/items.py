"""The paths, URLs, addresses, SQL and commands of a call, for each of which the rules are asked.

There is one item for each declared argument, which stands for any of those that the argument holds. A
verdict is the strictest over all items, so a call that gets a new verdict has one item that gets it too.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from string import ascii_lowercase, digits
from typing import NamedTuple

from broker.domain.facts import SQL_KINDS
from broker.review.proof.arguments import declared_arguments, value_of
from broker.review.proof.calls import FLAG, INPUT, TEXT, Path, SymbolicCall
from broker.review.proof.declarations import declarations
from broker.review.proof.patterns import Glob, MadeOf, fits, glob
from broker.review.proof.terms import FALSE, TRUE, Term, all_of, any_of, between, implies, negated, same
from broker.review.proof.translation import address
from broker.review.proof.values import (
    Members,
    Record,
    Scalar,
    Unknowns,
    Value,
    contains,
    equal,
    is_empty,
    packed,
    subset,
)

_NAME = ascii_lowercase + digits + ".-"
_DOMAIN, _HOST = MadeOf(_NAME), MadeOf(_NAME + "_[]:")
_NO_DOMAIN = ("", ".*", "*.", "*..*")
_FORMS: dict[Path, tuple[MadeOf | None, tuple[str, ...], tuple[str, ...]]] = {
    ("path",): (None, ("/*",), ("/*/", "*//*", "*/./*", "*/../*", "*/.", "*/..")),
    ("url", "scheme"): (MadeOf(_NAME + "+"), (), ("",)),
    ("url", "host"): (_HOST, (), _NO_DOMAIN),
    ("email", "domain"): (_DOMAIN, (), _NO_DOMAIN),
    ("email", "address"): (MadeOf(_NAME + "@_+'=&#~$*/"), ("*@*",), ("@*", "*@", "*@*@*")),
}
"""What the parsers give: the characters, the patterns that it matches, and those that it does not."""
_USUAL: dict[Path, object] = {("url", "scheme"): "https", ("url", "port"): 443, ("url", "path"): "/"}
_USUAL |= {("sql", "kinds"): ["select"], ("command", "literal"): True, ("command", "alone"): True}


class Item(NamedTuple):
    kind: str
    argument: Path | None
    """None for a path that no argument spells out: a shell line's file, or another name of the workspace."""
    present: Term
    key: Path
    """Under which its facts are kept."""


class Items:
    def __init__(self, call: SymbolicCall) -> None:
        self._call, self._script = call, call.script
        self.unreadable: dict[str, Term] = {}
        self.by_kind: dict[str, list[Item]] = {}
        self._texts: dict[Item, Term] = {}
        declared = declared_arguments(call.tool)
        for kind, names in declared.items():
            self.by_kind[kind] = [] if call.is_release else list(self._of_arguments(kind, names))
        if not call.is_release and declared.get("command"):
            self.by_kind["path"].append(self._add_path("file"))

    @cached_property
    def _alias(self) -> Item:
        """A link or a mount can give a path a second name, in the workspace or above it."""
        named = any_of(*(item.present for item in self.by_kind["path"]))
        alias = self._add_path("alias")
        near = any_of(self._mark(alias, "path_in_workspace"), self._mark(alias, "path_above_workspace"))
        self._script.assume(implies(alias.present, all_of(named, near)))
        self._call.statable.append(negated(alias.present))
        return alias

    def _of_arguments(self, kind: str, names: tuple[str, ...]) -> Iterator[Item]:
        call, assume, given = self._call, self._script.assume, []
        unreadable = call.flag("unreadable", kind) if names and kind != "path" else FALSE
        for name in names:
            steps = (name,) if name in call.arguments.fields or kind == "path" else tuple(name.split("."))
            key = ("item", kind, name)
            has, value = call.argument(steps) or (call.flag(*INPUT, *steps), None)
            given.append(has)
            if isinstance(value, Unknowns):
                has = all_of(has, negated(is_empty(value)))
            if "." in name and kind != "path":  # It is read both as a key and as a way into an object.
                given.append(other := call.flag(*key, "spelt the other way"))
                call.statable.append(negated(other))
                has = any_of(has, other)
            # An unreadable shell line keeps the commands that were found in it.
            present = has if kind == "command" else all_of(has, negated(unreadable))
            if kind not in ("path", "url"):  # An empty text holds none.
                present = all_of(present, call.flag(*key, usual=True))
            item = Item(kind, steps, present, key)
            if kind == "path":
                text = value if value and value.kind == "String" else call.fact(key, TEXT)
                if isinstance(value, Unknowns) and value.element.kind == "String":
                    assume(implies(has, contains(value, text)))
                self._be_path(item, text)
            yield item
        self.unreadable[kind] = unreadable
        assume(implies(unreadable, any_of(*given)))

    def _add_path(self, name: str) -> Item:
        key = ("item", "path", name, "")
        item = Item("path", None, self._call.flag(*key), key)
        self._be_path(item, self._call.fact(key, TEXT))
        return item

    def _be_path(self, item: Item, text: Value) -> None:
        assert isinstance(text, Scalar)
        self._texts[item] = text.term
        self._be_formed(("path",), text.term)
        inside, above = (self._mark(item, name) for name in ("path_in_workspace", "path_above_workspace"))
        self._script.assume(negated(all_of(inside, above)))
        is_root = same(text.term, self._script.text("/"))
        if item.key[2:] == ("file", ""):
            self._script.assume(negated(above))
        else:
            self._script.assume(implies(is_root, any_of(inside, above)))
        self._call.statable.append(negated(all_of(is_root, inside)))

    def _mark(self, item: Item, name: str) -> Term:
        is_file = item.key[2:] == ("file", "")
        return FALSE if name == "path_written" and not is_file else self._call.term((*item.key, name), FLAG)

    def _be_formed(self, fact: Path, text: Term) -> None:
        alphabet, matched, unmatched = _FORMS[fact]
        if alphabet:
            self._script.assume(self._script.matches(text, alphabet))
        for pattern in map(glob, matched):
            self._script.assume(self._script.matches(text, pattern))
        for pattern in map(glob, unmatched):
            self._script.assume(negated(self._script.matches(text, pattern)))

    def choices(self, kind: str) -> list[tuple[Term, Item | None]]:
        """Each item that a request can have, with when there is such a request."""
        if not self.by_kind[kind]:
            return [(TRUE, None)]
        first, *others = self.by_kind[kind]
        others += [self._alias] if kind == "path" and self._call.tool.paths else []
        none = negated(any_of(*(item.present for item in others)))
        return [(any_of(first.present, none), first), *((item.present, item) for item in others)]

    def read(self, item: Item | None, name: str) -> tuple[Term, Value]:
        """The context's attribute `name` in a request with this item."""
        declared = declarations()["Context"].fields[name]
        if name not in self.by_kind:  # Something about the item, which is false without one.
            return TRUE, Scalar("Bool", all_of(item.present, self._mark(item, name)) if item else FALSE)
        if item is None:
            return FALSE, Members([])
        if name == "path":
            return item.present, Scalar("String", self._texts[item])
        record = self._call.fact(item.key, declared)
        assert isinstance(record, Record)

        def field(part: str) -> tuple[Term, Value]:
            if (path := (*item.key, part)) not in self._call.facts:
                kind = declared.fields[part]
                usual = value_of(self._script, _USUAL.get((name, part)), kind)
                self._assume(
                    (name, part), self._call.fact(path, kind, packed(usual, kind) if usual else None)
                )
            return record.field(part)

        return item.present, Record("Record", declared.fields, field)

    def _assume(self, fact: Path, value: Value) -> None:
        script, statable = self._script, self._call.statable
        if isinstance(value, Unknowns) and fact == ("sql", "kinds"):
            kinds = Members([(TRUE, Scalar("String", script.text(kind))) for kind in SQL_KINDS])
            script.assume(subset(value, kinds))
            statable.append(negated(is_empty(value)))
        elif not isinstance(value, Scalar):
            return
        elif fact in _FORMS:
            self._be_formed(fact, value.term)
        elif fact == ("url", "port"):
            script.assume(between(0, value.term, 65_535))
        elif fact == ("command", "alone"):
            statable.append(negated(all_of(value.term, self.unreadable["command"])))
        elif fact == ("url", "path"):
            statable.append(script.matches(value.term, glob("/*")))

    def path_of(self, item: Item) -> Term:
        return self._texts[item]

    def relate_parts(self) -> None:
        """Once every rule is read: what the parts of one item say of each other, in the rules' own words."""
        for item in (item for items in self.by_kind.values() for item in items):
            parts = {
                path[-1]: value for path, (value, _) in self._call.facts.items() if path[:-1] == item.key
            }
            terms = {name: value.term for name, value in parts.items() if isinstance(value, Scalar)}
            if {"address", "domain"} <= terms.keys():
                self._relate_domain(terms["address"], terms["domain"])
            if {"host", "ip"} <= parts.keys():
                self._relate_ip(terms["host"], self._call.flag(*item.key, "ip"), parts["ip"])
            if item.kind == "url" and terms:
                self._relate_url(self._call.facts.get((*INPUT, *(item.argument or ())), (None,))[0], terms)
            if "line" in terms:
                self._relate_words(terms["line"], terms.get("program"), parts.get("arguments"))

    def _globs_on(self, text: Term) -> list[Glob]:
        patterns = list(self._script.patterns)
        used = [patterns[index] for index, subject in self._script.tests if subject == text]
        return [each for each in used if isinstance(each, Glob)] + [Glob((t,)) for t in self._script.codes]

    def _relate_domain(self, whole: Term, domain: Term) -> None:
        matches = self._script.matches
        globs = self._globs_on(domain)
        for each in self._globs_on(whole):
            if "@" in (written := "\0".join(each.pieces)):
                globs.append(Glob(tuple(written.rpartition("@")[2].split("\0"))))
        for each in globs:
            if fits(_DOMAIN, "".join(each.pieces)):
                ending = Glob(("", "@" + each.pieces[0], *each.pieces[1:]))
                self._script.assume(same(matches(domain, each), matches(whole, ending)))

    def _relate_ip(self, host: Term, has_ip: Term, ip: Value) -> None:
        for each in self._globs_on(host):
            written, is_it = "".join(each.pieces), self._script.matches(host, each)
            if not fits(MadeOf(digits + "abcdef.:[]"), written):
                self._script.assume(implies(is_it, negated(has_ip)))
            elif len(each.pieces) == 1 and ":" not in written:
                with suppress(ValueError):
                    self._script.assume(implies(is_it, all_of(has_ip, equal(ip, address(written)))))

    def _relate_url(self, text: Value | None, parts: dict[str, Term]) -> None:
        """Where rules match a URL's text as well as its parts, an example is a plain URL that has both."""
        if not isinstance(text, Scalar) or len(self._globs_on(text.term)) == len(self._script.codes):
            return
        matches, statable = self._script.matches, self._call.statable
        statable.append(any_of(*(matches(text.term, glob(f"{name}://*/*")) for name in ("https", "http"))))
        statable += [negated(matches(text.term, glob(form))) for form in ("*///*", "*:*:*", "*./*", "*/.*")]
        for name, before, after in (("scheme", "", "://*"), ("host", "*://", "/*"), ("path", "*://*", "")):
            for each in self._globs_on(parts[name]) if name in parts else ():
                written = glob(before + "*".join(each.pieces) + after)
                statable.append(same(matches(parts[name], each), matches(text.term, written)))

    def _relate_words(self, line: Term, program: Term | None, arguments: Value | None) -> None:
        def has(*forms: tuple[str, ...]) -> Term:
            return any_of(*(self._script.matches(line, Glob(form)) for form in forms))

        for word in [text for text in self._script.codes if text and " " not in text]:
            text = Scalar("String", self._script.text(word))
            if program:
                self._call.statable.append(same(same(program, text.term), has((word,), (f"{word} ", ""))))
            if isinstance(arguments, Unknowns):
                among = has(("", f" {word}"), ("", f" {word} ", ""))
                self._call.statable.append(same(contains(arguments, text), among))
