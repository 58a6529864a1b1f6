"""Sources that `datasets` reads: folders, and a hub that runs here."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import datasets
import pytest

from longrein.types.errors import LongreinError
from tests.support.scripted_run import tasks_of
from tests.tasks.test_files import as_parquet

COMMIT = "a" * 40
CARD = """---
configs:
- config_name: main
  data_files: [{split: train, path: main/train-*}, {split: test, path: main/test-*}]
- config_name: hard
  data_files: [{split: train, path: hard/train-*}]
---
"""
FILES = {
    "README.md": CARD.encode(),
    "main/train-00000-of-00001.parquet": as_parquet([{"prompt": "main train"}]),
    "main/test-00000-of-00001.parquet": as_parquet([{"prompt": "main test"}]),
    "hard/train-00000-of-00001.parquet": as_parquet([{"prompt": "hard train"}]),
}
SHOW_PROMPTS = """
import json, sys
import datasets
from longrein import LongreinError
from longrein.data.rows import load_rows
datasets.config.USE_PARQUET_EXPORT = False  # It would ask a second host.
for source, split in json.loads(sys.argv[1]):
    try:
        print(*load_rows(source, split, lambda row, number: row["prompt"]))
    except LongreinError as error:
        print(error)
"""


class Hub(BaseHTTPRequestHandler):
    """The hub's routes for one dataset, someone/sums."""

    def do_GET(self):
        body = self.content(unquote(urlsplit(self.path).path))
        self.send_response(404 if body is None else 200)
        if body is None:
            self.send_header("X-Error-Code", "EntryNotFound" if "someone/sums" in self.path else "RepoNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body or b"")

    do_HEAD = do_GET

    def content(self, path):
        if path.startswith("/datasets/someone/sums/resolve/"):
            return FILES.get(path.split("/", 6)[6])
        if path.startswith("/api/datasets/someone/sums/tree/"):
            folder = "".join(f"{name}/" for name in path.split("/")[7:])
            names = {folder + name.removeprefix(folder).split("/")[0] for name in FILES if name.startswith(folder)}
            entries = [
                {"type": "file" if name in FILES else "directory", "path": name, "size": len(FILES.get(name, ""))}
                for name in sorted(names)
            ]
            return json.dumps([entry | {"oid": COMMIT} for entry in entries]).encode() if entries else None
        if path.startswith("/api/datasets/someone/sums"):
            return json.dumps({"id": "someone/sums", "sha": COMMIT}).encode()
        return None

    def log_message(self, *arguments):
        pass


def test_a_hub_name_gives_the_named_config_and_split(tmp_path):
    asked = [
        ("someone/sums:main", "test"),
        ("someone/sums:hard", None),
        ("someone/sums:main", None),
        ("someone/sums:main", "tset"),
        ("someone/sums", "train"),
        ("someone/absent", None),
    ]
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        env |= {"HF_HUB_DISABLE_TELEMETRY": "1"}
        command = [sys.executable, "-c", SHOW_PROMPTS, json.dumps(asked)]
        lines = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
        hub.shutdown()
    print(*lines, sep="\n")
    assert lines[:2] == ["main test", "hard train"]
    assert "Set `split` to one of test, train" in lines[2]
    assert "tset" in lines[3] and "train" in lines[3]
    assert "hard" in lines[4] and 'source = "someone/sums:CONFIG"' in lines[4]
    assert "neither a file here nor a dataset" in lines[5]


def test_a_folder_gives_the_files_of_a_split_and_their_text_stays_text(tmp_path):
    for name, prompt in (("train-0", "1.10"), ("train-1", "NA"), ("test", "007")):
        (tmp_path / f"{name}.csv").write_text(f"prompt\n{prompt}\n")
    assert [task.prompt for task in tasks_of(source=tmp_path, split="train")] == ["1.10", "NA"]
    with pytest.raises(LongreinError, match="Set `split` to one of test, train"):
        tasks_of(source=tmp_path)
    (tmp_path / "train-1.csv").write_text("prompt,image\n,x\n")
    with pytest.raises(LongreinError, match=r"train-1\.csv, line 2: prompt"):
        tasks_of(source=tmp_path, split="train")


def test_what_datasets_saves_gives_the_rows_that_it_was_made_from(tmp_path):
    rows = [{"prompt": "a", "info": {"n": 1, "mixed": "x"}}, {"prompt": "b", "info": {"mixed": [2]}}]
    dataset = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    datasets.DatasetDict(train=dataset, test=dataset.select([0])).save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "rows.parquet")
    sources = [{"source": tmp_path / "saved", "split": "train"}, {"source": tmp_path / "saved/train"}]
    for source in [*sources, {"source": tmp_path / "rows.parquet"}]:
        assert [{"prompt": task.prompt, **task.metadata} for task in tasks_of(**source)] == rows
