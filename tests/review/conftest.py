import pytest

from broker.review.proof.solver import Solver


@pytest.fixture(scope="module")
def solver_process():
    with Solver()._start() as process:
        yield process


@pytest.fixture(scope="class")
def one_solver(solver_process):
    """Starting the solver's process takes longer than most tests, so a module's tests share one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Solver, "_start", lambda _: solver_process)
        patch.setattr(Solver, "close", lambda _: None)
        yield
