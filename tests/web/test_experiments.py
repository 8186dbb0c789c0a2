import html
import io
import re

from PIL import Image

from broker.client import result_of
from tests.harness import prepared
from tests.simulation.support import needs_renderer


def evidence_of(host, agent, sweep=None, **experiment):
    start = {
        "preparation": prepared(agent, duration_s=0.4, **experiment)["preparation"],
        "runs": 4,
        "seed": 3,
    }
    operation = agent.call("simulation.start", start | {"sweep": sweep}, wait=True)
    result_of(operation)
    (row,) = host.sql(f"FROM receipts WHERE operation_id = '{operation.operation_id}' AND kind = 'outcome'")
    return row["evidence"]["record_id"]


def test_a_comparison_lists_the_changes_that_ran(host, visit):
    agent = host.agent()
    a = evidence_of(host, agent, {"gain": [0.1], "payload_kg": [0, 0.1]}, controller={"gain": 0.2})
    b = evidence_of(host, agent, {"gain": [0.1], "mass_scale": [2]}, controller={"gain": 0.5})
    page = html.unescape(visit().get(f"/compare?a={a}&b={b}").text)
    changes = re.findall(
        r"<dt>([\w.]+)</dt><dd><code>(.*?)</code> to <code>(.*?)</code>", page.replace(", ", ",")
    )
    assert changes == [("mass_scale", "1", "2.0"), ("payload_kg", "[0.0,0.1]", "0.0")]


@needs_renderer
def test_any_failed_run_is_shown_with_its_draws_and_its_film(host, visit):
    owner, path = visit(), "/evidence/" + evidence_of(host, host.agent(), {"tolerance_m": [1, 0.0001]})
    assert re.search(r">sweep</span>\s*<span[^>]*>tolerance_m<", owner.get("/experiments").text)
    assert re.findall(r"run\?run=(\d+)", owner.get(f"{path}/failures").text) == ["1", "3"]
    page = owner.get(f"{path}/run?run=3").text
    assert re.search(r"<dt>mass_scale</dt><dd><code>[01]\.\d+<", page)
    with Image.open(io.BytesIO(owner.get(re.search(r"/evidence/[^\"]*film[^\"]*", page)[0]).content)) as film:
        assert film.n_frames == 11
    assert owner.get(f"{path}/run?run=4").status_code == 404
