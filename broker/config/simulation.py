"""`[tasks]`, `[controllers]` and `[simulation]`."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, StrictBool, StrictInt, model_validator

from broker.config.models import StrictModel


class OwnTask(StrictModel):
    mjcf: Path
    """The robot's model, absolute or from the workspace."""
    tip_site: str
    """The site that is steered. Without an `object`, it must reach the goal."""
    joints: list[str]
    """The hinges and slides to drive, each with a position servo."""
    start: list[float] | None = None
    """The joints' start positions."""
    object: Annotated[str, Field(min_length=1)] | None = None
    """A body with a free joint, which the arm may touch, and which must end at the goal."""
    released: StrictBool = False
    """The object must also be at rest, and clear of the arm."""
    sha256: str | None = None
    """The model's digest. If given, a changed model stops the host."""
    description: str = ""

    @model_validator(mode="after")
    def _releases_an_object(self) -> Self:
        if self.released and not self.object:
            raise ValueError("`released` needs an `object`")
        return self


class OwnController(StrictModel):
    onnx: Path
    """The network, absolute or from the workspace. Needs the `learned` extra."""
    sha256: str | None = None
    """The file's digest. If given, a changed file stops the host."""


class SimulationSettings(StrictModel):
    workers: Annotated[StrictInt, Field(ge=1, le=1024)] | None = None
    """Worker processes. Default: one for each core."""
    scheduler: str | None = None
    """A Dask scheduler's address. Needs the `cluster` extra."""
