"""The routes of Tinker's `RestClient`, which list, expire and delete what has been saved."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, TypeVar

import msgspec
from fastapi import APIRouter, Body, Query

from longrein.tinker.checkpoints import CheckpointKind, ModelRecord, TinkerCheckpoint
from longrein.tinker.service import TinkerService

_ItemT = TypeVar("_ItemT")
_PageBound = Annotated[int, Query(ge=0)]


def listing_routes(service: TinkerService) -> APIRouter:
    """Make the routes. Their handlers read files, so they are plain functions, which FastAPI runs in threads."""
    router = APIRouter()
    checkpoints = service.checkpoints

    @router.post("/weights_info")
    def weights_info(tinker_path: Annotated[str, Body(embed=True)]) -> Any:
        spec = checkpoints.model(checkpoints.find(tinker_path).model_id).spec
        return {"base_model": service.base.name, "is_lora": True, "lora_rank": spec.rank} | msgspec.structs.asdict(spec)

    @router.get("/training_runs")
    def list_runs(limit: _PageBound = 20, offset: _PageBound = 0) -> Any:
        return _page("training_runs", checkpoints.models(), partial(_run_json, service), limit, offset)

    @router.get("/training_runs/{model}")
    def get_run(model: str) -> Any:
        return _run_json(service, checkpoints.model(model))

    @router.get("/checkpoints")
    def list_all_checkpoints(limit: _PageBound = 100, offset: _PageBound = 0) -> Any:
        return _page("checkpoints", checkpoints.listed(), partial(_checkpoint_json, service), limit, offset)

    @router.get("/training_runs/{model}/checkpoints")
    def list_checkpoints(model: str) -> Any:
        return {"checkpoints": [_checkpoint_json(service, checkpoint) for checkpoint in checkpoints.listed(model)]}

    @router.put("/training_runs/{model}/checkpoints/{kind}/{name}/ttl")
    def set_ttl(model: str, kind: str, name: str, ttl_seconds: Annotated[int | None, Body(embed=True)] = None) -> None:
        checkpoints.set_ttl(f"tinker://{model}/{kind}/{name}", ttl_seconds)

    @router.delete("/training_runs/{model}/checkpoints/{kind}/{name}")
    def delete_checkpoint(model: str, kind: str, name: str) -> None:
        checkpoints.delete(f"tinker://{model}/{kind}/{name}")

    return router


def _checkpoint_json(service: TinkerService, checkpoint: TinkerCheckpoint) -> dict[str, Any]:
    files = [file for file in service.checkpoints.folder(checkpoint.path).iterdir() if not file.is_symlink()]
    return {
        "base_model": service.base.name,
        "checkpoint_id": f"{checkpoint.kind}/{checkpoint.name}",
        "checkpoint_type": "training" if checkpoint.kind == "weights" else "sampler",
        "tinker_path": checkpoint.path,
        "time": checkpoint.time,
        "expires_at": checkpoint.expires,
        "size_bytes": sum(file.stat().st_size for file in files),
        "user_metadata": checkpoint.user_metadata,
    }


def _run_json(service: TinkerService, record: ModelRecord) -> dict[str, Any]:
    newest_first = service.checkpoints.listed(record.id)

    def newest(kind: CheckpointKind) -> dict[str, Any] | None:
        for checkpoint in newest_first:
            if checkpoint.kind == kind:
                return _checkpoint_json(service, checkpoint)
        return None

    return {
        "base_model": service.base.name,
        "training_run_id": record.id,
        "model_owner": "admin",
        "is_lora": True,
        "lora_rank": record.spec.rank,
        "last_request_time": newest_first[0].time if newest_first else record.created,
        "last_checkpoint": newest("weights"),
        "last_sampler_checkpoint": newest("sampler_weights"),
        "user_metadata": record.user_metadata,
    }


def _page(key: str, items: Sequence[_ItemT], to_json: Callable[[_ItemT], Any], limit: int, offset: int) -> Any:
    return {
        key: [to_json(item) for item in items[offset : offset + limit]],
        "cursor": {"offset": offset, "limit": limit, "total_count": len(items)},
    }
