"""One run, watched by real Prometheus, Jaeger, RL-Insight and wandb at once, with loopback alone."""

import asyncio
import json
import os
import re
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from contextlib import ExitStack, suppress

import pytest
from playwright.sync_api import sync_playwright

from longrein.sandboxes.bundles import Bundle
from longrein.trajectories.reader import Trajectories
from tests.support.collector import collector
from tests.support.commands import REPOSITORY, in_background, longrein, read_lines
from tests.support.materials import wheel
from tests.support.watched_run import with_gpus, write_config

pytestmark = pytest.mark.real(area="telemetry")
MONITORING = REPOSITORY / "examples/monitoring"
PROGRAMS = Bundle(conda=("jaeger-all-in-one", "docker-compose"))
PROMETHEUS = "http://127.0.0.1:9090"
JAEGER = "http://127.0.0.1:16686"
INSIGHT = "http://127.0.0.1:18080"
INSIGHT_SERVER = """
import sys, uvicorn
from omegaconf import OmegaConf
from rl_insight.server.http_api import create_app
settings = {"server": {"runtime_dir": sys.argv[1]}, "otel": {"otel_port": sys.argv[2]}, "grafana": {"port": 3000}}
uvicorn.run(create_app(OmegaConf.create(settings | {"prometheus": {"prometheus_port": 9090}})), port=18080)
"""


@pytest.fixture(scope="module")
def programs():
    asyncio.run(PROGRAMS.build())
    return PROGRAMS.folder / "bin"


def get(url, **query):
    return json.load(urllib.request.urlopen(f"{url}?{urllib.parse.urlencode(query)}"))["data"]


def eventually(ask):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        with suppress(OSError):
            if answer := ask():
                return answer
        time.sleep(0.5)
    return ask()


def series(query):
    return get(f"{PROMETHEUS}/api/v1/query", query=query)["result"]


def start_prometheus(stack, folder, config):
    flags = [f"--config.file={config}", f"--storage.tsdb.path={folder}/tsdb", "--web.listen-address=127.0.0.1:9090"]
    stack.enter_context(in_background(*flags, program="prometheus", log=folder / "prometheus.log")).wait_for("is ready")


def start_paused(stack, folder, model, *flags, env):
    training = stack.enter_context(
        in_background("train", write_config(folder, model), *flags, log=folder / "log", env=env)
    )
    training.wait_for(r"step +3/")
    longrein("pause", folder / "watched")
    return training


def scored(run):
    with Trajectories.in_folder(run / "trajectories") as stored:
        return [episode for episode in stored.episodes() if episode.status == "finished"]


def test_prometheus_answers_every_query_of_the_dashboard(tiny_model, tmp_path, offline):
    offline()
    dashboard = json.loads((MONITORING / "dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ())]
    with ExitStack() as stack:
        start_prometheus(stack, tmp_path, MONITORING / "prometheus.yml")
        start_paused(stack, tmp_path, tiny_model, "telemetry.port=9464", env=with_gpus(tmp_path))
        assert eventually(lambda: series("longrein_paused == 1"))
        metric, label = re.fullmatch(
            r"label_values\((.*), (.*)\)", dashboard["templating"]["list"][1]["query"]
        ).groups()
        assert get(f"{PROMETHEUS}/api/v1/label/{label}/values", **{"match[]": metric}) == ["watched"]
        assert len(queries) > 30 and [query for query in queries if not series(query.replace("$run", "watched"))] == []
        [reward] = series("longrein_train_reward")
        assert float(reward["value"][1]) == read_lines(tmp_path / "watched/metrics.jsonl")[-1]["train/reward"]


def test_jaeger_shows_an_episode_as_one_connected_trace(tiny_model, tmp_path, programs, offline):
    """conda-forge's Jaeger is from before OTLP, so the spans reach it through a bridge to its Zipkin port."""
    offline()
    with ExitStack() as stack:
        flag = "--collector.zipkin.host-port=127.0.0.1:9411"
        program = programs / "jaeger-all-in-one"
        stack.enter_context(in_background(flag, program=program, log=tmp_path / "jaeger.log")).wait_for('"ready"')
        bridge = stack.enter_context(collector(zipkin="http://127.0.0.1:9411"))
        longrein("train", write_config(tmp_path, tiny_model), "steps=2", f"telemetry.otlp={bridge.url}")
        episode = scored(tmp_path / "watched")[-1]
        [trace] = eventually(lambda: get(f"{JAEGER}/api/traces/{episode.id}"))
        parents = [reference["spanID"] for span in trace["spans"] for reference in span["references"]]
        assert len(parents) == len(trace["spans"]) - 1 == 11 and set(parents) <= {s["spanID"] for s in trace["spans"]}
        assert not any("invalid parent" in warning for span in trace["spans"] for warning in span["warnings"] or ())
        services = {process["serviceName"] for process in trace["processes"].values()}
        assert services == {f"longrein-{name}" for name in ("controller", "worker", "gateway", "harness")}
        tags = json.dumps({"longrein.run": "watched", "error.type": "verifier"})
        assert len(get(f"{JAEGER}/api/traces", service="longrein-controller", tags=tags)) == 1
        with (
            sync_playwright() as playwright,
            playwright.chromium.launch(executable_path="/usr/bin/chromium") as browser,
        ):
            (page := browser.new_page()).goto(f"{JAEGER}/trace/{episode.id}")
            page.get_by_text("look up").first.wait_for()
            page.screenshot(path=tmp_path / "jaeger.png")
            assert page.locator(".span-row").count() == 12


def test_rl_insight_scrapes_the_run_and_its_dashboard_finds_the_episodes(tiny_model, tmp_path, offline):
    package = wheel("rl-insight==0.3.0")
    offline()
    with ExitStack() as stack:
        traces = stack.enter_context(collector())
        env = {"PYTHONPATH": str(package), "HOME": str(tmp_path)}
        command = ["-c", INSIGHT_SERVER, tmp_path / "insight", traces.server_port]
        server = in_background(*command, program=sys.executable, log=tmp_path / "insight.log", env=env)
        stack.enter_context(server).wait_for("Uvicorn running")
        start_paused(stack, tmp_path, tiny_model, f"telemetry.insight={INSIGHT}", env={})
        [targets] = [path for path in tmp_path.rglob("*targets*.y*ml") if not path.name.startswith(".")]
        job = {"job_name": "insight", "scrape_interval": "1s", "file_sd_configs": [{"files": [str(targets)]}]}
        (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
        start_prometheus(stack, tmp_path, tmp_path / "prometheus.yml")
        assert eventually(lambda: series('longrein_paused{project="longrein"} == 1'))
        [span, *_] = [span for span in traces.spans if span.name == "agent_session"]
        attributes = span.attributes
        values = {"project": "longrein", "experiment": "watched", "step": str(attributes["global_steps"]), "traj": "0"}
        values |= {
            "sample": attributes["sample"],
            "session": f"sample={attributes['sample']}/session={attributes['session']}",
            "__range": "5m",
        }
        [dashboard] = package.rglob("agent_loop_trajectory.json")
        queries = {
            json.loads(query) for query in re.findall(r'"(?:query|expr)": ("(?:[^"\\]|\\.)*")', dashboard.read_text())
        }
        queries = [
            re.sub(r"\$\{?(\w+)\}?", lambda name: values[name[1]], q)
            for q in queries
            if "{" in q and "label_v" not in q
        ]
        gauges = [query.removeprefix("query_result(")[:-1] for query in queries if query.startswith("query_result")]
        assert len(gauges) == 4 and all(float(series(query)[0]["value"][1]) == 1 for query in gauges)
        filters = [query for query in queries if query.startswith("{")]
        assert len(filters) == 4 and all(any(matches(span, query) for span in traces.spans) for query in filters)


def matches(span, query):
    """As much of Tempo's TraceQL as that dashboard uses. Tempo itself is in no registry that the tests have."""
    for condition in query[1 : query.index("}")].split(" && "):
        scope, key, sign, wanted = re.fullmatch(r"(span|resource)\.([\w.]+) ?(=~|>=|=) ?(.*)", condition).groups()
        value = (span.attributes if scope == "span" else span.resource).get(key)
        wanted = json.loads(wanted)
        if type(value) is not type(wanted):
            return False
        if not (re.fullmatch(wanted, value) if sign == "=~" else value >= wanted if sign == ">=" else value == wanted):
            return False
    return True


def test_wandb_gets_every_line_and_a_missing_key_is_named(tiny_model, tmp_path, offline):
    from wandb.proto.wandb_internal_pb2 import Record

    offline()
    command = ["train", write_config(tmp_path, tiny_model), "steps=3", "telemetry.wandb=team/project"]
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "WANDB_ERROR_REPORTING": "false"}
    assert "wandb login" in longrein(*command, env=env, stdin=subprocess.DEVNULL, code=1).stderr
    longrein(*command, env=env | {"WANDB_MODE": "offline"})
    [file] = (tmp_path / "watched/wandb").glob("offline-run-*/*.wandb")
    data = file.read_bytes()
    place = 7
    whole = b""
    records = []
    while place < len(data):  # LevelDB's log format, after a header.
        if (left := -place % 2**15) < 7 and left:
            place += left
            continue
        size = int.from_bytes(data[place + 4 : place + 6], "little")
        kind = data[place + 6]
        whole = whole + data[place + 7 : place + 7 + size]
        place = place + 7 + size
        if kind in (1, 4):
            records = [*records, Record.FromString(whole)]
            whole = b""
    logged = [
        {i.key or i.nested_key[0]: json.loads(i.value_json) for i in r.history.item} for r in records if r.history.item
    ]
    lines = read_lines(tmp_path / "watched/metrics.jsonl")
    assert [{key: row[key] for key in line} for row, line in zip(logged, lines, strict=True)] == lines
    assert {(r.run.entity, r.run.project, r.run.display_name) for r in records if r.run.project} == {
        ("team", "project", "watched")
    }


def test_compose_accepts_the_file_and_every_mount_is_there(programs):
    command = [programs / "docker-compose", "-f", MONITORING / "compose.yaml", "config", "--format", "json"]
    services = json.loads(subprocess.check_output(command))["services"]
    mounts = [mount for service in services.values() for mount in service.get("volumes", ()) if mount["type"] == "bind"]
    assert services.keys() == {"prometheus", "jaeger", "grafana"}
    assert len(mounts) == 3 and all((MONITORING / mount["source"]).is_file() for mount in mounts)
