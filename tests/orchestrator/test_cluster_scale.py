"""What each node of a real Ray cluster is sent and downloads."""

import json
import os
import shutil
import sys

import pytest

from tests.support.cluster import ADDRESSES, HUB_PORT, ray_cluster

pytestmark = pytest.mark.real(area="cluster")
CONTROLLER = [sys.executable, "-m", "tests.support.cluster_controller"]
STEP_BYTES = 3 * 2**30


def seen_by(controller):
    assert controller.process.wait(300) == 0, controller.log.read_text()
    return json.loads(controller.log.read_text().partition("Seen:")[2].splitlines()[0])


def size_of(paths):
    return sum(path.stat().st_size for path in paths)


def test_a_step_of_3_gib_trains_on_two_nodes_that_each_get_half(tmp_path, monkeypatch):
    """This takes about 9 GB of memory, and 7 GB of disk."""
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    with (
        ray_cluster([["--num-cpus=4"], ["--num-cpus=4"]]) as nodes,
        nodes[0].start(*CONTROLLER, "large_step", tmp_path, STEP_BYTES, log=tmp_path / "log") as controller,
    ):
        controller.wait_for("The step is trained", 800)
        sizes = [size_of(node.folder.glob("longrein-*/.scratch/local/shares/*/*.sqlite")) for node in nodes]
        ranks = [rank for node in nodes for rank in node.processes("-m longrein.trainer")]
        priorities = [rank.nice() - os.nice(0) for rank in ranks]
        threads = [rank.environ()["OMP_NUM_THREADS"] for rank in ranks]
        (tmp_path / "go-on").touch()
        seen = seen_by(controller)
    shutil.rmtree(tmp_path / "run/trajectories")
    print(sizes, seen)

    assert sum(sizes) >= STEP_BYTES and max(sizes) < 0.55 * sum(sizes)
    assert (priorities, threads) == ([0, 0], ["2", "2"])
    metrics = seen["metrics"]
    assert (metrics["train/episodes"], metrics["train/updates"]) == (seen["episodes"], 1)
    assert metrics["train/sampled_tokens"] == (seen["episodes"] - 4) * 16 * 666 + 4 * 2 * 100
    assert metrics["train/grad_norm"] > 0 and metrics["experts/rerouted_share"] > 0.5
    first, trained, resumed = seen["checksums"]
    assert first != trained == resumed


def test_each_node_downloads_once_with_progress_and_a_time_out(tiny_model, tmp_path):
    for name in ("served", "differing", "other"):
        shutil.copytree(tiny_model, tmp_path / name)
    (tmp_path / "served/model.safetensors").write_bytes(bytes(25_000_000))
    (tmp_path / "other/model.safetensors").write_bytes(b"other weights")
    env = {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": f"http://{ADDRESSES[0]}:{HUB_PORT}", "NO_PROXY": "*", "no_proxy": "*"}
    with ray_cluster([["--num-cpus=2"], ["--num-cpus=2"]], env, own_caches=True) as (head, other):
        other.call("mount", "--bind", tmp_path / "other", tmp_path / "differing")
        with head.start(*CONTROLLER, "downloads", tmp_path, log=tmp_path / "log") as controller:
            seen = seen_by(controller)
    print(seen)

    assert seen["fetched"].count("model.safetensors") == len(set(seen["folders"])) == 2
    for address in ADDRESSES:
        assert any(line.startswith(f"On {address}: Downloading someone/tiny: 10 of 25 MB") for line in seen["log"])
    assert "have different weights for" in seen["differing"]
    assert f"{ADDRESSES[0]} has not fetched someone/tiny in 2 s. Raise cluster.download_timeout" in seen["late"]
