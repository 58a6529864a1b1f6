"""The length of episode that the doctor plans for, and whether the model and the engine allow it."""

from longrein.diagnostics.doctor.configs import AnyConfig, starting_engines
from longrein.diagnostics.doctor.memory import numeric_flag
from longrein.diagnostics.doctor.results import CheckResults
from longrein.engines.config import BuiltinEngine, Engine
from longrein.orchestrator.config import RunConfig

_LONG_EPISODE = 32768
_CONTEXT_FLAGS = ("--context-length", "--max-model-len")


def default_context(config: AnyConfig, positions: int | None, *, on_gpus: bool) -> int:
    """Return the tokens of a long episode, for when `--context` is not given."""
    limits = [positions, _LONG_EPISODE if on_gpus else config.trainer.tokens_per_pass(on_gpu=False)]
    if isinstance(config, RunConfig):
        limits.append(_engine_context(config.engine))
    return min(limit for limit in limits if limit)


def check_context(results: CheckResults, config: AnyConfig, positions: int | None, context: int | None) -> None:
    """Check that the model has the positions that are asked of it, and that the engine allows `--context`."""
    run = starting_engines(config)
    asked: dict[str, float | None] = {"--context": context}
    if run is not None:
        asked["engine.args"] = numeric_flag(run.engine, *_CONTEXT_FLAGS)
    for setting, tokens in asked.items():
        if positions and tokens and tokens > positions:
            text = (
                f"{setting} asks for {tokens:,.0f} tokens, and the model has {positions:,} positions. Lower it, or "
                "use a copy of the model with rope_scaling in its config.json, which the trainer then reads too."
            )
            results.add("context", text, "problem")
            return

    if run is None or context is None:
        return
    limit = _engine_context(run.engine)
    if limit is not None and context > limit:
        setting = "engine.cache_tokens" if isinstance(run.engine, BuiltinEngine) else "its context in engine.args"
        text = f"The engine ends an episode at {limit:,} tokens, short of --context. Raise {setting}."
        results.add("context", text, "warning")


def _engine_context(engine: Engine) -> int | None:
    """Return the bound that the engine's own settings put on a context, if they put one."""
    if isinstance(engine, BuiltinEngine):
        return engine.cache_tokens
    tokens = numeric_flag(engine, *_CONTEXT_FLAGS)
    return int(tokens) if tokens else None
