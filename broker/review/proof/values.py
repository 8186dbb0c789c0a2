"""Cedar's values, made of terms: how two compare, and how one is chosen or goes into a set."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import reduce

from broker.arguments.cedar_types import Type
from broker.review.proof.terms import (
    FALSE,
    TRUE,
    Script,
    Term,
    all_of,
    any_of,
    choice,
    implies,
    negated,
    same,
)


class Untranslatable(Exception):
    """Whatever rests on the rule is then unproved."""


@dataclass(frozen=True)
class Scalar:
    """A Bool, or a whole number: a Long, a String's number, ten-thousandths, or milliseconds."""

    kind: str
    term: Term


@dataclass(frozen=True)
class Record:
    """An entity or an address is a record of its own kind."""

    kind: str
    names: Collection[str]
    field: Callable[[str], "tuple[Term, Value]"]
    """Whether it is present, and its value. A fact gets its variable when it is first read."""

    def term(self, name: str) -> Term:
        value = self.field(name)[1]
        assert isinstance(value, Scalar | Unknowns)
        return value.term


@dataclass(frozen=True)
class Members:
    """A set whose candidates are known, each with whether it is in."""

    candidates: "Sequence[tuple[Term, Value]]"
    kind = "Set"


@dataclass(frozen=True)
class Unknowns:
    """A set of any size."""

    term: Term
    element: Type
    kind = "Set"


Value = Scalar | Record | Members | Unknowns
Set = Members | Unknowns


def record_of(kind: str, fields: dict[str, Value]) -> Record:
    return Record(kind, fields, lambda name: (TRUE, fields[name]))


def entity(kind: Term, name: Term) -> Record:
    return record_of("entity", {"type": Scalar("String", kind), "id": Scalar("String", name)})


def equal(left: Value, right: Value) -> Term:
    if left.kind != right.kind:
        return FALSE
    if isinstance(left, Scalar) and isinstance(right, Scalar):
        return same(left.term, right.term)
    if isinstance(left, Record) and isinstance(right, Record):
        parts = []
        for name in dict.fromkeys([*left.names, *right.names]):
            sides = [side.field(name) for side in (left, right) if name in side.names]
            if len(sides) == 1:
                parts.append(negated(sides[0][0]))
            else:
                (has, value), (other_has, other) = sides
                parts += [same(has, other_has), implies(has, equal(value, other))]
        return all_of(*parts)
    assert isinstance(left, Set)
    assert isinstance(right, Set)
    return all_of(subset(left, right), subset(right, left))


def contains(holder: Set, value: Value) -> Term:
    if isinstance(holder, Members):
        return any_of(*(all_of(is_in, equal(member, value)) for is_in, member in holder.candidates))
    return f"(set.member {packed(value, holder.element)} {holder.term})"


def subset(part: Set, whole: Set) -> Term:
    if isinstance(part, Members):
        return all_of(*(implies(is_in, contains(whole, member)) for is_in, member in part.candidates))
    return f"(set.subset {part.term} {packed(whole, Type('Set', element=part.element))})"


def overlap(left: Set, right: Set) -> Term:
    if isinstance(left, Members):
        return any_of(*(all_of(is_in, contains(right, member)) for is_in, member in left.candidates))
    if isinstance(right, Members):
        return overlap(right, left)
    both = f"(set.inter {left.term} {packed(right, Type('Set', element=left.element))})"
    return negated(is_empty(Unknowns(both, left.element)))


def is_empty(holder: Set) -> Term:
    if isinstance(holder, Members):
        return negated(any_of(*(is_in for is_in, _ in holder.candidates)))
    return same(holder.term, blank(Type("Set", element=holder.element)))


def either(script: Script, test: Term, then: Value, otherwise: Value) -> Value:
    if then.kind != otherwise.kind:
        raise Untranslatable("the branches of an `if` have different types")
    if isinstance(then, Scalar) and isinstance(otherwise, Scalar):
        sort = "Bool" if then.kind == "Bool" else "Int"
        return Scalar(then.kind, script.shared(choice(test, then.term, otherwise.term), sort))
    if isinstance(then, Record) and isinstance(otherwise, Record):
        if set(then.names) != set(otherwise.names):
            raise Untranslatable("the branches of an `if` have different attributes")

        def field(name: str) -> tuple[Term, Value]:
            (has, value), (other_has, other) = then.field(name), otherwise.field(name)
            return choice(test, has, other_has), either(script, test, value, other)

        return Record(then.kind, then.names, field)
    if isinstance(then, Members) and isinstance(otherwise, Members):
        sides = ((test, then), (negated(test), otherwise))
        return Members(
            [(all_of(taken, is_in), one) for taken, side in sides for is_in, one in side.candidates]
        )
    element = next(side.element for side in (then, otherwise) if isinstance(side, Unknowns))
    declared = Type("Set", element=element)
    chosen = choice(test, packed(then, declared), packed(otherwise, declared))
    return Unknowns(script.shared(chosen, sort_of(declared)), element)


def sort_of(declared: Type) -> str:
    if declared.element:
        return f"(Set {sort_of(declared.element)})"
    if declared.kind == "Record":
        fields = (f"Bool {sort_of(field)}" for _, field in sorted(declared.fields.items()))
        return f"(Tuple Int {' '.join(fields)})"
    return "Bool" if declared.kind == "Bool" else "Int"


def blank(declared: Type) -> Term:
    if declared.kind == "Record":
        return packed(record_of("Record", {}), declared)
    return (
        f"(as set.empty {sort_of(declared)})"
        if declared.element
        else FALSE
        if declared.kind == "Bool"
        else "0"
    )


def packed(value: Value, declared: Type) -> Term:
    """The value as one term. A record is a tuple of whether it has each field, and that field or a blank."""
    if isinstance(value, Scalar) and value.kind == declared.kind:
        return value.term
    if (
        isinstance(value, Unknowns)
        and declared.element
        and _layout(value.element) == _layout(declared.element)
    ):
        return value.term
    if isinstance(value, Members) and (element := declared.element):
        parts = [
            choice(is_in, f"(set.singleton {packed(member, element)})", blank(declared))
            for is_in, member in value.candidates
        ]
        return reduce(lambda some, more: f"(set.union {some} {more})", parts) if parts else blank(declared)
    if (
        isinstance(value, Record)
        and value.kind == declared.kind
        and set(value.names) <= declared.fields.keys()
    ):
        parts = []
        for name, field in sorted(declared.fields.items()):
            has, member = value.field(name) if name in value.names else (FALSE, None)
            parts += [has, choice(has, packed(member, field), blank(field)) if member else blank(field)]
        return f"(tuple 0 {' '.join(parts)})"
    raise Untranslatable("a set is compared with a value of another type")


def _layout(declared: Type) -> object:
    fields = {name: _layout(field) for name, field in declared.fields.items()}
    return declared.kind, declared.element and _layout(declared.element), fields
