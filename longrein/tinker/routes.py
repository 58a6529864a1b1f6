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
from longrein.tinker.sampling import MOST_SAMPLES
from longrein.tinker.service import Service
from longrein.tinker.sessions import Result, Session, Work, failure
from longrein.types.errors import LongreinError, RequestError

KEY_PREFIX = "tml-"
"""The SDK refuses a key without it."""
_HOLD_SECONDS = 30
"""The SDK asks again at once, and gives up on a reply after 45 s."""
M = TypeVar("M", bound=pydantic.BaseModel)


class _ToModel(pydantic.BaseModel, extra="allow"):
    """The rest is read in its turn, since a request that is refused must still use up its `seq_id`."""

    model_id: str
    seq_id: int


def create_app(service: Service, admin_key: str) -> FastAPI:
    async def check_key(request: Request) -> None:
        if not same_key(request.headers.get("x-api-key", ""), KEY_PREFIX + admin_key):
            raise RequestError(
                f"Wrong key. TINKER_API_KEY is {KEY_PREFIX} and then the server's admin key.", status=401
            )

    app = FastAPI(openapi_url=None)
    for kind in (LongreinError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _refusal)
    app.get("/healthz")(lambda: {"status": "ok"})
    for routes in (_session_routes, _work_routes, listing_routes):
        app.include_router(routes(service), dependencies=[Depends(check_key)])
    return app


def _session_routes(service: Service) -> APIRouter:
    router, base = APIRouter(), service.base

    @router.post("/client/config")
    @router.post("/client/dynamic_config")
    async def default_flags() -> Any:
        return {}

    @router.post("/telemetry")
    async def discard() -> Any:
        return {"status": "accepted"}

    @router.get("/get_server_capabilities")
    async def capabilities() -> Any:
        model = {"model_name": base.name, "max_context_length": base.limits.context}
        return {"supported_models": [model | {"trainable": True, "sampleable": True}]}

    @router.post("/create_session")
    async def create_session() -> Any:
        session = Session()
        service.sessions[session.id] = session
        return {"session_id": session.id}

    @router.post("/session_heartbeat")
    async def heartbeat(body: types.SessionHeartbeatRequest) -> Response:
        known = body.session_id in service.sessions and service.session(body.session_id)
        return JSONResponse({}, 200 if known else 410)

    @router.post("/sessions/{session_id}/finish")
    async def finish(session_id: str) -> None:
        if session_id in service.sessions:
            await service.end(service.sessions[session_id])

    @router.post("/get_info")
    async def model_info(body: types.GetInfoRequest) -> Any:
        named, rank = {"model_name": base.name}, service.model(body.model_id).record.shape.rank
        data = named | {"tokenizer_id": base.name}
        return named | {"model_id": body.model_id, "model_data": data, "is_lora": True, "lora_rank": rank}

    @router.post("/create_sampling_session")
    async def open_sampler(body: types.CreateSamplingSessionRequest) -> Any:
        return await service.open_sampler(body)

    @router.get("/samplers/{sampler_id}")
    async def sampler_info(sampler_id: str) -> Any:
        return {"sampler_id": sampler_id, "base_model": base.name, "model_path": service.sampled_by(sampler_id)}

    return router


def _work_routes(service: Service) -> APIRouter:
    router = APIRouter()

    def accept(request_id: str, work: Work) -> dict[str, Any]:
        service.session(request_id).submit(request_id, work)
        return {"request_id": request_id}

    def in_order(
        model_id: str, seq_id: int, work: Callable[[ModelRecord], Awaitable[Result]], *, saves: bool = False
    ) -> Any:
        async def in_turn() -> Result:
            model = service.model(model_id)
            if saves:
                model.saves.add(seq_id)
            try:
                async with model.order.turn(seq_id):
                    return await work(model.record)
            finally:
                model.saves.discard(seq_id)

        return accept(f"{model_id}:{seq_id}", in_turn)

    def ordered(
        route: str, shape: type[M], work: Callable[[ModelRecord, M], Awaitable[Result]], *, saves: bool = False
    ) -> None:
        @router.post(route)
        async def submit(body: _ToModel) -> Any:
            return in_order(body.model_id, body.seq_id, lambda model: work(model, _read(shape, body)), saves=saves)

    async def no_download(*_: Any) -> Result:
        raise RequestError("Use save_weights_for_sampler: its folder in the server's weights/ is a peft adapter.")

    ordered("/optim_step", types.OptimStepRequest, service.optim_step)
    ordered("/save_weights", types.SaveWeightsRequest, service.save_weights, saves=True)
    ordered("/save_weights_for_sampler", types.SaveWeightsForSamplerRequest, service.save_for_sampler, saves=True)
    ordered("/save_weights_external", _ToModel, no_download)

    @router.post("/forward_backward")
    async def forward_backward(request: Request) -> Any:
        try:
            body = pb.ForwardBackwardRequest.FromString(await request.body())
        except DecodeError as error:
            raise RequestError("This is not the protobuf that the tinker SDK 0.43 sends. Use that version.") from error
        return in_order(body.model_id, body.seq_id, partial(service.forward_backward, request=body))

    @router.post("/create_model")
    async def create(body: types.CreateModelRequest) -> Any:
        return accept(f"{body.session_id}:create:{body.model_seq_id}", partial(service.create, body))

    @router.post("/load_weights")
    async def load(body: types.LoadWeightsRequest) -> Any:
        return accept(f"{body.session_id}:create:{body.model_seq_id}", partial(service.load, body))

    @router.post("/unload_model")
    async def unload(body: types.UnloadModelRequest) -> Any:
        return accept(f"{body.model_id}:unload", partial(service.unload, body.model_id))

    @router.post("/asample")
    async def sample(body: types.SampleRequest) -> Any:
        request_id = f"{body.sampling_session_id}:{body.seq_id}"
        sequences = [f"{request_id}:{number}" for number in range(min(body.num_samples, MOST_SAMPLES))]
        return accept(request_id, partial(service.sample, body)) | {"sample_sequence_ids": sequences}

    @router.post("/retrieve_future")
    async def retrieve(body: types.FutureRetrieveRequest) -> Response:
        try:
            result = await service.session(body.request_id).result(body.request_id, _HOLD_SECONDS)
        except RequestError as error:
            result = failure(error)
        if result is None:
            return JSONResponse({"type": "try_again", "request_id": body.request_id, "queue_state": "active"}, 408)
        return (
            Response(result, media_type="application/x-protobuf") if isinstance(result, bytes) else JSONResponse(result)
        )

    return router


def _read(shape: type[M], body: pydantic.BaseModel) -> M:
    try:
        return shape.model_validate(body.model_dump())
    except pydantic.ValidationError as error:
        raise RequestError(describe(error)) from error


def _refusal(request: Request, error: Exception) -> Response:
    """Never a 5xx, on which the SDK tries again for minutes."""
    if isinstance(error, HTTPException):
        error = RequestError(f"This server does not have {request.method} {request.url.path}.", status=404)
    elif isinstance(error, RequestValidationError):
        faults = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        error = RequestError(f"This is not what the tinker SDK 0.43 sends. {faults}")
    return JSONResponse({"detail": str(error)}, error.status if isinstance(error, RequestError) else 400)
