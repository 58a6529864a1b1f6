"""What each of a Tinker client's requests does."""

import asyncio
import math
import secrets
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import NoneType

from tinker import types
from tinker.proto import tinker_public_pb2 as pb

from longrein.runtime.files import remove
from longrein.telemetry.logs import log, warn_once
from longrein.tinker import wire
from longrein.tinker.checkpoints import AdapterSpec, Checkpoint, Checkpoints, Kind, ModelRecord, expiry, now
from longrein.tinker.protocol import (
    AdamStep,
    ComputeLoss,
    CreateAdapter,
    ExportAdapter,
    LossResult,
    SaveAdapter,
    UnloadAdapter,
)
from longrein.tinker.samplers import Samplers
from longrein.tinker.sampling import sample
from longrein.tinker.sessions import Model, Result, Session
from longrein.trainer.worker_group import WorkerGroup
from longrein.types.errors import LongreinError, RequestError

_UNNAMED_KEPT = 32
_SWEEP_SECONDS = 30


@dataclass(frozen=True)
class Base:
    name: str
    """Its hub name or its folder, either of which a client can load the tokenizer from."""
    aliases: frozenset[str]
    fingerprint: str
    limits: wire.Limits
    max_rank: int

    def check(self, name: str | None) -> None:
        if name is not None and name not in self.aliases:
            raise RequestError(f"This server has the base model {self.name!r}, and not {name[:200]!r}.")


@dataclass
class Service:
    base: Base
    workers: WorkerGroup
    samplers: Samplers
    saved: Checkpoints
    scratch: Path
    sessions: dict[str, Session] = field(default_factory=dict)

    def session(self, any_id: str) -> Session:
        """The id of each of its models, samplers and requests starts with its own."""
        if (session := self.sessions.get(any_id.partition(":")[0])) is None:
            raise RequestError(
                "This session has ended, or the server has been restarted. Make a new ServiceClient, and go on from "
                "a checkpoint with create_training_client_from_state_with_optimizer.",
                status=404,
            )
        session.seen = time.monotonic()
        return session

    def model(self, model_id: str) -> Model:
        if (model := self.session(model_id).models.get(model_id)) is None:
            raise RequestError(f"The model {model_id} is not loaded.", status=404)
        return model

    async def create(self, request: types.CreateModelRequest) -> Result:
        if (lora := request.lora_config) is None:
            raise RequestError("This server trains only LoRA adapters. Use create_lora_training_client.")
        shape = AdapterSpec(lora.rank, lora.train_attn, lora.train_mlp, lora.train_unembed)
        return await self._open(request, shape, secrets.randbits(63) if lora.seed is None else lora.seed % 2**63)

    async def load(self, request: types.LoadWeightsRequest) -> Result:
        record = self.saved.model((await self.saved.verified(request.path, "weights")).model)
        if record.base != self.base.fingerprint:
            raise RequestError(f"{self.base.name} has changed since {request.path} was trained on it. Put it back.")
        return await self._open(request, record.shape, 0, self.saved.folder(request.path), request.optimizer)

    async def unload(self, model_id: str) -> Result:
        """What it has been asked already is done first."""
        session, order = self.session(model_id), self.model(model_id).order
        del session.models[model_id]
        async with order.turn(order.after_those_ready):
            await self.workers.call(UnloadAdapter(model_id=model_id), NoneType)
        return {"model_id": model_id}

    async def forward_backward(self, model: ModelRecord, request: pb.ForwardBackwardRequest) -> Result:
        settings = wire.read_loss(request)
        data = await asyncio.to_thread(wire.read_data, request, self.base.limits)
        compute = ComputeLoss(
            model_id=model.id,
            data=data,
            loss_fn=request.loss_fn,
            loss_fn_config=settings,
            backward=not request.forward_only,
        )
        result = await self.workers.call(compute, LossResult)
        return wire.write_output(result.logprobs, result.loss)

    async def optim_step(self, model: ModelRecord, request: types.OptimStepRequest) -> Result:
        if not isinstance(request.optim_params, types.AdamParams):
            raise RequestError("This server's only optimizer is AdamW. Pass AdamParams.")
        for key, value in (adam := request.optim_params.model_dump()).items():
            if not 0 <= value < (1 if key.startswith("beta") else math.inf) or (key, value) == ("eps", 0):
                raise RequestError(f"{key} cannot be {value}. None is negative, betas are below 1, and eps is above 0.")
        step = AdamStep(
            model_id=model.id,
            learning_rate=adam["learning_rate"],
            betas=(adam["beta1"], adam["beta2"]),
            eps=adam["eps"],
            weight_decay=adam["weight_decay"],
            max_grad_norm=adam["grad_clip_norm"] or math.inf,
        )
        return {"metrics": {"grad_norm": await self.workers.call(step, float)}}

    async def save_weights(self, model: ModelRecord, request: types.SaveWeightsRequest) -> Result:
        checkpoint = _checkpoint(model, "weights", request)
        async with self.saved.saving(checkpoint, request.overwrite) as folder:
            await self.workers.call(SaveAdapter(model_id=model.id, folder=folder), NoneType)
        return {"path": checkpoint.path}

    async def save_for_sampler(self, model: ModelRecord, request: types.SaveWeightsForSamplerRequest) -> Result:
        if request.path is not None:
            async with self.saved.saving(checkpoint := _checkpoint(model, "sampler_weights", request)) as folder:
                await self._export(model, folder, checkpoint.path)
            return {"path": checkpoint.path}
        # A model's inflight samplers all have one path, which each such save gives new weights.
        path = f"tinker://{model.id}/unnamed/{'inflight' if request.kind == 'inflight' else request.seq_id}"
        session = self.session(model.id)
        (folder := self.scratch / session.id / secrets.token_hex(8)).mkdir(parents=True)
        await self._export(model, folder, path)
        if path in session.unnamed:  # Replies that are under way may still need it.
            session.unnamed[secrets.token_hex(8)] = session.unnamed.pop(path)
        session.unnamed[path] = folder
        for old in list(session.unnamed)[:-_UNNAMED_KEPT]:
            remove(session.unnamed.pop(old))
        return self._add_sampler(session, request.sampling_session_seq_id, path)

    async def open_sampler(self, request: types.CreateSamplingSessionRequest) -> Result:
        self.base.check(request.base_model)
        if request.model_path is not None:
            await self.saved.verified(request.model_path, "sampler_weights")
        return self._add_sampler(self.session(request.session_id), request.sampling_session_seq_id, request.model_path)

    def sampled_by(self, sampler_id: str) -> str | None:
        if sampler_id not in (samplers := self.session(sampler_id).samplers):
            raise RequestError(f"This server has no sampler {sampler_id}.", status=404)
        return samplers[sampler_id]

    async def sample(self, request: types.SampleRequest) -> Result:
        sampler_id, folder = request.sampling_session_id or "", None
        unnamed, path = self.session(sampler_id).unnamed, self.sampled_by(sampler_id)
        if path in unnamed:
            folder = unnamed[path] = unnamed.pop(path)
        elif path is not None and "/unnamed/" in path:
            raise RequestError(
                f"These weights are gone: a session keeps the {_UNNAMED_KEPT} unnamed ones that it used last. "
                "Save with save_weights_for_sampler(name) to keep them."
            )
        elif path is not None:
            folder = self.saved.folder(self.saved.find(path).path)
        return await sample(request, folder, self.samplers, self.workers, self.base.limits)

    async def end(self, session: Session) -> None:
        """Its models first do what they have been asked, such as a last save that the client did not wait for."""
        await session.settled(":create:")
        for model_id in session.models:
            session.submit(f"{model_id}:unload", partial(self.unload, model_id))
        await session.settled(":unload")
        self.sessions.pop(session.id, None)
        session.cancel()
        remove(self.scratch / session.id)

    def saves_under_way(self) -> list[asyncio.Task[Result]]:
        """The requests to save that are running, or that wait only for earlier requests which have come."""
        return [
            session.requests[f"{model_id}:{number}"]
            for session in self.sessions.values()
            for model_id, model in session.models.items()
            for number in model.saves
            if number < model.order.after_those_ready
        ]

    def stop(self) -> None:
        while self.sessions:
            self.sessions.popitem()[1].cancel()

    async def sweep(self, idle_seconds: float) -> None:
        """Until it is cancelled, ends the sessions of clients that are gone, and deletes checkpoints that expire."""
        while True:
            try:
                for checkpoint in await asyncio.to_thread(self.saved.listed):
                    if checkpoint.expires is not None and checkpoint.expires < now():
                        self.saved.delete(checkpoint.path)
            except (LongreinError, OSError) as error:
                warn_once(f"Checkpoints whose time is up were not deleted. {error}")
            await asyncio.sleep(min(_SWEEP_SECONDS, idle_seconds))
            for session in list(self.sessions.values()):
                for model in session.models.values():
                    model.order.pass_over_gap()
                if time.monotonic() - session.seen > idle_seconds:
                    log.info(f"Session {session.id} has been silent for {idle_seconds:g} s, and ends.")
                    await self.end(session)

    async def _open(
        self,
        request: types.CreateModelRequest | types.LoadWeightsRequest,
        shape: AdapterSpec,
        seed: int,
        state: Path | None = None,
        with_optimizer: bool = False,
    ) -> Result:
        self.base.check(request.base_model)
        if request.optimizer_config is not None and request.optimizer_config.type != "adamw":
            raise RequestError(f"This server's only optimizer is AdamW, and not {request.optimizer_config.type}.")
        if not 0 < shape.rank <= self.base.max_rank:
            raise RequestError(f"The rank must be from 1 to {self.base.max_rank}, which is the server's max_rank.")
        session = self.session(request.session_id)
        model_id = f"{session.id}:train:{request.model_seq_id}"  # The SDK takes this form for granted.
        if model_id in session.models:
            return {"model_id": model_id}
        await self.workers.call(
            CreateAdapter(model_id=model_id, spec=shape, seed=seed, checkpoint=state, with_optimizer=with_optimizer),
            NoneType,
        )
        session.models[model_id] = Model(
            ModelRecord(model_id, shape, self.base.fingerprint, now(), request.user_metadata)
        )
        self.saved.add_model(session.models[model_id].record)
        log.info(f"Model {model_id} has an adapter of rank {shape.rank}.")
        return {"model_id": model_id}

    async def _export(self, model: ModelRecord, folder: Path, path: str) -> None:
        await self.workers.call(
            ExportAdapter(
                model_id=model.id,
                folder=folder,
                tinker_path=path,
                base_name=self.base.name,
                base_fingerprint=self.base.fingerprint,
            ),
            NoneType,
        )

    def _add_sampler(self, session: Session, number: int | None, path: str | None) -> Result:
        session.samplers[sampler_id := f"{session.id}:sample:{number}"] = path
        return {"sampling_session_id": sampler_id}


def _checkpoint(
    model: ModelRecord, kind: Kind, request: types.SaveWeightsRequest | types.SaveWeightsForSamplerRequest
) -> Checkpoint:
    return Checkpoint(model.id, kind, request.path or "", now(), expiry(request.ttl_seconds), request.user_metadata)
