"""The client for each API that an engine may speak."""

from longrein.engines.client import Api, EngineClient
from longrein.engines.sglang import SGLangClient
from longrein.engines.vllm import VllmClient

CLIENTS: dict[Api, type[EngineClient]] = {"sglang": SGLangClient, "vllm": VllmClient}
