"""The client for each API that an engine may speak."""

from longrein.engines.clients.base import EngineApi, EngineClient
from longrein.engines.clients.sglang import SGLangClient
from longrein.engines.clients.vllm import VllmClient

CLIENTS: dict[EngineApi, type[EngineClient]] = {"sglang": SGLangClient, "vllm": VllmClient}
