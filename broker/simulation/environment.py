"""All that a digest depends on, besides the job."""

import platform
import sys
from importlib import metadata

from broker.simulation.experiment import Job
from broker.simulation.results import Environment


def environment(job: Job) -> Environment:
    versions = {"mujoco": _version("mujoco"), "numpy": _version("numpy"), "engine": str(job.scoring)}
    if job.controller_digest:
        versions["onnxruntime"] = _version("onnxruntime")
    return Environment(versions, f"{sys.platform}-{platform.machine()}")


def _version(library: str) -> str:
    """The version that this process has loaded, or else the one that a worker would."""
    try:
        return getattr(sys.modules.get(library), "__version__", None) or metadata.version(library)
    except metadata.PackageNotFoundError:
        return "none"
