"""Where the files that ship with the package are: inside a wheel, or beside the package in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
_ROOT = _PACKAGE / "_shipped" if (_PACKAGE / "_shipped").is_dir() else _PACKAGE.parent

POLICIES = _ROOT / "policies"
SCHEMAS = _ROOT / "schemas"
DOCS = _ROOT / "docs"


def migrations(store: str) -> list[Path]:
    """The scripts that make the `state` or the `audit` archive. A store of version N has had the first N."""
    return sorted((SCHEMAS / store).glob("[0-9][0-9][0-9]-*.sql"))
