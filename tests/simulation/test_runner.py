import asyncio
import errno
import hashlib
import math
import os
import signal
import subprocess
import sys
import time

import duckdb
import msgspec
import numpy as np
import pandas as pd
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from broker.simulation import intervals
from broker.simulation.experiment import SCORING, SimulationError
from broker.simulation.folder import Folder
from broker.simulation.replay import replay_runs
from broker.simulation.robot import Network
from broker.simulation.runner import Runner
from broker.simulation.scheduling import cut, missing
from broker.simulation.summary import FIGURES, worst_of
from tests.simulation.support import job, network, start, tasks

pytestmark = pytest.mark.anyio

SHORT = {"duration_s": 0.1}


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def runner(anyio_backend):
    runner = Runner(workers=2)
    yield runner
    await runner.close()


def digest_of(wanted):
    runs = replay_runs(tasks()[wanted.experiment.task], wanted, range(wanted.runs)).runs
    return hashlib.sha256(msgspec.json.Encoder().encode_lines(runs)).hexdigest()


async def under_way(runner, wanted, folder, **options):
    begun = asyncio.Event()
    running = start(runner, wanted, folder, progress=lambda _: begun.set(), **options)
    await begun.wait()
    return running


async def assert_idle(pids):
    def used_s():
        return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)

    before = used_s()
    await asyncio.sleep(0.3)
    assert used_s() - before < 0.1


async def test_the_evidence_agrees_with_its_private_artifacts(runner, tmp_path):
    folder, wanted = tmp_path / "new/op", job(24, duration_s=1, sweep={"goal_x": [0.25, 0.9]})
    evidence = await start(runner, wanted, folder)
    assert (
        evidence.digest
        == digest_of(wanted)
        == hashlib.sha256((folder / "runs.jsonl").read_bytes()).hexdigest()
    )
    for file in evidence.files:
        data = (folder / file.name).read_bytes()
        assert (file.sha256, file.bytes) == (hashlib.sha256(data).hexdigest(), len(data))
    assert not any(path.stat().st_mode & 0o077 for path in tmp_path.rglob("*"))
    runs = pd.read_csv(folder / "runs.csv")
    assert evidence.final_error_m.p90 == pytest.approx(runs.final_error_m.quantile(0.9), abs=1e-6)
    assert [worst.run_index for worst in evidence.worst] == list(runs.nlargest(5, "final_error_m").run_index)
    query = "SELECT swept_goal_x, count(*), count_if(success) FROM read_csv(?) GROUP BY 1 ORDER BY 1"
    cells = duckdb.execute(query, [str(folder / "runs.csv")]).fetchall()
    assert cells == [(cell.swept["goal_x"], cell.runs, cell.successes) for cell in evidence.cells]
    assert cells[0][2] > cells[1][2] == 0
    ends = pd.read_csv(folder / "trajectories.csv").groupby("run_index").last()
    assert list(ends.index) == evidence.trajectory_runs
    assert list(ends.error_m) == pytest.approx(list(runs.final_error_m[ends.index]), abs=1e-6)
    assert await start(runner, wanted, folder) == evidence
    with pytest.raises(SimulationError, match="another job"):
        await start(runner, job(24), folder)


async def test_a_cancelled_job_resumes_to_the_same_files(runner, tmp_path):
    wanted, seen = job(2000, **SHORT), []
    running = await under_way(runner, wanted, tmp_path / "a")
    running.cancel()
    await asyncio.wait([running])
    kept = sum(map(len, Folder(tmp_path / "a").finished()))
    resumed = await start(runner, wanted, tmp_path / "a", progress=seen.append)
    assert 0 < kept == seen[0] < seen[-1] == 2000
    assert resumed == await start(runner, wanted, tmp_path / "b")


async def test_a_stop_ends_the_work_and_keeps_what_finished(runner, tmp_path):
    stop = asyncio.Event()
    running = await under_way(runner, job(1_000_000, **SHORT), tmp_path / "a", stop=stop)
    stop.set()
    evidence = await running
    assert 0 < evidence.runs == len(pd.read_csv(tmp_path / "a/runs.csv")) < 10_000
    await assert_idle(runner.pids)
    nothing = await start(runner, job(10), tmp_path / "b", stop=stop)
    assert (nothing.runs, nothing.success_rate, nothing.worst) == (0, None, [])


async def test_runs_are_written_as_they_finish_so_that_a_stop_finds_little_to_do(runner, tmp_path):
    stop, lines = asyncio.Event(), tmp_path / "runs.jsonl.partial"
    running = start(runner, job(1_000_000, **SHORT), tmp_path, stop=stop)
    while not (lines.exists() and (early := lines.read_bytes()).count(b"\n") > 256):
        await asyncio.sleep(0.02)
    stop.set()
    evidence, written = await running, (tmp_path / "runs.jsonl").read_bytes()
    assert written.startswith(early)
    assert evidence.digest == hashlib.sha256(written).hexdigest()
    indexes = [index for span in Folder(tmp_path).finished() for index in span]
    assert [msgspec.json.decode(line)["run_index"] for line in written.splitlines()] == indexes
    assert not list(tmp_path.glob("*.partial"))


async def test_runs_with_gaps_between_them_are_joined_in_order(runner, tmp_path):
    spans = [range(2, 5), range(9, 20), range(30, 31)]
    await start(runner, job(40, **SHORT), tmp_path, only=spans)
    assert list(pd.read_csv(tmp_path / "runs.csv").run_index) == [i for span in spans for i in span]


async def test_a_stop_does_not_wait_for_a_long_chunk(runner, tmp_path):
    stop = asyncio.Event()
    running = start(runner, job(8, duration_s=60), tmp_path, stop=stop)
    await asyncio.sleep(0.2)
    stop.set()
    assert (await running).runs == 0


async def test_dead_workers_are_replaced(runner, tmp_path):
    wanted = job(1500, **SHORT)
    running = await under_way(runner, wanted, tmp_path)
    for pid in runner.pids:
        os.kill(pid, signal.SIGKILL)
    assert (await running).digest == digest_of(wanted)


async def test_a_chunk_that_keeps_killing_workers_fails_its_job(tmp_path):
    runner = Runner(workers=1)
    running = start(runner, job(8), tmp_path)
    while not running.done():
        for pid in runner.pids:
            os.kill(pid, signal.SIGKILL)
        await asyncio.sleep(0.05)
    await runner.close()
    with pytest.raises(SimulationError, match="died 3 times"):
        await running


async def test_a_small_job_does_not_wait_behind_large_ones(runner, tmp_path):
    stop = asyncio.Event()
    large = [start(runner, job(100_000, **SHORT), tmp_path / str(i), stop=stop) for i in range(8)]
    await asyncio.sleep(0.2)
    assert (await start(runner, job(10, **SHORT), tmp_path / "small", client="b")).runs == 10
    stop.set()
    assert sum(evidence.runs for evidence in await asyncio.gather(*large)) < 100_000


async def test_a_full_disk_is_an_oserror_and_the_job_resumes(runner, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    wanted = job(1500, **SHORT)
    running = await under_way(runner, wanted, tmp_path)
    with monkeypatch.context() as disk:
        disk.setattr(os, "fsync", full)
        with pytest.raises(OSError, match="No space"):
            await running
    assert (await start(runner, wanted, tmp_path)).digest == digest_of(wanted)


async def test_results_are_compared_run_for_run(runner, tmp_path):
    jobs = {"a": job(20, duration_s=0.7), "b": job(16, duration_s=0.7, controller={"gain": 0.01})}
    jobs["c"] = job(4, seed=8, **SHORT)
    for name, wanted in jobs.items():
        await start(runner, wanted, tmp_path / name)
    found = await runner.compare(tmp_path / "a", tmp_path / "b")
    assert (found.pairs, found.better, found.success_rate_b) == (16, "a", 0)
    assert found.p_value == pytest.approx(2 * 0.5**found.only_a_succeeded, rel=1e-4)
    assert found.success_interval.high < 0 < found.final_error_m.interval.low
    with pytest.raises(SimulationError, match="different seeds"):
        await runner.compare(tmp_path / "a", tmp_path / "c")


async def test_workers_start_on_first_use_and_leave_when_idle(tmp_path):
    runner = Runner(workers=1, idle_s=0.05)
    assert not runner.pids
    running = start(runner, job(1, **SHORT), tmp_path)
    while len(pids := runner.pids) < 2:
        await asyncio.sleep(0.01)
    await running
    while any(map(psutil.pid_exists, pids)):
        await asyncio.sleep(0.05)
    await runner.close()


HOST = """
import asyncio, pathlib, sys
from broker.simulation.runner import Runner
from tests.simulation.support import job, start
async def main():
    runner = Runner(workers=1)
    report = lambda _: print(*runner.pids, flush=True)
    await start(runner, job(50_000, duration_s=0.1), pathlib.Path(sys.argv[1]), progress=report)
asyncio.run(main())
"""


def test_no_worker_outlives_a_killed_host(tmp_path):
    def running(worker):
        try:
            return worker.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    with subprocess.Popen([sys.executable, "-c", HOST, tmp_path], stdout=subprocess.PIPE) as host:
        workers = [psutil.Process(int(pid)) for pid in host.stdout.readline().split()]
        host.kill()
    assert len(workers) == 2
    deadline = time.monotonic() + 20
    while any(map(running, workers)):
        assert time.monotonic() < deadline
        time.sleep(0.02)


async def test_a_job_that_an_upgrade_interrupts_is_run_again_under_one_scoring(runner, tmp_path):
    waypoints = {"controller": {"joint_waypoints": [{"time_s": 0.1, "qpos": [0] * 6}]}, **SHORT}
    old = await start(runner, job(4, scoring=1, **waypoints), tmp_path)
    new = await start(runner, job(4, **waypoints), tmp_path)
    assert old.digest != new.digest == digest_of(job(4, **waypoints))
    assert new.versions["engine"] == str(SCORING)


async def test_a_cluster_gives_the_same_digest_survives_a_lost_worker_and_stops(tmp_path, monkeypatch):
    import distributed

    onnx = network(np.random.default_rng(0).normal(size=(25, 6)), "Tanh").SerializeToString()
    monkeypatch.setitem(
        tasks()["so101-reach"].networks, "net", Network(onnx=onnx, digest="0", inputs=25, outputs=6)
    )
    learned = job(40, controller={"learned": "net"}, **SHORT)

    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    async with distributed.LocalCluster(asynchronous=True, local_directory=tmp_path, **settings) as cluster:
        runner, wanted, stop = (
            Runner(scheduler=cluster.scheduler_address),
            job(1500, **SHORT),
            asyncio.Event(),
        )
        try:
            running = await under_way(runner, wanted, tmp_path / "a")
            os.kill(cluster.workers[0].pid, signal.SIGKILL)
            assert (await running).digest == digest_of(wanted)
            assert (await start(runner, learned, tmp_path / "learned")).digest == digest_of(learned)

            running = start(runner, job(64, duration_s=60), tmp_path / "b", stop=stop)
            await asyncio.sleep(0.3)
            stop.set()
            assert (await running).runs == 0
            await assert_idle([cluster.workers[1].pid])
        finally:
            await runner.close()


@given(st.integers(1, 3000), st.sets(st.integers(0, 29)), st.integers(1, 64))
def test_chunks_cover_exactly_the_unfinished_runs(runs, done, slots):
    finished = [span for i in sorted(done) if (span := range(runs)[100 * i : 100 * i + 100])]
    chunks = list(cut(missing([range(runs)], finished), 400, slots))
    assert sorted(index for span in chunks + finished for index in span) == list(range(runs))
    assert finished or runs < 256 or len(chunks) >= slots * 0.8


@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from([math.nan, 0, 1e-18, 0.5, 1, 7, 1e9]))))
def test_the_worst_runs_are_the_gravest_then_the_farthest_then_the_first(runs):
    figures = np.array([(i, 0, *run, 0, 0, 0, 0, 0) for i, run in enumerate(runs)], FIGURES)
    expected = sorted(range(len(runs)), key=lambda i: (-runs[i][0], -np.nan_to_num(runs[i][1]), i))
    assert worst_of(figures)["run_index"].tolist() == expected[:5]


def test_intervals_and_tests_give_known_values():
    assert msgspec.structs.astuple(intervals.wilson(81, 263)) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert intervals.mcnemar(2, 10) == pytest.approx(2 * (1 + 12 + 66) / 2**12, rel=1e-5)
    assert intervals.mcnemar(0, 0) == 1
    assert intervals.mean_interval(0, 11**0.5, 11).high == pytest.approx(2.228, abs=1e-3)
