import json

from longrein.config.base import table_of
from longrein.orchestrator.recovery import backend_of_checkpoint
from longrein.trainer.config import BackendConfig

BACKEND = """
from longrein.trainer.backends.base import Backend

class Mine(Backend):
    threads: int = 1

    def build(self, config, context):
        raise NotImplementedError
"""


def test_a_checkpoint_is_read_by_the_backend_that_wrote_it_with_its_file_and_options(tmp_path):
    (tmp_path / "recovered_backend.py").write_text(BACKEND)
    config = BackendConfig(backend={"kind": f"{tmp_path}/recovered_backend.py:Mine", "threads": 3})
    (tmp_path / "learner.json").write_text(json.dumps({"backend": config.backend.name}))
    setting = backend_of_checkpoint(tmp_path, table_of(config))
    assert BackendConfig(backend=setting).backend.threads == 3


def test_the_checkpoints_backend_holds_over_one_that_the_config_has_named_since(tmp_path):
    (tmp_path / "learner.json").write_text(json.dumps({"backend": "megatron"}))
    assert backend_of_checkpoint(tmp_path, {"backend": "fsdp"}) == "megatron"
