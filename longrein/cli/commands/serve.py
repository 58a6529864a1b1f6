"""`longrein serve`."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from longrein.cli.options import Host, ModelOption, Port
from longrein.cli.signals import run_interruptibly
from longrein.types.errors import LongreinError


def serve(
    model: ModelOption,
    sglang: Annotated[
        list[str] | None,
        Option(metavar="URL", help="A running SGLang. With no engine given, the built-in one starts."),
    ] = None,
    vllm: Annotated[list[str] | None, Option(metavar="URL", help="A running vLLM.")] = None,
    chat_template: Annotated[Path | None, Option(metavar="FILE", help="Replaces the model's template.")] = None,
    chat_template_kwargs: Annotated[
        str | None, Option(metavar="JSON", help='Arguments for the template, such as {"enable_thinking": false}.')
    ] = None,
    history: Annotated[Literal["sent", "sampled"], Option(help="Which form of its turns the model sees.")] = "sent",
    host: Host = "127.0.0.1",
    port: Port = 8000,
    run_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Where episodes are kept.", show_default="runs/serve-MODEL")
    ] = None,
    keep_gb: Annotated[
        float | None, Option(min=1e-4, metavar="GB", help="Delete the oldest episodes and log lines beyond this.")
    ] = None,
    expire_after: Annotated[
        float | None, Option(min=0.1, metavar="SECONDS", help="End episodes that get no call or reward for so long.")
    ] = None,
    otlp: Annotated[str | None, Option(metavar="URL", help="An OpenTelemetry collector, for episodes' traces.")] = None,
) -> None:
    """Serve OpenAI's, Anthropic's and Gemini's APIs, and record the exact tokens of every call."""
    from longrein.orchestrator.commands.serve import ServeOptions, default_run_dir, serve
    from longrein.runtime.run_folder import ADMIN_KEY_VARIABLE

    folder = run_dir or default_run_dir(model)
    key = f"${ADMIN_KEY_VARIABLE}" if os.environ.get(ADMIN_KEY_VARIABLE) else folder / "admin.key"

    def on_ready(url: str) -> None:
        print(f"Serving {model} at {url}/v1\nEpisodes go to {folder}. The admin key is in {key}.", flush=True)

    options = ServeOptions(
        model=model,
        run_dir=folder,
        host=host,
        port=port,
        sglang=sglang or (),
        vllm=vllm or (),
        chat_template=chat_template,
        chat_template_kwargs=_read_template_arguments(chat_template_kwargs or "{}"),
        history=history,
        keep_gb=keep_gb,
        expire_after=expire_after,
        otlp=otlp,
    )
    run_interruptibly(serve(options, on_ready))


def _read_template_arguments(text: str) -> dict[str, Any]:
    import msgspec

    try:
        return msgspec.json.decode(text, type=dict)
    except msgspec.DecodeError as error:
        example = """'{"enable_thinking": false}'"""
        raise LongreinError(f"--chat-template-kwargs takes a JSON object, such as {example}. {error}") from error
