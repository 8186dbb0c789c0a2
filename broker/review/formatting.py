"""`policy fmt`."""

import cedarpy

from broker.policy.rules import Finding, InvalidPolicy, parse_files

LINE_WIDTH = 120


def formatted(name: str, text: str) -> str:
    """In Cedar's standard layout, comments kept. Raises SetupError unless the text parses."""
    rules, errors = parse_files({name: text})
    if errors:
        raise InvalidPolicy(errors)
    try:
        return cedarpy.format_policies(text, LINE_WIDTH, 2) if rules else text
    except ValueError as error:
        raise InvalidPolicy([Finding("error", name, 1, f"Cedar cannot format the file: {error}")]) from None
