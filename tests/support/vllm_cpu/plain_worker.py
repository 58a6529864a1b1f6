"""What stands in for vLLM's GPU worker: the transformers model, run over each whole sequence."""

import numpy as np
import peft
import torch
from transformers import AutoModelForCausalLM
from vllm.model_executor.model_loader.weight_checksum import compute_tensor_digests
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase


class Worker(WorkerBase):
    def load_model(self, **_):
        torch.manual_seed(self.model_config.seed)
        self.requests = {}
        self.adapted = {}
        self.reload_weights(weights_path=self.model_config.model)

    def reload_weights(self, weights_path):
        self.model = AutoModelForCausalLM.from_pretrained(weights_path, dtype=torch.float32)

    def compute_weight_checksums(self):
        return {f"dp0:pp0:pcp0:tp0:{name}": digest for name, digest in compute_tensor_digests(self.model).items()}

    def add_lora(self, request):
        base = AutoModelForCausalLM.from_pretrained(self.model_config.model, dtype=torch.float32)
        self.adapted[request.lora_int_id] = peft.PeftModel.from_pretrained(base, request.lora_path)
        return True

    def execute_model(self, step):
        for name in step.finished_req_ids:
            self.requests.pop(name, None)
        computed = dict(
            zip(step.scheduled_cached_reqs.req_ids, step.scheduled_cached_reqs.num_computed_tokens, strict=True)
        )
        for new in step.scheduled_new_reqs:
            self.requests[new.req_id] = list(new.prefill_token_ids), new
            computed[new.req_id] = new.num_computed_tokens
        names = list(step.num_scheduled_tokens)
        sampled = []
        rows = []
        for name in names:
            ids, request = self.requests[name]
            token, logprobs = self._sample(ids, request)
            sampled.append([token] if computed[name] + step.num_scheduled_tokens[name] >= len(ids) else [])
            ids += sampled[-1]
            rows.append((listed := [token, *logprobs.topk(20).indices.tolist()], logprobs[listed].tolist()))
        lists = LogprobsLists(*map(np.array, zip(*rows, strict=True)), np.ones(len(rows), int)) if rows else None
        self.output = ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled, logprobs=lists)
        return self.output

    @torch.no_grad()
    def _sample(self, ids, request):
        model = self.adapted[request.lora_request.lora_int_id] if request.lora_request else self.model
        raw = model(torch.tensor([ids]), logits_to_keep=1).logits[0, -1]
        temperature = request.sampling_params.temperature
        scaled = raw / (temperature or 1)
        token = scaled.softmax(0).multinomial(1) if temperature else raw.argmax()
        return int(token), (scaled if self.model_config.logprobs_mode == "processed_logprobs" else raw).log_softmax(0)

    def get_kv_cache_layer_configs(self):
        spec = AttentionSpec(block_size=self.cache_config.block_size, num_kv_heads=1, head_size=8, dtype=torch.float32)
        return {"layer": FullAttentionManager.layer_config(spec)}

    def get_supported_kv_cache_layouts(self):
        return ["LBHNC"]

    def determine_available_memory(self):
        return 2**22

    def get_supported_tasks(self):
        return ("generate",)

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)

    def _nothing(self, *_, **__):
        pass

    init_device = initialize_from_config = synchronize_device = reset_encoder_cache = sleep = wake_up = _nothing
