"""All that a digest depends on, besides the job."""

import platform
import sys
from importlib import metadata

from broker.simulation.results import Environment

ENGINE = "1"
"""Raise this with any change to draws, controllers or judging that alters a run: replay then says so."""


def environment() -> Environment:
    versions = {"mujoco": _version("mujoco"), "numpy": _version("numpy"), "engine": ENGINE}
    return Environment(versions, f"{sys.platform}-{platform.machine()}")


def _version(library: str) -> str:
    """The version that this process has loaded, or else the one that a worker would."""
    return getattr(sys.modules.get(library), "__version__", None) or metadata.version(library)
