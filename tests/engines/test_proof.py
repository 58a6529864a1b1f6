"""An engine that does not take its weights is caught before it samples, and an honest one never is."""

import asyncio
import copy
from contextlib import asynccontextmanager, contextmanager

import pytest
import torch

from longrein.engines import proof
from longrein.engines.builtin.scheduler import Scheduler
from longrein.engines.config import BuiltinEngine
from longrein.engines.failed_proof import WrongWeights, failed_proof
from longrein.engines.pairing import pair_tensors
from longrein.engines.weight_sync.base import EngineReplica, ReceiverContext, WeightUpdate
from longrein.engines.weight_sync.delta import DeltaReceiver, DeltaWeightSync
from longrein.models.files import ModelFiles
from longrein.models.lora import factor_shapes
from longrein.testing.in_process_engine import InProcessEngine
from longrein.types.errors import LongreinError
from longrein.types.versions import LoRAMetadata
from tests.support.engine_pool import NudgingTrainer
from tests.support.engines import assert_engine_holds, nudged, read_weights
from tests.support.models import reference_model


class Engine(Scheduler):
    """The built-in engine, with a say in what it keeps of each update and in how it lays its tensors out."""

    def __init__(self, folder, keeps=None, layout=None):
        super().__init__(folder, cache_tokens=256, seed=0)
        self.keeps = keeps
        self.layout = layout
        self.loads = 0
        self.asked = []
        self.first = copy.deepcopy(self.model.state_dict())

    def load(self, folder, version, *, flush_cache):
        self.loads += 1
        with self._keeping(version):
            super().load(folder, version, flush_cache=flush_cache)

    def patch(self, folder, patches, version, *, flush_cache):
        with self._keeping(version):
            super().patch(folder, patches, version, flush_cache=flush_cache)

    @contextmanager
    def _keeping(self, version):
        held = copy.deepcopy(self.model.state_dict())
        yield
        if self.keeps:
            given = self.model.state_dict().items()
            kept = {name: self.keeps(int(version), name, new, held[name], self.first[name]) for name, new in given}
            self.model.load_state_dict(kept)

    def checksums(self, names, algorithm):
        self.asked.append(names)
        view = copy.copy(self)
        if self.layout:
            view.model = copy.deepcopy(self.model)
            for parameter in view.model.parameters():
                parameter.data = self.layout(parameter.data).contiguous()
        return Scheduler.checksums(view, names, algorithm)


def reordered(tensor):
    return tensor.flip(0)


def quantized(tensor):
    return tensor.sign()


def unavailable(_):
    raise LongreinError("There is no such route.")


async def nobody_listens():
    pass


class Trial:
    def __init__(self, replica, trainer):
        self.replica = replica
        self.trainer = trainer
        self.resume()

    def resume(self):
        self.receiver = DeltaReceiver(ReceiverContext(store=self.trainer.store, engine=BuiltinEngine()))

    async def update(self):
        update = WeightUpdate(version=self.trainer.version, take_snapshot=self.trainer.take_snapshot)
        await self.receiver.update(self.replica, update, asyncio.Lock())

    async def first_refused(self, steps, change=nudged):
        """The version at which the engine is caught, or None."""
        for number in range(steps + 1):
            if number:
                self.trainer.step(change)
            try:
                await self.update()
            except WrongWeights:
                return number
        return None


@pytest.fixture
def trial_of(tiny_model, tmp_path):
    """An engine and its sidecar in this process, with a trainer's side to feed them."""

    @asynccontextmanager
    async def start(scheduler, adapter=None, weights=None):
        trainer = NudgingTrainer(DeltaWeightSync(), weights or read_weights(tiny_model), tmp_path, adapter=adapter)
        engine = InProcessEngine(tiny_model, tmp_path / "copy", make_scheduler=lambda: scheduler)
        async with engine.launch() as sidecars:
            client = await sidecars[0].engine()
            replica = EngineReplica(
                number=0, client=client, sidecars=sidecars, serving=True, announce_pause=nobody_listens
            )
            yield Trial(replica, trainer)

    return start


FAULTS = {
    "loads its first model": lambda version, name, new, held, first: first,
    "stops at version 2": lambda version, name, new, held, first: new if version < 3 else held,
    "goes back to its first model": lambda version, name, new, held, first: new if version < 3 else first,
    "skips one kind of tensor": lambda version, name, new, held, first: held if "up_proj" in name else new,
    "gets values wrong": lambda version, name, new, held, first: new * (1 + (version == 2) / 64),
}


@pytest.mark.parametrize(
    ("fault", "layout", "caught_at"),
    [
        ("loads its first model", None, 1),
        ("loads its first model", reordered, 1),
        ("loads its first model", quantized, 1),
        ("loads its first model", unavailable, 0),
        ("stops at version 2", None, 3),
        ("stops at version 2", reordered, 3),
        ("goes back to its first model", None, 3),
        ("goes back to its first model", reordered, 4),
        ("skips one kind of tensor", None, 1),
        ("skips one kind of tensor", reordered, 1),
        ("gets values wrong", None, 2),
    ],
)
async def test_an_engine_that_does_not_take_its_weights_is_caught(trial_of, tiny_model, fault, layout, caught_at):
    async with trial_of(Engine(tiny_model, FAULTS[fault], layout)) as trial:
        assert await trial.first_refused(5) == caught_at


async def test_a_resumed_run_catches_it_at_its_first_update_and_notes_that_until_it_is_mended(trial_of, tiny_model):
    async with trial_of(engine := Engine(tiny_model, FAULTS["loads its first model"], reordered)) as trial:
        trial.trainer.step()
        with pytest.raises(WrongWeights, match="did not take version 1"):
            await trial.update()
        assert failed_proof(trial.trainer.store).step == 1
        engine.keeps = None
        trial.resume()
        await trial.update()
        assert failed_proof(trial.trainer.store) is None


def unchanged(weights, _):
    return weights


@pytest.mark.parametrize(
    ("layout", "change", "loads"),
    [
        (None, nudged, 2),  # Version 0, and the trial of the first patch.
        (None, unchanged, 5),
        (reordered, nudged, 2),
        (reordered, unchanged, 5),
        (quantized, nudged, 8),  # No step shows in its checksums, so it is challenged at steps 1, 2 and 4.
        (unavailable, nudged, 7),  # It is challenged once, and never trusted with patches.
    ],
)
async def test_an_honest_engine_passes_and_holds_the_right_weights(
    trial_of, tiny_model, monkeypatch, layout, change, loads
):
    monkeypatch.setattr(proof, "_CHEAP_SECONDS", 1000)  # A slow check would have the next one left out.
    async with trial_of(engine := Engine(tiny_model, layout=layout)) as trial:
        for steps in range(1, 6):
            await trial.update()
            assert_engine_holds({"ranks": [{"checksums": Scheduler.checksums(engine, None)}]}, trial.trainer.weights)
            if steps < 5:
                trial.trainer.step(change)
        assert engine.loads == loads


async def test_it_asks_for_one_layer_and_spaces_out_checks_that_are_slow(trial_of, tiny_model, monkeypatch):
    monkeypatch.setattr(proof, "_CHEAP_SECONDS", 0)
    monkeypatch.setattr(proof, "_TIME_SHARE", 1e-9)
    async with trial_of(engine := Engine(tiny_model)) as trial:
        assert await trial.first_refused(5) is None
    checks = [names for names in engine.asked if names is not None]
    assert (engine.asked.count(None), len(checks), len(checks[0])) == (3, 3, 7)  # The survey, and the trial's two.
    assert all(name.startswith("model.layers.0.") for name in checks[0])


@pytest.mark.parametrize(("conduct", "caught_at"), [("honest", None), ("applies none", 0), ("keeps its first", 0)])
async def test_an_engine_must_apply_its_adapters(trial_of, tiny_model, conduct, caught_at):
    class Adapting(Engine):
        def load_adapter(self, name, folder):
            super().load_adapter(name, folder)
            if conduct != "honest":
                self.adapters[name] = {} if conduct == "applies none" else next(iter(self.adapters.values()))

    layer_name = "model.layers.0.self_attn.q_proj"
    shapes = factor_shapes(layer_name, reference_model(tiny_model).get_submodule(layer_name), 1)
    untrained = {name: torch.zeros(shape).bfloat16() for name, shape in shapes.items()}
    adapter = LoRAMetadata({"r": 1, "lora_alpha": 1e-6}, ModelFiles(tiny_model).fingerprint())
    async with trial_of(engine := Adapting(tiny_model), adapter, untrained) as trial:
        assert await trial.first_refused(1) == caught_at
    assert not any("decoy" in name for name in engine.adapters)


def test_fused_and_renamed_tensors_are_paired_with_their_sources():
    ours = [
        "self_attn.q_proj",
        "self_attn.k_proj",
        "self_attn.o_proj",
        "mlp.experts.0.up_proj",
        "mlp.experts.1.up_proj",
    ]
    shapes = {f"model.language_model.layers.{n}.{name}.weight": [4, 4] for n in (2, 10) for name in ours}
    shapes |= {f"model.language_model.layers.{n}.self_attn.q_norm.weight": [4] for n in (2, 10)}
    theirs = ["qkv_proj.weight", "o_proj.weight", "q_norm.weight", "attn.k_scale"]
    theirs = [*(f"self_attn.{name}" for name in theirs), "mlp.experts.w13_weight"]
    parts = pair_tensors(0, [f"model.layers.{n}.{name}" for n in (10, 2) for name in theirs], shapes)
    assert {part.engine_names: [name.partition("layers.2.")[2] for name in part.file_names] for part in parts} == {
        ("model.layers.2.self_attn.qkv_proj.weight",): ["self_attn.k_proj.weight", "self_attn.q_proj.weight"],
        ("model.layers.2.self_attn.o_proj.weight",): ["self_attn.o_proj.weight"],
        ("model.layers.2.mlp.experts.w13_weight",): ["mlp.experts.0.up_proj.weight", "mlp.experts.1.up_proj.weight"],
    }


def test_a_vision_tower_and_a_draft_head_are_not_taken_for_the_decoder():
    """The engine's second pipeline stage holds the tower and layer 1, and no stage holds the draft head."""
    shapes = {f"model.layers.{n}.{name}.weight": [8, 8] for n in (0, 1) for name in ("mlp.up_proj", "attn.o_proj")}
    shapes |= {"visual.blocks.0.mlp.fc1.weight": [4, 4], "mtp.layers.1.attn.o_proj.weight": [8, 8]}
    theirs = [
        "visual.blocks.0.mlp.linear.weight",
        "lm.layers.1.mlp.gate_up_proj.weight",
        "lm.layers.1.attn.o_proj.weight",
    ]
    assert {part.engine_names: part.file_names for part in pair_tensors(1, theirs, shapes)} == {
        ("lm.layers.1.mlp.gate_up_proj.weight",): ("model.layers.1.mlp.up_proj.weight",),
        ("lm.layers.1.attn.o_proj.weight",): ("model.layers.1.attn.o_proj.weight",),
    }
