import asyncio
import socket
import threading

import msgspec
import pytest
from structlog.testing import capture_logs

import longrein
from longrein.runtime.threads import in_own_thread
from longrein.telemetry import export_queue
from longrein.telemetry.exporters.otlp import Collector
from longrein.telemetry.spans import recording
from longrein.types.spans import Span
from tests.support.commands import longrein_here


@longrein.span("inner", n=1)
def plain(value):
    return value


@longrein.span("inner")
async def awaited(value):
    await asyncio.sleep(0)
    return plain(value)


async def test_spans_nest_through_tasks_and_threads():
    spans = []
    with recording(lambda span, top: spans.append((span, top)), "worker"):
        async with longrein.span("outer"):
            assert await asyncio.gather(awaited(1), awaited(2), in_own_thread(lambda: plain(3))) == [1, 2, 3]
    outer = spans[-1][0]
    parents = {span.id: span.parent for span, _ in spans}
    assert {top for _, top in spans} == {outer.id} and not outer.parent
    assert sorted(parent == outer.id for parent in parents.values() if parent) == [False, False, True, True, True]
    assert all(parent in parents for parent in parents.values() if parent)


def test_any_attribute_can_be_stored_and_an_error_is_noted():
    spans = []
    odd = {"nan": float("nan"), "huge": 2**70, "list": [1], "half": "\ud800", "name": True}
    with recording(lambda span, _: spans.append(span), ""), pytest.raises(KeyError), longrein.span("x", **odd):
        raise KeyError("gone")
    stored = msgspec.json.decode(msgspec.json.encode(spans[0]), type=Span)
    assert stored.attributes == {"nan": "nan", "huge": str(2**70), "list": "[1]", "half": "?", "name": True}
    assert stored.error == "KeyError: 'gone'"


def test_outside_a_run_the_code_just_runs_and_a_missing_name_is_refused():
    assert plain(4) == 4
    with pytest.raises(TypeError, match="needs a name"):
        longrein.span(plain)


def test_a_service_that_hangs_blocks_no_one_and_takes_bounded_memory(monkeypatch):
    monkeypatch.setattr(export_queue, "_CAPACITY", 100)
    release = threading.Event()
    got = []
    box = export_queue.ExportQueue("It", lambda batch: (release.wait(), got.extend(batch)))
    with capture_logs() as logs:
        for number in range(1000):
            box.put(number)
        release.set()
        box.close()
    assert 100 <= len(got) <= 164 and got[:100] == list(range(100))
    assert [log["event"] for log in logs] == ["It does not keep up, so it misses some of the run."]


def test_a_dead_collector_is_named_once(monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "0.2")
    with socket.socket() as closed, capture_logs() as logs:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        box = export_queue.ExportQueue("The collector", Collector(url, "run").send)
        for _ in range(200):
            box.put(("ab", Span("step", 1, 2)))
        box.close()
    assert len(logs) == 1 and url in logs[0]["event"]


def test_an_address_that_is_no_url_is_refused_at_once():
    assert "such as http://" in longrein_here("serve", "--model", "none", "--otlp", "localhost:4318", code=1).stderr
