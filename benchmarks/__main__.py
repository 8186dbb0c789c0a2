"""Runs every benchmark, or those named, and prints one table."""

import argparse
import sys
from importlib import import_module

from benchmarks.report import show

NAMES = [
    "call",
    "mcp",
    "rules",
    "hook",
    "simulation",
    "policy",
    "proof",
    "scanning",
    "tallies",
    "audit",
    "erasure",
    "mirror",
    "waiting",
    "neighbours",
    "pages",
    "growth",
    "crashes",
    "power",
    "postgres",
    "takeovers",
    "soak",
]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(NAMES)}")
parser.add_argument("--quick", action="store_true", help="small sizes, to check that they run")

if __name__ == "__main__":
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"there is no benchmark {unknown.pop()!r}; choose from {', '.join(NAMES)}")
    figures = []
    try:
        for name in options.names or NAMES:
            print(f"measuring {name}", file=sys.stderr)
            figures += import_module(f"benchmarks.{name}").measure(options.quick)
    finally:  # A failure or a Ctrl-C should not cost the figures of the last hour.
        show(figures)
