"""The three payloads that travel as protobuf. What comes in is checked here, before any rank sees it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tinker.proto import tinker_public_pb2 as pb

from longrein.engines.generation import Generation
from longrein.tinker.losses import LOSSES
from longrein.tinker.protocol import Datum, Float32Array
from longrein.types.errors import RequestError, suggest
from longrein.types.turns import Ids, as_ids

NO_STABLE_REINFORCE = (
    "Tinker has not published how stable_reinforce is computed, so this server does not have it. "
    'Use loss_fn="cispo" or "importance_sampling", and sample without record_stability_info.'
)
TEXT_ONLY = "This server takes only text, and no images or audio."
_DTYPES = {pb.DTYPE_FLOAT32: "<f4", pb.DTYPE_INT64: "<i8", pb.DTYPE_INT32: "<i4"}


@dataclass(frozen=True)
class Limits:
    vocabulary: int
    context: int

    def tokens(self, values: Any, what: str) -> Ids:
        array = np.asarray(values)
        if not 0 < len(array) <= self.context:
            raise RequestError(f"{what} has {len(array)} tokens, and must have from 1 to {self.context}.")
        if array.dtype.kind != "i" or not array.size or array.min() < 0 or array.max() >= self.vocabulary:
            raise RequestError(f"{what} must have token ids from 0 to {self.vocabulary - 1}. Is it this model's?")
        return as_ids(array)


def read_loss(request: pb.ForwardBackwardRequest) -> dict[str, float]:
    """Its whole `loss_fn_config`."""
    if (name := request.loss_fn) not in LOSSES:
        unknown = f"There is no loss_fn {name!r}. {suggest(name, list(LOSSES))}"
        raise RequestError(NO_STABLE_REINFORCE if name == "stable_reinforce" else unknown)
    settings = dict(LOSSES[name].defaults)
    for key in [*request.loss_fn_config, *request.loss_fn_config_v2]:
        if key not in settings:
            raise RequestError(
                f"{name} has no {key!r} in its loss_fn_config. It takes: {', '.join(settings) or 'none'}."
            )
        settings[key] = request.loss_fn_config.get(key, math.nan)  # Only numbers are in this one.
        if not settings[key] >= 0:
            raise RequestError(f"{key} must be a number, and not negative.")
    if not settings.get("clip_low_threshold", 0) <= 1 <= settings.get("clip_high_threshold", 1):
        raise RequestError(
            "The clip thresholds bound the ratio itself, so they lie either side of 1, as 0.8 and 1.2 do."
        )
    return settings


def read_data(request: pb.ForwardBackwardRequest, limits: Limits) -> list[Datum]:
    if not request.data:
        raise RequestError("The request has no datums.")
    data = []
    for number, datum in enumerate(request.data):
        try:
            data.append(_datum(datum, request.loss_fn, limits))
        except (RequestError, ValueError, LookupError) as error:
            raise RequestError(f"Datum {number} of this request: {error}") from error
    return data


def write_output(logprobs: Sequence[Float32Array], loss: float) -> bytes:
    output = pb.ForwardBackwardOutput(loss_fn_output_type="ArrayRecord", metrics={"loss:sum": loss})
    for each in logprobs:
        offsets = np.array([0, each.nbytes], "<i8").tobytes()
        tensor = pb.BatchedTensor(
            data=each.tobytes(), offsets=offsets, dtype=pb.DTYPE_FLOAT32, trailing_shape=each.shape[1:]
        )
        output.loss_fn_outputs.add(num_datums=1, fields={"logprobs": tensor})
    return output.SerializeToString()


def write_samples(replies: Sequence[Generation], prompt_logprobs: Float32Array | None) -> bytes:
    response = pb.SampleResponse(prompt_cache_hit_tokens=replies[0].cached_tokens)
    if prompt_logprobs is not None:
        response.prompt_logprobs = prompt_logprobs.tobytes()
    for reply in replies:
        sequence = response.sequences.add(
            stop_reason=pb.STOP_REASON_LENGTH if reply.finish_reason == "length" else pb.STOP_REASON_STOP,
            tokens=as_ids(reply.ids).tobytes(),
            logprobs=np.array(reply.logprobs, "<f4").tobytes(),
        )
        if reply.alternatives:
            pairs, top = np.array(reply.alternatives), sequence.topk_sampled_logprobs
            top.length, top.k = pairs.shape[:2]
            top.logprobs, top.token_ids = pairs[..., 0].astype("<f4").tobytes(), as_ids(pairs[..., 1]).tobytes()
    return response.SerializeToString()


def _datum(datum: pb.Datum, name: str, limits: Limits) -> Datum:
    if any(chunk.WhichOneof("chunk") != "encoded_text" for chunk in datum.model_input):
        raise RequestError(TEXT_ONLY)
    text = b"".join(chunk.encoded_text.tokens for chunk in datum.model_input)
    ids, needed = limits.tokens(np.frombuffer(text, "<i4"), "model_input"), ("target_tokens", *LOSSES[name].required)
    inputs = {key: _array(tensor) for key, tensor in datum.loss_fn_inputs.items()}
    known = needed + LOSSES[name].optional
    for key in (set(needed) - set(inputs)) | (set(inputs) - set(known)):
        fault = "has" if key in inputs else "lacks"
        raise RequestError(f"loss_fn_inputs {fault} {key!r}, and {name} takes {', '.join(known)}.")
    shape = (len(ids), *inputs["target_tokens"].shape[1 : 1 + (name == "cross_entropy")])
    for key, values in inputs.items():
        if values.shape != shape:
            raise RequestError(f"{key} has the shape {list(values.shape)}, and model_input calls for {list(shape)}.")
        if not np.isfinite(values).all():
            raise RequestError(f"{key} has a value that is not finite.")
    targets = limits.tokens(inputs.pop("target_tokens"), "target_tokens")
    return Datum(ids=ids, targets=targets, inputs={key: values.astype(np.float32) for key, values in inputs.items()})


def _array(tensor: pb.Tensor) -> NDArray[Any]:
    dtype, sparse = _DTYPES[tensor.dtype], tensor.sparse_csr
    if not tensor.HasField("sparse_csr"):
        return np.frombuffer(tensor.dense, dtype).reshape(tensor.shape or -1)
    dense = np.zeros(tuple(tensor.shape), dtype)
    rows = np.arange(len(dense)).repeat(np.diff(np.frombuffer(sparse.crow_indices, "<i8")))
    dense[rows, np.frombuffer(sparse.col_indices, "<i8")] = np.frombuffer(sparse.values, dtype)
    return dense
