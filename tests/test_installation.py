"""The wheel holds all that the program reads, and works away from the checkout."""

import os
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest

CHECKOUT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The wheel, unpacked: for pure Python, that is an installation without its dependencies."""
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
    subprocess.run(build, cwd=CHECKOUT, check=True, capture_output=True)
    with ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def files(folder):
    found = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {path for path in found if not any(part.startswith((".", "__pycache__")) for part in path.parts)}


@pytest.mark.parametrize("name", ["policies", "schemas", "docs"])
def test_the_wheel_holds_the_shipped_folders(site, name):
    assert files(site / "broker" / "_shipped" / name) == files(CHECKOUT / name) != set()


def test_the_wheel_holds_the_models_and_templates_and_no_tests(site):
    packaged = files(site / "broker")
    assert files(CHECKOUT / "broker") <= packaged
    assert {".xml", ".html", ".typed"} <= {path.suffix for path in packaged}
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["broker"]


def test_the_demo_runs_from_the_wheel_outside_the_checkout(site, tmp_path):
    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site)}
        done = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    assert run("-c", "import broker.shipped as s; print(s.POLICIES)").startswith(str(site))
    printed = run("-m", "broker", "demo", "--root", tmp_path / "demo")
    story = [
        "3 of 3 guarantees proved",
        "11 calls left",
        "limit-simulation-runs",
        "100/100",
        "of 100 runs reached",
        "that would make 150 runs in 24 hours",
        "verified",
        "Try next",
    ]
    places = [printed.index(part) for part in story]
    assert places == sorted(places)
    assert f"The workspace is {(tmp_path / 'demo').resolve()}" in printed
    assert "brk_" not in printed
    assert not (tmp_path / "demo" / "host.json").exists()
