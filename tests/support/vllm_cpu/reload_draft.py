"""Builds vLLM's model and draft from the flags of `vllm serve`, and sends one call to their worker extension.

vLLM's model runner for a CPU cannot speculate, so no server can be started for this. It prints, as JSON, the checksums
of the draft before and after the call, and those of a fresh one that is loaded from the second folder.
"""

import hashlib
import json
import sys
import tempfile

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.model_executor.model_loader import get_model
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model


def config_of(folder, flags):
    arguments = make_arg_parser(FlexibleArgumentParser()).parse_args(["--model", folder, *flags])
    return AsyncEngineArgs.from_cli_args(arguments).create_engine_config()


def load_draft(config):
    with set_current_vllm_config(config):
        return load_eagle_model(get_model(vllm_config=config), config)


def checksums(module):
    return {
        name: hashlib.sha256(tensor.detach().float().numpy().tobytes()).hexdigest()
        for name, tensor in module.named_parameters()
    }


def main(call, first, second, *flags):
    VllmConfig._validate_model_runner = lambda _: None  # No runner is built.
    config = config_of(first, flags)
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/meet", 0, "gloo")
        initialize_model_parallel()
    draft = load_draft(config)
    worker = resolve_obj_by_qualname(config.parallel_config.worker_extension_cls)()
    vars(worker).update(vllm_config=config, device=torch.device("cpu"), get_draft_model=lambda: draft)
    results = {"before": checksums(draft)}
    call = json.loads(call)
    getattr(worker, call["method"])(**call["kwargs"])
    results["after"] = checksums(draft)
    results["fresh"] = checksums(load_draft(config_of(second, flags)))
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
