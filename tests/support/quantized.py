"""Quantized models as others make and read them: compressed-tensors, and transformers on top of it."""

import json

import safetensors.torch
import torch
import transformers

from tests.support.engines import read_weights


def scheme_of(quantization, block):
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    if quantization == "int4":
        weights = QuantizationArgs(num_bits=4, type="int", strategy="group", group_size=block[1])
    elif block is None:
        weights = QuantizationArgs(num_bits=8, type="float", strategy="channel")
    else:
        weights = QuantizationArgs(num_bits=8, type="float", strategy="block", block_structure=block)
    return QuantizationScheme(targets=["Linear"], weights=weights)


def compressed(weights, quantization, block, scales=None):
    """Return what compressed-tensors stores for a matrix. With no `scales`, it works them out in the weights' dtype."""
    from compressed_tensors.compressors import FloatQuantizationCompressor, PackedQuantizationCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = scheme_of(quantization, block)
    if scales is None:
        height, width = block or (1, weights.shape[1])
        blocks = weights.view(weights.shape[0] // height, height, -1, width)
        scales, _ = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights)
    compressor = PackedQuantizationCompressor if quantization == "int4" else FloatQuantizationCompressor
    return compressor.compress({"weight": weights, "weight_scale": scales}, scheme)


def as_release(folder, quantization, block):
    """Quantize the projections of the bf16 model in a folder, as llm-compressor does."""
    tensors = read_weights(folder)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        stored = compressed(tensors.pop(name), quantization, block)
        tensors |= {name.removesuffix("weight") + key: tensor for key, tensor in stored.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized" if quantization == "int4" else "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": scheme_of(quantization, block).model_dump(mode="json")},
        "ignore": ["lm_head", r"re:.*\.gate$"],
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def dequantized_by_transformers(folder):
    """Load a quantized model with none of our code, as bf16 values in fp32."""
    method = json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"]
    reading = transformers.FineGrainedFP8Config if method == "fp8" else transformers.CompressedTensorsConfig
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=reading(dequantize=True), dtype=torch.bfloat16, output_loading_info=True
    )
    assert not report["missing_keys"]
    plain = transformers.AutoModelForCausalLM.from_config(model.config, dtype=torch.float32)  # Its buffers stay fp32.
    plain.load_state_dict({name: tensor.bfloat16() for name, tensor in model.state_dict().items()})
    return plain.eval()


def assert_same_bytes(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert (ours[name].dtype, ours[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(ours[name].flatten().view(torch.uint8), tensor.flatten().view(torch.uint8)), name
