"""The solver's process. It reads a query on each line, and writes an answer on each."""

import resource
import signal
import sys
import time
from contextlib import suppress
from typing import Any

import cvc5
from msgspec import json

from broker.review.proof.patterns import Demand, Glob, find_text, fits
from broker.review.proof.problem import Answer, Problem, Query, Variable
from broker.review.proof.terms import all_of, negated, number

GRACE_S = 2
"""After this much more than a query's time, the process ends itself, whatever it is doing."""

_OPTIONS = ("incremental", "produce-models", "produce-unsat-assumptions")


class _Undecided(Exception):
    pass


def _new_solver() -> cvc5.Solver:
    solver = cvc5.Solver(cvc5.TermManager())
    for option in _OPTIONS:
        solver.setOption(option, "true")
    solver.setOption("simplification", "none")
    return solver


class _Search:
    """One problem. What it learns of patterns serves all of its goals."""

    def __init__(self, problem: Problem, earlier: "_Search | None") -> None:
        """It takes over the `earlier` one's solver, since making one takes longer than most problems."""
        self.problem = problem
        self._solver: cvc5.Solver = earlier._solver if earlier else _new_solver()
        self._parser: cvc5.InputParser = earlier._parser if earlier else cvc5.InputParser(self._solver)
        self._terms: dict[str, Any] = {}
        self._switches: dict[str, Any] = {}
        script = f"{'(pop 1)' if earlier else '(set-logic ALL)'} (push 1) {problem.script}"
        self._parser.setStringInput(cvc5.InputLanguage.SMT_LIB_2_6, script, "problem")
        while not (command := self._parser.nextCommand()).isNull():
            if complaint := command.invoke(self._solver, self._parser.getSymbolManager()):
                raise _Undecided(complaint)
        self._subjects = list(dict.fromkeys(subject for _, subject in problem.tests))
        self._deadline = 0.0
        self._found = Answer("impossible")
        self._distances: dict[str, int] = {}

    def answer(self, query: Query) -> Answer:
        self._deadline = time.monotonic() + query.timeout_s
        self._solver.setOption("tlimit-per", str(int(query.timeout_s * 1000) + 1))
        variables = self.problem.variables if query.wants_example else ()
        wishes = [f"(= {each.name} {each.usual})" for each in variables]
        wishes += [f"(not (pattern{index} {text}))" for index, text in self.problem.tests]
        kept = list(wishes)
        if not self._check([query.goal]):
            return Answer("impossible")
        if not (wishes or query.wants_example):  # With no patterns, the solver's own word is enough.
            return Answer("possible")
        while not (found := self._check([query.goal, *kept])) or not self._take_model():
            if not found:
                conflict = set(self._solver.getUnsatAssumptions())
                wish = next((each for each in reversed(kept) if self._switch(each) in conflict), None)
                if wish is None and not self._check([query.goal]):
                    return Answer("impossible")
                kept.remove(wish or kept[-1])
        if not query.wants_example:
            return Answer("possible")
        with suppress(_Undecided):  # The example is then only less tidy.
            self._tidy([query.goal, *kept], [wish for wish in wishes[: len(variables)] if wish not in kept])
        return self._found

    def _tidy(self, held: list[str], dropped: list[str]) -> None:
        def hold(term: str) -> bool:
            while self._check([*held, term]):
                if self._take_model():
                    held.append(term)
                    return True
            return False

        for wish in dropped if dropped[1:] else ():
            hold(wish)
        for variable in self.problem.variables:
            name = variable.name
            if name in self._found.unusual and variable.steps:
                step = next((s for s in variable.steps if s == 1 or hold(f"(= (mod {name} {s}) 0)")), 1)
                distance = f"(abs (- {name} {variable.usual}))"
                low, high = 1, self._distances[name]
                bound = high - step  # The solver's own choice is often the nearest.
                while low + step <= high:
                    if hold(f"(<= {distance} {bound})"):
                        high = self._distances[name]
                    else:
                        low = bound + 1
                    bound = min((low + high - step) // 2, 100 * (low + step))
                held.append(f"(= {name} {number(self._found.values[name])})")
            elif name in self._found.unusual and variable.sort == "(Set Int)" and self._found.values[name]:
                members = [f"(set.singleton {number(member)})" for member in self._found.values[name]]
                within = f"(as set.empty {variable.sort})"
                for member in members:
                    within = f"(set.union {member} {within})"
                hold(f"(set.subset {name} {within})")
                for member in members:
                    hold(f"(not (set.subset {member} {name}))")

    def _term(self, text: str) -> Any:
        if text not in self._terms:
            self._parser.setStringInput(cvc5.InputLanguage.SMT_LIB_2_6, text, "term")
            self._terms[text] = self._parser.nextTerm()
        return self._terms[text]

    def _switch(self, text: str) -> Any:
        """A Boolean that turns the term on, so that the solver prepares it once for all checks."""
        if text not in self._switches:
            terms = self._solver.getTermManager()
            switch = self._switches[text] = terms.mkConst(terms.getBooleanSort())
            self._solver.assertFormula(terms.mkTerm(cvc5.Kind.IMPLIES, switch, self._term(text)))
        return self._switches[text]

    def _check(self, terms: list[str]) -> bool:
        if time.monotonic() > self._deadline:
            raise _Undecided("the solver ran out of time")
        result = self._solver.checkSatAssuming(*map(self._switch, terms))
        if result.isUnknown():
            is_late = result.getUnknownExplanation() == cvc5.UnknownExplanation.TIMEOUT
            raise _Undecided("the solver ran out of time" if is_late else "the solver could not decide it")
        return bool(result.isSat())

    def _value(self, term: str) -> Any:
        return _plain(self._solver.getValue(self._term(term)))

    def _take_model(self) -> bool:
        """Finds the texts that the solver's numbers stand for. Where there is none, it teaches it why."""
        problem, lessons = self.problem, []
        values = {each.name: self._value(each.name) for each in problem.variables}
        tested: dict[int, dict[Demand, str]] = {values[v.name]: {} for v in problem.variables if v.is_text}
        codes = {subject: self._value(subject) for subject in self._subjects}
        for index, subject in problem.tests:
            demand = problem.patterns[index], self._value(f"(pattern{index} {subject})")
            tested.setdefault(codes[subject], {})[demand] = f"pattern{index}"
        known = dict(enumerate(problem.texts, 1))
        texts: dict[int, str] = {}
        for code, demands in tested.items():
            if code in known:
                for (pattern, chosen), name in demands.items():
                    if fits(pattern, known[code]) != chosen:
                        lessons.append(f"(not ({name} {code}))" if chosen else f"({name} {code})")
            elif code:
                taken: dict[Demand, int] = {(Glob((text,)), False): other for other, text in known.items()}
                found = find_text([*demands, *taken])
                if isinstance(found, str):
                    if lessons:
                        continue
                    others: list[Demand] = [(Glob((text,)), False) for text in ("", *texts.values())]
                    distinct = find_text([*demands, *taken, *others])
                    texts[code] = distinct if isinstance(distinct, str) else found
                    continue
                for subject in self._subjects:  # The lesson holds for any text.
                    conflict = []
                    for demand in found:
                        test = (
                            f"({demands[demand]} {subject})"
                            if demand in demands
                            else f"(= {subject} {taken[demand]})"
                        )
                        conflict.append(test if demand[1] else negated(test))
                    lessons.append(negated(all_of(*conflict)))
        if not lessons:
            unusual = frozenset(each.name for each in problem.variables if self._is_unusual(each))
            numbers = (each for each in problem.variables if each.steps)
            self._distances = {
                each.name: abs(values[each.name] - self._value(each.usual)) for each in numbers
            }
            self._found = Answer("possible", "", values, unusual, texts)
        for lesson in lessons:
            self._solver.assertFormula(self._term(lesson))
        return not lessons

    def _is_unusual(self, variable: Variable) -> bool:
        return not self._value(f"(= {variable.name} {variable.usual})")


def _plain(value: Any) -> Any:
    if value.isBooleanValue():
        return value.getBooleanValue()
    if value.isIntegerValue():
        return value.getIntegerValue()
    if value.isSetValue():
        return sorted(map(_plain, value.getSetValue()))
    return [_plain(member) for member in value.getTupleValue()]


def main(memory_bytes: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError, OSError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))
    search = None
    for line in sys.stdin.buffer:
        query = json.decode(line, type=Query)
        signal.setitimer(signal.ITIMER_REAL, query.timeout_s + GRACE_S)
        try:
            if not (search and search.problem == query.problem):
                # A new solver for an example, so that it does not depend on what was asked before.
                search = _Search(query.problem, None if query.wants_example else search)
            answer = search.answer(query)
        except (_Undecided, RuntimeError) as error:
            search, answer = None, Answer("unknown", str(error)[:300])
        signal.setitimer(signal.ITIMER_REAL, 0)
        sys.stdout.buffer.write(json.encode(answer) + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main(int(sys.argv[1]))
