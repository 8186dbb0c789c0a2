import pytest

from broker.review.proof.solver import Solver


@pytest.fixture(scope="module")
def one_solver():
    """Starting the solver's process takes longer than most tests, so a module's tests share one."""
    with pytest.MonkeyPatch.context() as patch, Solver()._start() as process:
        patch.setattr(Solver, "_start", lambda _: process)
        patch.setattr(Solver, "close", lambda _: None)
        yield
