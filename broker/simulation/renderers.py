"""Which OpenGL can draw without a screen. MuJoCo must be told before it is imported."""

import os
import sys
from ctypes.util import find_library

from broker.simulation.experiment import SimulationError

ADVICE = "install OSMesa: `apt install libosmesa6`, or `dnf install mesa-libOSMesa`"


def find_renderer() -> str:
    """A value for `MUJOCO_GL`. The user's own comes first."""
    if (chosen := os.environ.get("MUJOCO_GL", "").lower()) in ("osmesa", "egl", "glfw", "cgl"):
        return chosen
    if sys.platform == "darwin":
        return "cgl"
    for library in ("OSMesa", "EGL"):
        if find_library(library):
            return library.lower()
    raise SimulationError("no_renderer", "a film needs a renderer, and this machine has none", ADVICE)
