"""The contract of a model adapter, on each family in the layout in which it is published."""

from functools import partial

import peft
import pytest
import torch

from longrein.models.adapters.base import ModelAdapter, model_adapter_for
from longrein.models.adapters.gemma4 import Gemma4Adapter
from longrein.models.adapters.gpt_oss import GptOssAdapter
from longrein.models.adapters.llama4 import Llama4Adapter
from longrein.models.adapters.multimodal import MultimodalAdapter
from longrein.models.adapters.qwen3_5 import Qwen35Adapter
from longrein.models.lora import target_layers
from longrein.models.tree_attention import empty_model, load_model
from longrein.trainer.backends.torch_common.adapter_config import adapter_config_for
from longrein.trainer.config import Lora
from longrein.types.errors import LongreinError
from longrein.types.inputs import ModelInput
from longrein.types.media import MediaSpan
from longrein.types.turns import as_ids
from tests.support.engines import read_weights
from tests.support.models import write_model
from tests.trainer import published

FAMILIES = {
    "Qwen2.5": (published.qwen2_5, ModelAdapter, []),
    "Qwen3.5": (published.qwen3_5, Qwen35Adapter, []),
    "Qwen3.6 MoE": (partial(published.qwen3_6, moe=True), Qwen35Adapter, [0, 1]),
    "gpt-oss": (published.gpt_oss, GptOssAdapter, [0, 1]),
    "Gemma 4 MoE": (published.gemma4_moe, Gemma4Adapter, [0, 1]),
    "Llama 4": (published.llama4, Llama4Adapter, [1, 3]),
    "Mistral 3": (published.mistral3, MultimodalAdapter, []),
    "Mixtral": (partial(write_model, kind="mixtral", num_local_experts=4), ModelAdapter, [0, 1]),
    "GLM-4.5": (published.glm4_5, ModelAdapter, [1, 2]),
}
"""For each family: how to write a checkpoint, its adapter, and the layers whose routers can be replayed."""
IDS = torch.arange(5, 17)[None]


@pytest.fixture(scope="module", params=FAMILIES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def folder(name, tmp_path_factory):
    return FAMILIES[name][0](tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def family(folder):
    return model_adapter_for(load_model(folder, torch.float32))


def test_a_model_gets_its_familys_adapter(name, family):
    assert type(family) is FAMILIES[name][1]


def test_text_is_taken_and_media_is_refused(family):
    family.check_input(ModelInput(as_ids([5, 6, 7])))
    image = MediaSpan(start=1, length=2, content_hash="0" * 64)
    with pytest.raises(LongreinError, match="training backend"):
        family.check_input(ModelInput(as_ids([5, 6, 6]), (image,)))


@torch.no_grad()
def test_the_position_ids_of_a_sequence_are_the_models_own(family):
    def logits_at(text_positions):
        return family.model(
            IDS, position_ids=family.position_ids(text_positions), attention_mask=torch.ones_like(IDS)
        ).logits

    text_positions = torch.arange(IDS.shape[1])[None]
    torch.testing.assert_close(logits_at(text_positions), family.model(IDS).logits)
    assert not torch.allclose(logits_at(3 * text_positions), logits_at(text_positions), atol=1e-4)


def test_the_routers_are_found_with_or_without_weights(name, folder, family):
    for routers in (family.routers(), model_adapter_for(empty_model(folder)).routers()):
        assert [router.layer for router in routers] == FAMILIES[name][2]
        assert all(router.expert_count in (4, 8) for router in routers)


def test_lora_adapts_the_layers_that_peft_would(folder):
    model = empty_model(folder)
    config = adapter_config_for(model_adapter_for(model), Lora(), "tokens")
    ours = set(target_layers(model, config))
    peft.inject_adapter_in_model(peft.LoraConfig(**config), model)
    assert ours and ours == {name for name, module in model.named_modules() if hasattr(module, "lora_A")}


@torch.no_grad()
def test_a_routers_logits_are_those_that_it_chooses_by(name, family):
    assert len(family.experts()) == len(FAMILIES[name][2])
    rows = torch.randn(5, family.model.config.get_text_config().hidden_size)
    for router in family.routers():
        results = router.module(rows)
        if name == "Gemma 4 MoE":
            torch.testing.assert_close(router.logits(rows).softmax(1), results[0])
        chosen = results[0].argmax(1, keepdim=True) if name == "Llama 4" else results[2]
        scores = router.logits(rows).sigmoid() + getattr(router.module, "e_score_correction_bias", 0)
        assert torch.equal(scores.topk(chosen.shape[1]).indices.sort().values, chosen.sort().values)


def test_the_untrained_parts_are_all_that_is_outside_the_language_model(folder, family):
    language_model = ("model.language_model.", "model.layers.", "model.embed_tokens.", "model.norm.", "lm_head.")
    language_model += ("language_model.",)
    loaded = family.model.state_dict()
    for tensor_name in read_weights(folder):
        if tensor_name.startswith(language_model):
            assert not family.is_untrained_part(tensor_name)
        else:
            assert family.is_untrained_part(tensor_name) or tensor_name in loaded
