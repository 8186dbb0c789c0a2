"""A task's form: a JSON Schema that an agent wrote, and so one that may be built to hang a validator."""

from typing import Any, NamedTuple

from jsonschema_rs import ReferencingError

from broker.arguments.validator import REFERENCES, Mismatch, Validator, one_allowance, require_valid
from broker.domain.errors import Refusal

FORM_BYTES = 16 * 1024
_SUBSCHEMAS = 128


class Checked(NamedTuple):
    usable: bool
    faults: list[Mismatch]


def require_bounded(form: dict[str, Any]) -> None:
    """Raises ValueError. It is quick, since it runs before the call is decided."""
    if form.get("type", "object") != "object":
        raise ValueError('`form` describes the fields of an object, so its `type` is "object"')
    count = 0
    unread: list[object] = [form]
    while unread:
        node = unread.pop()
        count += isinstance(node, dict | bool)
        if count > _SUBSCHEMAS:
            raise ValueError(f"`form` may hold {_SUBSCHEMAS} objects and booleans at most")
        if isinstance(node, list):
            unread += node
        elif isinstance(node, dict):
            targets = [node.get(keyword) for keyword in REFERENCES]
            if any(isinstance(target, str) and not target.startswith("#") for target in targets):
                raise ValueError("a `$ref` in `form` must start with `#`: nothing is fetched")
            unread += node.values()


def schema_fault(form: dict[str, Any]) -> str | None:
    try:
        require_valid(form)
    except ValueError as error:
        return str(error)
    return None


def check(form: dict[str, Any], data: dict[str, Any]) -> Checked:
    """It may take a second, so call it in a thread."""
    try:
        with one_allowance(data):
            validator = Validator(form, strict=True)
            # Each field is checked by itself too, so that a person learns of several mistakes at once.
            fields = {} if "$ref" in form else form.get("properties", {})
            found = [validator.mismatch(fields[name], data[name], name) for name in fields if name in data]
            found.append(validator.mismatch(form, data))
    except (Refusal, ReferencingError):
        return Checked(False, [])
    return Checked(True, list(dict.fromkeys(filter(None, found))))
