"""Comparing and proving rules, as they grow in number and in patterns."""

import resource
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.policy import catalog_of, policy_of
from benchmarks.report import Figure, main
from broker.domain.tools import Catalog, ToolSpec
from broker.policy.engine import load_policy
from broker.review.check import check
from broker.review.proof.diff import Diff, diff
from broker.review.proof.files import read_guarantees
from broker.review.proof.guarantees import prove
from broker.shipped import POLICIES

PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
FILES = Catalog(tools=(ToolSpec(id="files.read", description="", input_schema=PATH, paths=("path",)),))
ON_ALL = '@id("all") forbid (principal, action in Action::"call", resource)'
ON_ALL += " when { context.input has n && context.input.n < %d };"


def _timed(work: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    def used_s() -> float:
        both = (resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return sum(usage.ru_utime + usage.ru_stime for usage in both)

    started, result = used_s(), work(*arguments)
    return used_s() - started, result


def cpu_s(work: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    """With the solver's time, and in a new process, since parsed rules are cached."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_timed, work, *arguments).result()


def compared(before: Path, after: Path, catalog: Catalog) -> Diff:
    return diff(load_policy(before, catalog), load_policy(after, catalog), catalog)


def loaded(folder: Path, catalog: Catalog) -> int:
    return len(load_policy(folder, catalog).rules)


def proved(folder: Path, catalog: Catalog) -> bool:
    return not prove(load_policy(folder, catalog), read_guarantees(POLICIES), catalog).failures


def patterns(condition: str) -> str:
    head = 'forbid (principal, action == Action::"files.read", resource)'
    return "\n".join(
        f'@id("r{n}") {head} when {{ context has path && {condition.format(n=n)} }};' for n in range(50)
    )


def measure(quick: bool) -> list[Figure]:
    rules, tools = (100, 50) if quick else (1_000, 500)
    catalog, many, figures = catalog_of(tools), policy_of(rules, tools).files["many.cedar"], []
    size = f"{rules:,} rules on {tools} tools"
    with TemporaryDirectory() as name:
        before, after = Path(name, "before"), Path(name, "after")

        def compare(old: str, new: str, catalog: Catalog, changes: int) -> float:
            for folder, text in ((before, old), (after, new)):
                folder.mkdir(exist_ok=True)
                (folder / "rules.cedar").write_text(text, "utf-8")
            seconds, found = cpu_s(compared, before, after, catalog)
            assert (len(found.changes), found.unproved) == (changes, [])
            return seconds

        seconds = compare(many, many.replace("context.input.n > 7 ", "context.input.n > 8 "), catalog, 1)
        load_s, check_s = cpu_s(loaded, before, catalog)[0], cpu_s(check, before, catalog)[0]
        # Before it had the solver, `policy check` took 1.4 times the loading. A diff may take twice that.
        figures += [
            Figure(f"Diff of one rule, {size}", seconds, "s", load_s, "loading them", at_most=2.8),
            Figure(f"Check {size}", check_s, "s", load_s, "loading them"),
        ]
        seconds, holds = cpu_s(proved, before, catalog)
        assert holds
        figures += [Figure(f"Prove the shipped guarantees, {size}", seconds, "s", load_s, "loading them")]
        seconds = compare(many + ON_ALL % -5, many + ON_ALL % -9, catalog, tools)
        figures += [Figure(f"Diff of a rule on every tool, {size}", seconds, "s", load_s, "loading them")]
        whole = patterns('context.path like "*/d{n}/*.env"')
        split = patterns('context.path like "*/d{n}/*" && context.path like "*.env"')
        for what, new, changes in (
            ("one changed", whole.replace("d7/*.env", "d7/*.key"), 2),
            ("all rewritten", split, 0),
        ):
            figures += [
                Figure(f"Diff of 50 patterns, {what}", compare(whole, new, FILES, changes), "s", at_most=30)
            ]
    return figures


if __name__ == "__main__":
    main(measure)
