"""Terms of SMT-LIB, as text, and the script that declares them. No user's text ever stands in one."""

from collections.abc import Iterable

from broker.review.proof.patterns import Glob, Pattern, fits
from broker.review.proof.problem import Problem, Variable

Term = str
TRUE, FALSE = "true", "false"
LONG_MIN, LONG_MAX = -(2**63), 2**63 - 1


def number(value: int) -> Term:
    return str(value) if value >= 0 else f"(- {-value})"


def truth(value: object) -> Term:
    return TRUE if value else FALSE


def negated(term: Term) -> Term:
    return {TRUE: FALSE, FALSE: TRUE}.get(term) or f"(not {term})"


def _joined(operator: str, neutral: Term, terms: Iterable[Term]) -> Term:
    kept = [term for term in dict.fromkeys(terms) if term != neutral]
    if negated(neutral) in kept or not {f"(not {term})" for term in kept}.isdisjoint(kept):
        return negated(neutral)
    return f"({operator} {' '.join(kept)})" if kept[1:] else kept[0] if kept else neutral


def all_of(*terms: Term) -> Term:
    return _joined("and", TRUE, terms)


def any_of(*terms: Term) -> Term:
    return _joined("or", FALSE, terms)


def implies(condition: Term, consequence: Term) -> Term:
    return any_of(negated(condition), consequence)


def same(left: Term, right: Term) -> Term:
    if left == right or all(term.isdigit() or term in (TRUE, FALSE) for term in (left, right)):
        return truth(left == right)
    return f"(= {left} {right})"


def choice(condition: Term, then: Term, otherwise: Term) -> Term:
    if condition in (TRUE, FALSE) or then == otherwise:
        return otherwise if condition == FALSE else then
    return f"(ite {condition} {then} {otherwise})"


def between(low: int, term: Term, high: int) -> Term:
    return f"(<= {number(low)} {term} {number(high)})"


class Script:
    """A text is a number: equal texts have equal numbers."""

    def __init__(self, tool: str) -> None:
        self.codes = {tool: 0}
        self.variables: list[Variable] = []
        self.patterns: dict[Pattern, int] = {}
        self.tests: dict[tuple[int, Term], None] = {}
        self._lines: list[str] = []
        self._names: dict[Term, Term] = {}

    def text(self, text: str) -> Term:
        return str(self.codes.setdefault(text, len(self.codes)))

    def declare(
        self, sort: str, usual: Term | None, is_text: bool = False, steps: tuple[int, ...] = ()
    ) -> Term:
        """A text with no usual value is usually like no other."""
        name = f"v{len(self.variables)}"
        self.variables.append(Variable(name, sort, usual or number(-1 - len(self.variables)), is_text, steps))
        self._lines.append(f"(declare-const {name} {sort})")
        return name

    def assume(self, term: Term) -> None:
        if term != TRUE:
            self._lines.append(f"(assert {term})")

    def shared(self, term: Term, sort: str = "Bool") -> Term:
        """A name for a long term, so that using it twice does not double the script."""
        if len(term) > 60 and term not in self._names:
            self._names[term] = f"t{len(self._names)}"
            self._lines.append(f"(define-fun {self._names[term]} () {sort} {term})")
        return self._names.get(term, term)

    def matches(self, text: Term, pattern: Pattern) -> Term:
        if isinstance(pattern, Glob) and len(pattern.pieces) == 1:
            return same(text, self.text(pattern.pieces[0]))
        if text.isdigit():
            return truth(fits(pattern, list(self.codes)[int(text)]))
        if pattern not in self.patterns:
            index = self.patterns[pattern] = len(self.patterns)
            self._lines.append(f"(declare-fun pattern{index} (Int) Bool)")
            self.assume(same(f"(pattern{index} 0)", truth(fits(pattern, next(iter(self.codes))))))
        self.tests[self.patterns[pattern], text] = None
        return f"(pattern{self.patterns[pattern]} {text})"

    def problem(self, last: Iterable[Term] = ()) -> Problem:
        """`last` are the variables that should be first to leave their usual value."""
        late = set(last)
        variables = tuple(sorted(self.variables, key=lambda variable: variable.name in late))
        texts = tuple(self.codes)[1:]
        return Problem("\n".join(self._lines), variables, texts, tuple(self.patterns), tuple(self.tests))
