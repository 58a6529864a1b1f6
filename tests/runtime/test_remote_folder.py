"""A node's copy of a folder in storage, which has only the files that were asked for."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy

from longrein.runtime import storage
from longrein.runtime.checksums import seal
from longrein.runtime.remote_folder import RemoteFolder
from longrein.types.errors import LongreinError

VALUES = np.arange(1, 100_001, dtype=np.float32)


@pytest.fixture
def remote(tmp_path):
    stored = tmp_path / "stored"
    (stored / "policy").mkdir(parents=True)
    (stored / "learner.json").write_text("{}")
    for name in "ab":
        safetensors.numpy.save_file({name: VALUES}, stored / f"policy/{name}.safetensors")
    return RemoteFolder(url=f"file://{stored}", checksums=seal(stored), fix="Mend it.")


def test_only_the_files_that_are_asked_for_are_downloaded_and_each_once(remote, tmp_path, monkeypatch):
    downloaded = []
    download = storage.download
    monkeypatch.setattr(storage, "download", lambda url, path: downloaded.append(path.name) or download(url, path))
    copy = tmp_path / "node/copy"

    def resume(_):
        remote.outline(copy)
        remote.fetch(copy, [copy / "policy/a.safetensors", copy / "learner.json"])
        return safetensors.numpy.load_file(copy / "policy/a.safetensors")["a"]

    with ThreadPoolExecutor(4) as ranks:
        assert all((values == VALUES).all() for values in ranks.map(resume, range(4)))
    assert downloaded == ["learner.json", "a.safetensors"]
    with safetensors.safe_open(copy / "policy/b.safetensors", "numpy") as outline:
        assert outline.get_slice("b").get_shape() == [len(VALUES)]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"x"), "does not match its checksum"),
        (lambda path: path.write_bytes(path.read_bytes()[:20]), "header is cut short"),
        (lambda path: path.unlink(), "No such file"),
    ],
)
def test_a_damaged_file_is_named(remote, tmp_path, damage, words):
    damage(tmp_path / "stored/policy/a.safetensors")
    copy = tmp_path / "node/copy"
    with pytest.raises(LongreinError, match=rf"stored/policy/a\.safetensors: .*{words}.* Mend it\."):
        remote.outline(copy)
        remote.fetch(copy, [copy / "policy/a.safetensors"])
