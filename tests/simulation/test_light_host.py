import subprocess
import sys

from tests.simulation.test_own_robot import STIFF

CONFIG = '[tasks.own]\nmjcf = "../arm.xml"\ntip_site = "tip"\njoints = ["a"]\n'
HOST = """
import asyncio, pathlib, sys
import broker.cli.main, broker.cli.server, broker.web.site
from tests.harness import local_host

async def main():
    async with local_host(pathlib.Path(sys.argv[1]), config=sys.argv[2]) as local:
        agent = await local.agent(tasks=["so101-reach", "own"])
        print(*(task["id"] for task in (await agent.result("tasks.discover"))["tasks"]))
        start = {"preparation": (await agent.prepared(duration_s=0.1))["preparation"], "runs": 1, "seed": 1}
        print((await agent.call("simulation.start", start, wait_s=60)).status)

asyncio.run(main())
print(sorted({"mujoco", "numpy", "matplotlib"} & set(sys.modules)))
"""


def test_a_host_loads_neither_mujoco_nor_numpy_even_to_simulate(tmp_path):
    (tmp_path / "arm.xml").write_text(STIFF)
    done = subprocess.run([sys.executable, "-c", HOST, tmp_path, CONFIG], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["so101-reach own", "succeeded", "[]"], done.stderr
