"""Half an hour of the real loop. SOAK_MINUTES in the environment makes it longer."""

import os
import time
from contextlib import suppress
from itertools import chain
from statistics import median

import psutil
import pytest

from tests.support.commands import in_background, longrein, read_lines
from tests.support.witnessed_run import witness, write_config

SECONDS = 60 * float(os.environ.get("SOAK_MINUTES", 30))
KEEP_GB = 0.002


def size_of(*folders):
    total = 0
    for parent, _, names in chain(*map(os.walk, folders)):  # Unlike rglob, it passes over a folder that has just gone.
        for name in names:
            with suppress(FileNotFoundError):
                total += os.lstat(f"{parent}/{name}").st_size
    return total


@pytest.mark.real(area="faults")
@pytest.mark.timeout(SECONDS + 900)
def test_memory_files_and_disk_stay_flat(tiny_model, tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    command = ["train", write_config(tmp_path, tiny_model, run := tmp_path / "run", 1), f"gateway.keep_gb={KEEP_GB}"]
    with witness(tmp_path), in_background(*command, log=tmp_path / "log", env={"TMPDIR": str(temporary)}) as training:
        training.wait_for(r"step +10/")
        processes = {"controller": psutil.Process(training.process.pid)}
        for child in processes["controller"].children():
            with suppress(psutil.Error):
                processes |= {
                    kind: child for kind in ("engine", "trainer") if f"longrein.{kind}" in str(child.cmdline())
                }
        samples = []
        deadline = time.monotonic() + SECONDS
        while time.monotonic() < deadline:
            time.sleep(5)
            sample = {f"{kind} MB": process.memory_info().rss / 1e6 for kind, process in processes.items()}
            sample |= {f"{kind} files": process.num_fds() for kind, process in processes.items()}
            sample |= {f"{kind} threads": process.num_threads() for kind, process in processes.items()}
            sample |= {"temporary folders": len(list(temporary.iterdir()))}
            sample |= {"episodes and logs MB": size_of(run / "trajectories", run / "logs") / 1e6}
            samples.append(sample | {"weights and checkpoints MB": size_of(run / "weights", run / "checkpoints") / 1e6})
        longrein("stop", run)
    lines = read_lines(run / "metrics.jsonl")
    third = len(samples) // 3
    middle, last = (
        {key: median(s[key] for s in part) for key in samples[0]} for part in (samples[third:-third], samples[-third:])
    )
    print(len(lines), "steps", *(f"{key}: {middle[key]:.1f} to {last[key]:.1f}" for key in last), sep="\n")
    assert len(processes) == 3 and not any(line["train/faults"] for line in lines)
    for key in last:
        assert last[key] <= middle[key] * 1.03 + (0.5 if key.endswith("MB") else 5), key
    assert last["episodes and logs MB"] <= KEEP_GB * 1000 + 4.2  # SQLite's write-ahead log is beside the bound.
    assert len(list((run / "checkpoints").iterdir())) == 3
    assert len(list((run / "weights/policy").glob("*.safetensors"))) <= 3
