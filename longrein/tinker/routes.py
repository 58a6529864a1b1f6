"""Tinker's HTTP routes. Work is accepted at once, and its result is fetched from `retrieve_future`."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import pydantic
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from google.protobuf.message import DecodeError
from starlette.exceptions import HTTPException
from tinker import types
from tinker.proto import tinker_public_pb2 as pb

from longrein.config.base import describe
from longrein.runtime.http import same_key
from longrein.tinker.checkpoints import ModelRecord
from longrein.tinker.listings import listing_routes
from longrein.tinker.sampling import MAX_SAMPLES
from longrein.tinker.service import TinkerService
from longrein.tinker.sessions import FutureResult, RequestWork, TinkerSession, failure
from longrein.types.errors import LongreinError, RequestError

KEY_PREFIX = "tml-"
"""What a key must start with, or the SDK refuses it."""
_HOLD_SECONDS = 30
"""How long `retrieve_future` waits. The SDK asks again at once, and gives up on a reply after 45 s."""
_RequestT = TypeVar("_RequestT", bound=pydantic.BaseModel)


class _SequencedRequest(pydantic.BaseModel, extra="allow"):
    """A request to a model, of which only its place in the model's sequence has been checked.

    The rest is checked in its turn, since a request that is refused must still use up its `seq_id`.
    """

    model_id: str
    seq_id: int

    def parsed_as(self, request_type: type[_RequestT]) -> _RequestT:
        try:
            return request_type.model_validate(self.model_dump())
        except pydantic.ValidationError as error:
            raise RequestError(describe(error)) from error


def create_app(service: TinkerService, admin_key: str) -> FastAPI:
    """Make the app that serves Tinker's API. Every route but `/healthz` needs the key."""

    async def check_key(request: Request) -> None:
        if not same_key(request.headers.get("x-api-key", ""), KEY_PREFIX + admin_key):
            raise RequestError(
                f"Wrong key. TINKER_API_KEY is {KEY_PREFIX} and then the server's admin key.", status=401
            )

    app = FastAPI(openapi_url=None)
    for error_type in (LongreinError, HTTPException, RequestValidationError):
        app.add_exception_handler(error_type, _error_response)

    @app.get("/healthz")
    async def health() -> Any:
        return {"status": "ok"}

    for routes in (_session_routes, _training_routes, _sampling_routes, listing_routes):
        app.include_router(routes(service), dependencies=[Depends(check_key)])
    return app


def _session_routes(service: TinkerService) -> APIRouter:
    router = APIRouter()

    @router.post("/client/config")
    @router.post("/client/dynamic_config")
    async def default_flags() -> Any:
        return {}

    @router.post("/telemetry")
    async def discard_telemetry() -> Any:
        return {"status": "accepted"}

    @router.get("/get_server_capabilities")
    async def capabilities() -> Any:
        model = {
            "model_name": service.base.name,
            "max_context_length": service.base.limits.context,
            "trainable": True,
            "sampleable": True,
        }
        return {"supported_models": [model]}

    @router.post("/create_session")
    async def create_session() -> Any:
        session = TinkerSession()
        service.sessions[session.id] = session
        return {"session_id": session.id}

    @router.post("/session_heartbeat")
    async def heartbeat(body: types.SessionHeartbeatRequest) -> Response:
        if body.session_id not in service.sessions:
            return JSONResponse({}, 410)
        service.session(body.session_id)
        return JSONResponse({})

    @router.post("/sessions/{session_id}/finish")
    async def finish(session_id: str) -> None:
        if session_id in service.sessions:
            await service.end_session(service.sessions[session_id])

    @router.post("/retrieve_future")
    async def retrieve_future(body: types.FutureRetrieveRequest) -> Response:
        try:
            result = await service.session(body.request_id).result(body.request_id, _HOLD_SECONDS)
        except RequestError as error:
            result = failure(error)
        if result is None:
            return JSONResponse({"type": "try_again", "request_id": body.request_id, "queue_state": "active"}, 408)
        if isinstance(result, bytes):
            return Response(result, media_type="application/x-protobuf")
        return JSONResponse(result)

    return router


def _training_routes(service: TinkerService) -> APIRouter:
    router = APIRouter()

    @router.post("/create_model")
    async def create_model(body: types.CreateModelRequest) -> Any:
        request_id = f"{body.session_id}:create:{body.model_seq_id}"
        return _accept(service, request_id, partial(service.create_model, body), loads_or_unloads=True)

    @router.post("/load_weights")
    async def load_weights(body: types.LoadWeightsRequest) -> Any:
        request_id = f"{body.session_id}:create:{body.model_seq_id}"
        return _accept(service, request_id, partial(service.load_model, body), loads_or_unloads=True)

    @router.post("/unload_model")
    async def unload_model(body: types.UnloadModelRequest) -> Any:
        request_id = f"{body.model_id}:unload"
        return _accept(service, request_id, partial(service.unload_model, body.model_id), loads_or_unloads=True)

    @router.post("/get_info")
    async def model_info(body: types.GetInfoRequest) -> Any:
        name = service.base.name
        return {
            "model_name": name,
            "model_id": body.model_id,
            "model_data": {"model_name": name, "tokenizer_id": name},
            "is_lora": True,
            "lora_rank": service.model(body.model_id).record.spec.rank,
        }

    @router.post("/forward_backward")
    async def forward_backward(request: Request) -> Any:
        try:
            body = pb.ForwardBackwardRequest.FromString(await request.body())
        except DecodeError as error:
            raise RequestError("This is not the protobuf that the tinker SDK 0.43 sends. Use that version.") from error
        return _accept_in_order(service, body, partial(service.forward_backward, request=body))

    @router.post("/optim_step")
    async def optim_step(body: _SequencedRequest) -> Any:
        async def work(model: ModelRecord) -> FutureResult:
            return await service.optim_step(model, body.parsed_as(types.OptimStepRequest))

        return _accept_in_order(service, body, work)

    @router.post("/save_weights")
    async def save_weights(body: _SequencedRequest) -> Any:
        async def work(model: ModelRecord) -> FutureResult:
            return await service.save_weights(model, body.parsed_as(types.SaveWeightsRequest))

        return _accept_in_order(service, body, work, saves=True)

    @router.post("/save_weights_for_sampler")
    async def save_weights_for_sampler(body: _SequencedRequest) -> Any:
        async def work(model: ModelRecord) -> FutureResult:
            return await service.save_for_sampler(model, body.parsed_as(types.SaveWeightsForSamplerRequest))

        return _accept_in_order(service, body, work, saves=True)

    @router.post("/save_weights_external")
    async def save_weights_external(body: _SequencedRequest) -> Any:
        async def refuse(_: ModelRecord) -> FutureResult:
            raise RequestError("Use save_weights_for_sampler: its folder in the server's weights/ is a peft adapter.")

        return _accept_in_order(service, body, refuse)

    return router


def _sampling_routes(service: TinkerService) -> APIRouter:
    router = APIRouter()

    @router.post("/create_sampling_session")
    async def open_sampler(body: types.CreateSamplingSessionRequest) -> Any:
        return await service.open_sampler(body)

    @router.get("/samplers/{sampler_id}")
    async def sampler_info(sampler_id: str) -> Any:
        path = service.sampler_path(sampler_id)
        return {"sampler_id": sampler_id, "base_model": service.base.name, "model_path": path}

    @router.post("/asample")
    async def sample(body: types.SampleRequest) -> Any:
        request_id = f"{body.sampling_session_id}:{body.seq_id}"
        sequence_ids = [f"{request_id}:{index}" for index in range(min(body.num_samples, MAX_SAMPLES))]
        return _accept(service, request_id, partial(service.sample, body)) | {"sample_sequence_ids": sequence_ids}

    return router


def _accept(
    service: TinkerService, request_id: str, work: RequestWork, *, loads_or_unloads: bool = False
) -> dict[str, Any]:
    """Start a request in its session, and return the body from which the SDK makes a future."""
    service.session(request_id).submit(request_id, work, loads_or_unloads=loads_or_unloads)
    return {"request_id": request_id}


def _accept_in_order(
    service: TinkerService,
    body: _SequencedRequest | pb.ForwardBackwardRequest,
    work: Callable[[ModelRecord], Awaitable[FutureResult]],
    *,
    saves: bool = False,
) -> dict[str, Any]:
    """Accept a request that runs after its model's earlier ones. One that `saves` is finished even on a shutdown."""

    async def run_in_turn() -> FutureResult:
        model = service.model(body.model_id)
        if saves:
            model.pending_saves.add(body.seq_id)
        try:
            async with model.sequencer.turn(body.seq_id):
                return await work(model.record)
        finally:
            model.pending_saves.discard(body.seq_id)

    return _accept(service, f"{body.model_id}:{body.seq_id}", run_in_turn)


def _error_response(request: Request, error: Exception) -> Response:
    """Answer with a 4xx. On a 5xx the SDK would try again for minutes."""
    if isinstance(error, HTTPException):
        error = RequestError(f"This server does not have {request.method} {request.url.path}.", status=404)
    elif isinstance(error, RequestValidationError):
        problems = "; ".join(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors())
        error = RequestError(f"This is not what the tinker SDK 0.43 sends. {problems}")
    status = error.status if isinstance(error, RequestError) else 400
    return JSONResponse({"detail": str(error)}, status)
