"""A task's form: a JSON Schema that an agent wrote, and so one that may be built to hang a validator.

The host checks only its size and shape. What a person enters is checked against it by this same file, run
as a process of its own that the kernel ends after a second of CPU. No pattern is compiled in the host.
"""

import json
import signal
import subprocess
import sys
from itertools import islice
from typing import Any, NamedTuple

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.protocols import Validator
from jsonschema.validators import validator_for
from referencing import Registry

FORM_BYTES = 16 * 1024
_COMPARISONS = 70_000
_SUBSCHEMAS = 128
_CPU_S = 1
_WALL_S = 20
_FAULTS_SHOWN = 5


class Checked(NamedTuple):
    usable: bool
    faults: list[str]


def require_bounded(form: dict[str, Any]) -> None:
    """Raises ValueError. It is quick, since it runs before the call is decided."""
    if form.get("type", "object") != "object":
        raise ValueError('`form` describes the fields of an object, so its `type` is "object"')
    count = pairs = 0
    unread: list[object] = [form]
    while unread:
        node = unread.pop()
        count += isinstance(node, dict | bool)
        if count > _SUBSCHEMAS:
            raise ValueError(f"`form` may hold {_SUBSCHEMAS} objects and booleans at most")
        if isinstance(node, list):
            unread += node
            # Checking that such a list has no repeats compares every pair.
            pairs += 0 if {*map(type, node)} in ({str}, {int}) else len(node) ** 2
            if pairs > _COMPARISONS:
                raise ValueError("`form` has too long a list of mixed types")
        elif isinstance(node, dict):
            targets = [node.get(keyword) for keyword in ("$ref", "$dynamicRef", "$recursiveRef")]
            if any(isinstance(target, str) and not target.startswith("#") for target in targets):
                raise ValueError("a `$ref` in `form` must start with `#`: nothing is fetched")
            unread += node.values()


def schema_fault(form: dict[str, Any]) -> str | None:
    try:
        _dialect(form).check_schema(form, format_checker=None)  # type: ignore[call-arg]
    except SchemaError as error:
        return f"{error.json_path}: {error.message[:200]}"
    except ValueError:
        return "`$schema` is not a URI"
    return None


def check(form: dict[str, Any], data: dict[str, Any]) -> Checked:
    """Blocks, so call it in a thread."""
    try:
        done = subprocess.run(
            [sys.executable, "-P", __file__],
            input=json.dumps([form, data]).encode(),
            capture_output=True,
            timeout=_WALL_S,
            check=True,
        )
    except subprocess.SubprocessError:
        return Checked(False, [])
    return Checked(True, json.loads(done.stdout))


def _dialect(form: dict[str, Any]) -> type[Validator]:
    named = isinstance(form.get("$schema"), str)
    return validator_for(form, default=Draft202012Validator) if named else Draft202012Validator


def _check_in_this_process() -> None:
    form, data = json.load(sys.stdin)
    signal.setitimer(signal.ITIMER_PROF, _CPU_S)
    dialect = _dialect(form)
    # With an empty registry, a reference to anything but the form itself fails instead of being fetched.
    validator = dialect(form, registry=Registry(), format_checker=dialect.FORMAT_CHECKER)
    errors = islice(validator.iter_errors(data), _FAULTS_SHOWN)
    json.dump([f"{error.json_path[:100]}: {error.message[-200:]}" for error in errors], sys.stdout)


if __name__ == "__main__":
    _check_in_this_process()
