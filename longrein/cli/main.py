"""The commands. Each imports its work only when it runs, so that `--help` and mistakes answer at once."""

import dataclasses
import os
import sys
import traceback
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from longrein.cli import doctor, harness, init, tasks, tinker, training, viewing, watching
from longrein.cli.running import AsJson, ConfigFile, Interrupted, Overrides, RunDir, print_json, run, short
from longrein.runtime.processes import allow_many_files
from longrein.runtime.terminal import guarded_stdout
from longrein.telemetry.console import say
from longrein.telemetry.logs import configure_logs
from longrein.types.errors import LongreinError, first_cause, known_cause

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.add_typer(init.app)
app.add_typer(training.app)
app.add_typer(viewing.app)
app.add_typer(watching.app)
app.add_typer(doctor.app)
app.add_typer(tinker.app)
app.add_typer(harness.app, name="harness")
app.add_typer(tasks.app, name="tasks")

Model = Annotated[str, Option(metavar="NAME_OR_DIR", help="A Hugging Face hub name or folder.")]
PolicyName = Annotated[str | None, Option(metavar="NAME", help="Only this one of the run's policies.")]
Host = Annotated[str, Option(help="The address to listen on.")]
Port = Annotated[int, Option(min=0, max=65535, metavar="N", help="0 picks a free port.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(version("longrein"))
        raise typer.Exit


@app.callback()
def _root(
    context: typer.Context,
    _: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train the model behind an agent without touching the agent."""
    context.with_resource(guarded_stdout())


@app.command("eval")
def evaluate(config: ConfigFile, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Run the config's held-out tasks on its model, with no trainer. Exits with 1 if faults took any episodes."""
    from longrein.cli.display import showing
    from longrein.cli.reports import evaluation_text
    from longrein.config.loading import load_config
    from longrein.orchestrator.commands.evaluate import evaluate
    from longrein.orchestrator.config import RunConfig

    settings = load_config(config, overrides or (), RunConfig)
    with showing(sys.stderr) as progress:
        result = run(evaluate(settings, progress))
    metrics = result.metrics
    if as_json:
        print_json({"run_dir": result.run_dir, "model": result.model, **metrics})
    else:
        print(evaluation_text(result.model, metrics))
        print(f"The episodes are in {short(result.run_dir)}")
    raise typer.Exit(1 if metrics["eval/faults"] else 0)


@app.command()
def serve(
    model: Model,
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
    from longrein.orchestrator.commands.serve import ServeOptions, serve
    from longrein.runtime.run_folder import ADMIN_KEY_VARIABLE

    folder = run_dir or Path("runs", f"serve-{Path(model).resolve().name}")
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
        history=history,
        keep_gb=keep_gb,
        expire_after=expire_after,
        otlp=otlp,
        chat_template_kwargs=_read_template_arguments(chat_template_kwargs or "{}"),
    )
    run(serve(options, on_ready))


def _read_template_arguments(text: str) -> dict[str, Any]:
    import msgspec

    try:
        return msgspec.json.decode(text, type=dict)
    except msgspec.DecodeError as error:
        example = """'{"enable_thinking": false}'"""
        raise LongreinError(f"--chat-template-kwargs takes a JSON object, such as {example}. {error}") from error


@app.command("run", context_settings={"allow_interspersed_args": False})
def run_command(
    command: Annotated[list[str], Argument(metavar="-- COMMAND...", help="Any agent.")],
    gateway: Annotated[str | None, Option(metavar="URL", show_default="the one that serves under ./runs")] = None,
    verify: Annotated[
        str | None, Option(metavar="SHELL", help="Runs afterwards. The reward is 1 if it exits with 0, or else 0.")
    ] = None,
    task: Annotated[str | None, Option(metavar="ID", help="A label for the episode.")] = None,
    group: Annotated[str | None, Option(metavar="ID", help="In online training, episodes to compare it with.")] = None,
) -> None:
    """Run a command as one episode, with its model calls going to a gateway. Exits as the command does."""
    from longrein.gateway.episode_handle import Episode
    from longrein.orchestrator.commands.run_command import reward_from, run_in_episode

    with Episode(gateway, task=task, group=group) as episode:
        code = run_in_episode(episode, command)
    if not episode.close():
        say(f"The command made no model call to {episode.gateway}, so episode {episode.id} is empty and is not scored.")
        code = code or int(verify is not None)
    elif verify is None:
        say(f"Episode {episode.id} is recorded. Its reward goes to {episode.gateway}/episodes/{episode.id}/finish")
    else:
        episode.finish(reward := reward_from(verify))
        say(f"Episode {episode.id} is recorded, with the reward {reward:g}.")
    raise typer.Exit(code)


@app.command()
def engine(
    model: Model,
    settings: Annotated[
        list[str] | None,
        Argument(metavar="[key=value]...", help="Keys of the engine table, such as kind=sglang."),
    ] = None,
    host: Host = "127.0.0.1",
    port: Port = 8100,
    log: Annotated[Path, Option(metavar="FILE", help="The engine's own output.")] = Path("runs/engine.log"),
) -> None:
    """On an inference host: run an engine, and apply the deltas that a trainer sends."""
    from longrein.orchestrator.commands.host_engine import host_engine
    from longrein.orchestrator.partial_configs import load_engine

    def on_ready(url: str, engine_url: str) -> None:
        print(f"Ready for a run with engine.url={url}\nThe engine itself is at {engine_url}", flush=True)

    run(host_engine(load_engine(settings or ()), model, host, port, log, on_ready))


@app.command()
def audit(
    run_dir: RunDir,
    sample: Annotated[int, Option(min=1, metavar="N", help="How many turns to re-score.")] = 64,
    policy: PolicyName = None,
    as_json: AsJson = False,
) -> None:
    """Check that the stored tokens are what was sent and sampled. Exits with 1 if they are not."""
    from longrein.cli.reports import audit_text, audits_text
    from longrein.diagnostics.audit import Audit, audit, audit_each
    from longrein.runtime.run_folder import RunFolder

    def fields(report: Audit) -> dict[str, object]:
        return {"passed": report.passed, **dataclasses.asdict(report)}

    if (folder := RunFolder.existing(run_dir)).names_policies and policy is None:
        reports = audit_each(folder, sample)
        passed, text = all(report.passed for report in reports.values()), audits_text(reports)
        found = {"passed": passed, "policies": {name: fields(report) for name, report in reports.items()}}
    else:
        report = audit(folder.choose_policy(policy, "--policy"), sample)
        passed, text, found = report.passed, audit_text(report), fields(report)
    print_json(found) if as_json else print(text)
    raise typer.Exit(0 if passed else 1)


@app.command()
def export(
    run_dir: RunDir,
    kind: Annotated[
        Literal["jsonl", "parquet", "sft", "model", "adapter"], Option("--format", help="See docs/runs.md.")
    ] = "jsonl",
    output: Annotated[Path | None, Option("--output", "-o", metavar="PATH", show_default="in RUN_DIR/exports")] = None,
    min_reward: Annotated[float | None, Option(help="Only episodes that scored at least this.")] = None,
    step: Annotated[str | None, Option(metavar="N|best|last", help="Of the weights.", show_default="last")] = None,
    policy: PolicyName = None,
    as_json: AsJson = False,
) -> None:
    """Write a run's episodes (JSON lines, token sequences or chats), or its weights (a model or an adapter)."""
    from longrein.diagnostics.export import ExportFormat, export
    from longrein.diagnostics.export_weights import chosen_step, export_weights
    from longrein.runtime.run_folder import RunFolder

    weights = kind in ("model", "adapter")
    if (min_reward if weights else step) is not None:
        raise LongreinError(f"{'--min-reward' if weights else '--step'} has no effect with --format {kind}.")
    folder = RunFolder.existing(run_dir)
    chosen = folder.choose_policy(policy, "--policy") if weights or policy else None
    exports = chosen.subfolder(run_dir / "exports") if chosen else run_dir / "exports"
    if weights and chosen:
        from longrein.orchestrator.checkpoints import Checkpoints
        from longrein.orchestrator.recovery import write_weights

        saved = Checkpoints(folder).versions(chosen.id)
        number, trained = chosen_step(chosen, step or "last", saved)
        path = output or exports / f"{kind}-{number}"
        export_weights(chosen, lambda to: run(write_weights(chosen, trained, to)), path, adapter=kind == "adapter")
        return print_json({"path": path, "step": number}) if as_json else print(f"Wrote step {number} to {path}")
    path = output or exports / ExportFormat(kind).file_name
    rows = export(folder, ExportFormat(kind), path, min_reward, chosen.turn_filter if chosen else None)
    return print_json({"path": path, "rows": rows}) if as_json else print(f"Wrote {rows} rows to {path}")


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Such as that torch is missing.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Each call is one short text, and idle threads spin.
    allow_many_files()
    configure_logs()
    sys.excepthook = lambda _kind, error, _frames: say("".join(traceback.format_exception(error)).rstrip())
    try:
        app()
    except Interrupted as interruption:
        sys.exit(interruption.exit_code)
    except (Exception, BaseExceptionGroup) as error:  # noqa: BLE001
        if (cause := known_cause(error)) is None:
            raise (bug := first_cause(error)) from bug.__cause__  # Without the task groups around it.
        say(f"Error: {cause}")
        sys.exit(1)
