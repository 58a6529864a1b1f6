"""Where colocated engines go on a Ray cluster. These tests start no cluster."""

import pytest

from longrein.orchestrator.launchers.ray.placement import ActorLocation, colocated_placements, cpu_share
from tests.support import team
from tests.support.commands import longrein_here

FIRST_NODE = "a" * 56
SECOND_NODE = "b" * 56


@pytest.mark.parametrize(
    ("gpus_per_actor", "expected"),
    [
        (1, [(FIRST_NODE, "4"), (FIRST_NODE, "5"), (FIRST_NODE, "6"), (SECOND_NODE, "0")]),
        (2, [(FIRST_NODE, "4,5")]),
        (4, []),
    ],
)
def test_an_engine_gets_gpus_that_ranks_hold_on_one_node(gpus_per_actor, expected):
    held = [(FIRST_NODE, "4"), (SECOND_NODE, "0"), (FIRST_NODE, "5"), (FIRST_NODE, "6")]
    ranks = [ActorLocation(node_id=node, address="", gpu_ids=[gpu], free_port=0) for node, gpu in held]
    placements = colocated_placements(ranks, gpus_per_actor)
    assert [(place.strategy.node_id, place.env["CUDA_VISIBLE_DEVICES"]) for place in placements] == expected
    assert not any(place.devices for place in placements)


@pytest.mark.parametrize(
    ("node", "reserved", "devices", "expected"),
    [
        ({"CPU": 96, "GPU": 8}, 1, 1, 12),
        ({"CPU": 96, "NPU": 8}, 0, 4, 48),
        ({"CPU": 96, "GPU": 8}, 20, 1, 20),
        ({"CPU": 4, "GPU": 8}, 0, 1, 1),
        ({"CPU": 16}, 1, 1, 5),
    ],
)
def test_a_rank_or_an_engine_has_its_share_of_the_nodes_cpus(node, reserved, devices, expected):
    assert cpu_share(node, reserved=reserved, devices=devices, torch_processes=3) == expected


def test_engines_that_serve_only_frozen_policies_cannot_be_colocated(tiny_model, tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_AUTH_MODE", raising=False)  # Without a token, no cluster is ever joined.
    config = team.write_config(tmp_path, tiny_model, tiny_model, "unused")
    overrides = ["engine={colocate=true}", "trainer={}", "policies={lead={}, user={frozen=true}}"]
    refused = longrein_here("train", config, *overrides, f"cluster.storage={tmp_path}/storage", code=1)
    assert "Set policies.user.engine.colocate = false" in refused.stderr
