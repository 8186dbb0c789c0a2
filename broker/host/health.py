"""Reads what the owner's `status` gives, whichever parts have added to it."""


def problems(part: object) -> list[str]:
    """Every `problem` that a part of the host's health reports, at any depth."""
    if isinstance(part, list):
        return [problem for member in part for problem in problems(member)]
    if isinstance(part, dict):
        own = [str(part["problem"])] if part.get("problem") else []
        return own + problems([value for name, value in part.items() if name != "problem"])
    return []
