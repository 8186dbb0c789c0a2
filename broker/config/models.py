"""Validates what people write, where the message matters more than the time."""

from typing import Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from broker.domain.decoding import whole
from broker.domain.errors import invalid, nearest, quoted


class StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


WHOLE = BeforeValidator(whole)
"""Lets a strict integer be written `900.0`, as JSON Schema does."""

Model = TypeVar("Model", bound=BaseModel)


def validate(model: type[Model], value: Any) -> Model:
    """Raises a Refusal that names each faulty field, and the nearest right name for a misspelt one."""
    try:
        return model.model_validate(value)
    except ValidationError as error:
        faults = sorted(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    messages, hint = [], None
    for fault in faults[:5]:
        place = quoted(".".join(map(str, fault["loc"])))
        if fault["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            messages.append(f"unknown field {place}")
            hint = hint or _where_it_belongs(model.model_json_schema(), fault["loc"])
        elif fault["type"] == "missing":
            messages.append(f"{place} is required")
        elif fault["type"] in ("model_type", "dataclass_type", "dict_type"):  # These name our classes.
            messages.append(f"{place if fault['loc'] else 'it'} should have named fields")
        elif fault["type"] in ("tuple_type", "list_type") and fault["loc"]:
            messages.append(f"{place} should be a list, in square brackets")
        else:
            reason = fault["msg"].removeprefix("Value error, ")
            if fault["type"] in ("int_type", "bool_type") and isinstance(fault["input"], str):
                reason += ", without quotes"
            messages.append(f"{place}: {reason}" if fault["loc"] else reason)
    raise invalid("; ".join(messages), hint)


def _where_it_belongs(schema: dict[str, Any], place: tuple[int | str, ...]) -> str:
    """An unknown field may be spelt right, and stand one level too high."""
    definitions, path, name = schema.get("$defs", {}), place[:-1], str(place[-1])
    known = _fields_at(schema, definitions, path)
    if holders := [field for field in known if name in _fields_at(schema, definitions, (*path, field))]:
        return f"it belongs inside {' or '.join(map(quoted, holders))}"
    return nearest(name, known)


def _fields_at(schema: Any, definitions: dict[str, Any], path: tuple[int | str, ...]) -> list[str]:
    if not isinstance(schema, dict):
        return []
    if "$ref" in schema:
        return _fields_at(definitions[schema["$ref"].rpartition("/")[2]], definitions, path)
    if "anyOf" in schema:
        return [name for member in schema["anyOf"] for name in _fields_at(member, definitions, path)]
    if not path:
        return list(schema.get("properties", ()))
    child = (
        schema.get("properties", {}).get(path[0])
        or schema.get("items")
        or next(iter(schema.get("patternProperties", {}).values()), None)
        or schema.get("additionalProperties")
    )
    return _fields_at(child, definitions, path[1:])
