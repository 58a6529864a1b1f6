"""Tinker's protobuf payloads: a batch comes in, and logprobs or samples go out.

What comes in is checked here, before any rank sees it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tinker.proto import tinker_public_pb2 as pb

from longrein.engines.generation import Generation
from longrein.tinker.losses import CLIP_HIGH, CLIP_LOW, LOSSES
from longrein.tinker.protocol import Datum, Float32Array
from longrein.types.errors import RequestError, suggest
from longrein.types.turns import Ids, as_ids

NO_STABLE_REINFORCE = (
    "Tinker has not published how stable_reinforce is computed, so this server does not have it. "
    'Use loss_fn="cispo" or "importance_sampling", and sample without record_stability_info.'
)
TEXT_ONLY = "This server takes only text, and no images or audio."
_DTYPES = {pb.DTYPE_FLOAT32: "<f4", pb.DTYPE_INT64: "<i8", pb.DTYPE_INT32: "<i4"}


@dataclass(frozen=True, kw_only=True)
class TokenLimits:
    """The base model's vocabulary size and context length, which bound what a client may send."""

    vocabulary: int
    context: int

    def checked_ids(self, values: Any, what: str) -> Ids:
        """Return the values as token ids. Refuse any that the model cannot take, calling them `what`."""
        array = np.asarray(values)
        if not 0 < len(array) <= self.context:
            raise RequestError(f"{what} has {len(array)} tokens, and must have from 1 to {self.context}.")
        if array.dtype.kind != "i" or not array.size or array.min() < 0 or array.max() >= self.vocabulary:
            raise RequestError(f"{what} must have token ids from 0 to {self.vocabulary - 1}. Is it this model's?")
        return as_ids(array)


def read_loss_config(request: pb.ForwardBackwardRequest) -> dict[str, float]:
    """Check the request's loss, and return its `loss_fn_config` with the defaults filled in."""
    name = request.loss_fn
    if name == "stable_reinforce":
        raise RequestError(NO_STABLE_REINFORCE)
    if name not in LOSSES:
        raise RequestError(f"There is no loss_fn {name!r}. {suggest(name, list(LOSSES))}")
    settings = dict(LOSSES[name].defaults)
    for key in [*request.loss_fn_config, *request.loss_fn_config_v2]:
        if key not in settings:
            known = ", ".join(settings) or "none"
            raise RequestError(f"{name} has no {key!r} in its loss_fn_config. It takes: {known}.")
        # The SDK puts every value in the second map, and the numbers in the first as well.
        settings[key] = request.loss_fn_config.get(key, math.nan)
        if not settings[key] >= 0:
            raise RequestError(f"{key} must be a number, and not negative.")
    if not settings.get(CLIP_LOW, 0) <= 1 <= settings.get(CLIP_HIGH, 1):
        raise RequestError(
            "The clip thresholds bound the ratio itself, so they lie either side of 1, as 0.8 and 1.2 do."
        )
    return settings


def read_data(request: pb.ForwardBackwardRequest, limits: TokenLimits) -> list[Datum]:
    """Decode and check the request's datums."""
    if not request.data:
        raise RequestError("The request has no datums.")
    data = []
    for index, datum in enumerate(request.data):
        try:
            data.append(_read_datum(datum, request.loss_fn, limits))
        except (RequestError, ValueError, LookupError) as error:
            raise RequestError(f"Datum {index} of this request: {error}") from error
    return data


def write_output(logprobs: Sequence[Float32Array], loss: float) -> bytes:
    """Encode the result of a forward pass: each datum's logprobs, and the summed loss."""
    output = pb.ForwardBackwardOutput(loss_fn_output_type="ArrayRecord", metrics={"loss:sum": loss})
    for values in logprobs:
        tensor = pb.BatchedTensor(
            data=values.tobytes(),
            offsets=np.array([0, values.nbytes], "<i8").tobytes(),
            dtype=pb.DTYPE_FLOAT32,
            trailing_shape=values.shape[1:],
        )
        output.loss_fn_outputs.add(num_datums=1, fields={"logprobs": tensor})
    return output.SerializeToString()


def write_samples(replies: Sequence[Generation], prompt_logprobs: Float32Array | None) -> bytes:
    """Encode the result of a `sample` request."""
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
            pairs = np.array(reply.alternatives)  # The shape is [tokens, k, 2], for a logprob and an id.
            top = sequence.topk_sampled_logprobs
            top.length, top.k = pairs.shape[:2]
            top.logprobs = pairs[..., 0].astype("<f4").tobytes()
            top.token_ids = as_ids(pairs[..., 1]).tobytes()
    return response.SerializeToString()


def _read_datum(datum: pb.Datum, loss_name: str, limits: TokenLimits) -> Datum:
    if any(chunk.WhichOneof("chunk") != "encoded_text" for chunk in datum.model_input):
        raise RequestError(TEXT_ONLY)
    encoded_ids = b"".join(chunk.encoded_text.tokens for chunk in datum.model_input)
    ids = limits.checked_ids(np.frombuffer(encoded_ids, "<i4"), "model_input")
    inputs = {key: _read_tensor(tensor) for key, tensor in datum.loss_fn_inputs.items()}
    _check_input_names(list(inputs), loss_name)

    shape: tuple[int, ...] = (len(ids),)
    if LOSSES[loss_name].takes_several_targets:
        shape += inputs["target_tokens"].shape[1:2]
    for key, values in inputs.items():
        if values.shape != shape:
            raise RequestError(f"{key} has the shape {list(values.shape)}, and model_input calls for {list(shape)}.")
        if not np.isfinite(values).all():
            raise RequestError(f"{key} has a value that is not finite.")
    targets = limits.checked_ids(inputs.pop("target_tokens"), "target_tokens")
    return Datum(ids=ids, targets=targets, inputs={key: values.astype(np.float32) for key, values in inputs.items()})


def _check_input_names(given: list[str], loss_name: str) -> None:
    required = ("target_tokens", *LOSSES[loss_name].required_inputs)
    known = required + LOSSES[loss_name].optional_inputs
    for key in given:
        if key not in known:
            raise RequestError(f"loss_fn_inputs has {key!r}, and {loss_name} takes {', '.join(known)}.")
    for key in required:
        if key not in given:
            raise RequestError(f"loss_fn_inputs lacks {key!r}, and {loss_name} takes {', '.join(known)}.")


def _read_tensor(tensor: pb.Tensor) -> NDArray[Any]:
    """Decode a tensor that is either dense or in compressed sparse rows."""
    dtype = _DTYPES[tensor.dtype]
    if not tensor.HasField("sparse_csr"):
        return np.frombuffer(tensor.dense, dtype).reshape(tensor.shape or -1)
    sparse = tensor.sparse_csr
    dense = np.zeros(tuple(tensor.shape), dtype)
    row_lengths = np.diff(np.frombuffer(sparse.crow_indices, "<i8"))
    rows = np.arange(len(dense)).repeat(row_lengths)
    columns = np.frombuffer(sparse.col_indices, "<i8")
    dense[rows, columns] = np.frombuffer(sparse.values, dtype)
    return dense
