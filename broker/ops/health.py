"""Reads what the owner's `status` gives, whichever parts have added to it."""


def problems(part: object, name: str = "") -> list[tuple[str, str]]:
    """Every `problem` that a part of the host's health reports, at any depth, each with the part's name."""
    if isinstance(part, list):
        return [problem for member in part for problem in problems(member, name)]
    if not isinstance(part, dict):
        return []
    own = [(name, str(part["problem"]))] if part.get("problem") else []
    return own + [found for key, inner in part.items() for found in problems(inner, f"{name} {key}".strip())]
