"""Where a run's copies of the weights go."""

import tempfile
from types import SimpleNamespace

import psutil
import pytest

from longrein.runtime.run_folder import RunFolder
from longrein.types.errors import LongreinError


@pytest.mark.parametrize(
    ("file_system", "named", "expected"),
    [("ext4", None, "home"), ("nfs4", None, "temp"), ("fuse.gcsfuse", None, "temp"), ("ext4", "fast", "fast")],
)
def test_copies_are_on_a_local_disk_and_go_with_the_run(tmp_path, monkeypatch, file_system, named, expected):
    for name in ("home", "temp", "fast"):
        (tmp_path / name).mkdir()
    mounts = {"/": "xfs", str(tmp_path / "home"): file_system, str(tmp_path / "home-2"): "lustre"}
    table = [SimpleNamespace(mountpoint=place, fstype=kind) for place, kind in mounts.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda **_: table)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temp"))
    monkeypatch.setenv("LONGREIN_SCRATCH", str(tmp_path / named) if named else "")
    run = RunFolder(tmp_path / "home/run")
    with run.locked():
        run.policy().scratch.mkdir(exist_ok=True)
        copy = run.policy().scratch.resolve() / "weights"
        copy.touch()
        assert copy.is_relative_to(tmp_path / expected)
    assert not copy.exists()


def test_a_named_folder_that_does_not_exist_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("LONGREIN_SCRATCH", str(tmp_path / "absent"))
    with pytest.raises(LongreinError, match=r"LONGREIN_SCRATCH names .*absent"), RunFolder(tmp_path / "run").locked():
        pass
