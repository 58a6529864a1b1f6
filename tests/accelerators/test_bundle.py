"""`make test-gpu` and `make bench-gpu`, from the bundle alone, on a stand-in for a stock GPU image with no network."""

import asyncio
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import rattler

from tests.support.commands import REPOSITORY
from tests.support.materials import cached

pytestmark = pytest.mark.real(area="accelerators")

STOCK_IMAGE = ["torch==2.11.0", "transformers==5.17.0"]
UV = str(Path(sys.executable).with_name("uv"))


@pytest.fixture(scope="module")
def stock_python():
    """Python 3.12 with PyPI's CUDA build of torch, transformers and what those require. It has not even pip."""

    async def install_python(prefix):
        packages = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], ["python=3.12"], virtual_packages=packages)
        await rattler.install(records, prefix, show_progress=False)

    def build(folder):
        asyncio.run(install_python(folder / "python"))
        subprocess.run([UV, "venv", "--quiet", "--python", folder / "python/bin/python", folder / "venv"], check=True)
        install = [UV, "pip", "install", "--quiet", "--python", folder / "venv"]
        subprocess.run([*install, *STOCK_IMAGE], check=True)

    return cached("stock-gpu-image", STOCK_IMAGE, build) / "venv/bin/python"


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy of the working tree with a bundle, and no .venv."""
    folder = tmp_path_factory.mktemp("host")
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=REPOSITORY, text=True).split("\0"):
        if (REPOSITORY / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, folder / name)
    subprocess.run([REPOSITORY / "scripts/gpu-bundle", folder / ".whl", "3.12"], check=True)
    return folder


@pytest.fixture
def make(stock_python, checkout, offline, tmp_path):
    """Runs make on the host, in an environment that has nothing of this one's."""
    offline()

    def run(*arguments, **variables):
        kept = {name: os.environ[name] for name in ["PYTEST_XDIST_AUTO_NUM_WORKERS"] if name in os.environ}
        env = {"PATH": f"{stock_python.parent}:/usr/bin:/bin", "HOME": str(tmp_path), **kept, **variables}
        return subprocess.run(
            ["make", *arguments], cwd=checkout, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )

    return run


def test_the_bundle_is_under_50_mb_and_with_the_checkout_under_64_mib(checkout):
    def size(files):
        return sum(path.stat().st_size for path in files if path.is_file())

    assert size((checkout / ".whl").iterdir()) < 50e6
    assert size(checkout.rglob("*")) < 64 * 2**20


def test_every_gpu_test_runs_from_the_bundle(make):
    listed = [sys.executable, "-m", "pytest", "-m", "gpu", "--collect-only", "--quiet"]
    wanted = re.findall(r"^tests/\S+::.*", subprocess.check_output(listed, cwd=REPOSITORY, text=True), re.MULTILINE)
    done = make("test-gpu", "GPU_SECONDS=3000", PYTEST_ADDOPTS="--without-gpu")
    print(done.stdout)
    assert done.returncode == 0
    assert wanted and set(wanted) == set(re.findall(r"^PASSED (.*)", done.stdout, re.MULTILINE))


def test_without_a_gpu_the_gpu_tests_fail(make):
    done = make("test-gpu", PYTEST_ADDOPTS="--exitfirst", CUDA_VISIBLE_DEVICES="")
    assert done.returncode != 0 and "torch sees no GPU" in done.stdout


def test_the_benchmark_runs_from_the_bundle(make):
    done = make("bench-gpu", THROUGHPUT_ROUNDS="1")
    assert done.returncode == 0, done.stdout
    for name in ("fsdp", "megatron", "transformers"):
        assert re.search(rf"{name}: [\d,]+ tokens a second", done.stdout), done.stdout
