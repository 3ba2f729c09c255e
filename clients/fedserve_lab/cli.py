"""The lab's commands. Heavy libraries load inside them, so that `--help` stays quick."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from fedserve.errors import ConfigError
from fedserve_lab.study import cli as study_cli


def register(app: typer.Typer) -> None:
    app.command()(demo)
    app.command()(simulate)
    study_cli.register(app)


def _option(panel: str, text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, metavar=metavar)


Workers = Annotated[int | None, typer.Option(help="Client processes. Default: one per core.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the final figures as JSON.")]
Seed = Annotated[int, typer.Option(help="Decides everything that is random.")]
_PAIR = "KEY=VALUE"


def demo(
    out: Annotated[Path, typer.Option(help="Folder for the plot and results.")] = Path("out/demo"),
    rounds: Annotated[int, typer.Option(help="Rounds under each rule.")] = 25,
    seed: Seed = 0,
    workers: Workers = None,
    as_json: AsJson = False,
) -> None:
    """Watch 30% of the clients attack FedAvg, then the ensemble. Needs no download.

    Example: fedserve demo --out out/demo
    """
    from fedserve_lab.demo import run_demo

    run_demo(out, rounds, seed, workers, as_json)


# fmt: off
def simulate(
    context: typer.Context,
    out: Annotated[Path, typer.Option(help="Folder for result.json.")] = Path("out/simulation"),
    seed: Seed = 0,
    workers: Workers = None,
    as_json: AsJson = False,
    evaluate_every: Annotated[int | None, typer.Option(
        help="Rounds between tests; 0 tests only the last tenth. Default: 1.")] = None,

    task: Annotated[str | None, _option(
        "Data", "A built-in task or package.module:make_task. Default: fashion-mnist.")] = None,
    task_param: Annotated[list[str] | None, _option(
        "Data", "A parameter of the task. Repeatable.", metavar=_PAIR)] = None,
    data_dir: Annotated[Path | None, _option("Data", "Where the task's data is.")] = None,
    validation_size: Annotated[int | None, _option(
        "Data", "Training examples that the server holds out.")] = None,
    clients: Annotated[int | None, _option("Data", "The size of the population.")] = None,
    non_iid: Annotated[float | None, _option(
        "Data", "From 0 (every client has every class) to 1 (one class each).")] = None,
    dirichlet: Annotated[float | None, _option(
        "Data", "Partition with this Dirichlet concentration instead.")] = None,
    size_ratio: Annotated[float | None, _option(
        "Data", "Thin the shards until their sizes differ this many times.")] = None,

    rule: Annotated[str | None, _option(
        "Server", "Any rule, or oracle, fedprox or validation-only. Default: guard.")] = None,
    rule_param: Annotated[list[str] | None, _option(
        "Server", "A parameter of the rule. Repeatable.", metavar=_PAIR)] = None,
    f: Annotated[int | None, _option(
        "Server", "Attackers the rule assumes. Default: a round's expected number.", "--f")] = None,
    strict: Annotated[bool, _option("Server", "Enforce the rule's bounds.", "--strict")] = False,
    weighting: Annotated[str | None, _option("Server", "equal (default) or examples.")] = None,
    transfer: Annotated[str | None, _option(
        "Server", "How updates travel: float32 (default), bfloat16, int8 or int4.")] = None,
    rounds: Annotated[int | None, _option("Server", "Default: the task's.")] = None,
    clients_per_round: Annotated[int | None, _option("Server", "Default: the task's.")] = None,
    min_clients: Annotated[int | None, _option("Server", "The quorum. Default: 1.")] = None,
    enrol_sizes: Annotated[bool, _option(
        "Server", "Tell the server each client's true size.")] = True,

    clip: Annotated[float | None, _option(
        "Privacy", "The longest update. With it the default rule is screen-each.")] = None,
    noise_multiplier: Annotated[float | None, _option("Privacy", "Times the clip.")] = None,
    epsilon: Annotated[float | None, _option("Privacy", "Each client's budget.")] = None,
    delta: Annotated[float | None, _option("Privacy", "Default: 1e-5.")] = None,
    rounds_per_site: Annotated[int | None, _option(
        "Privacy", "How many rounds the budget must last for. Default: all.")] = None,

    local_epochs: Annotated[int | None, _option("Training", "Default: the task's.")] = None,
    batch_size: Annotated[int | None, _option("Training", "Default: the task's.")] = None,
    learning_rate: Annotated[float | None, _option("Training", "Default: the task's.")] = None,
    prox_mu: Annotated[float | None, _option("Training", "FedProx's μ.")] = None,
    scaffold: Annotated[bool, _option(
        "Training", "Correct each step for drift.", "--scaffold")] = False,
    partial_work: Annotated[float | None, _option(
        "Training", "The share of clients that run fewer epochs.")] = None,

    attack: Annotated[str | None, _option(
        "Failures", "none, label-flip, random-update, sign-flip, backdoor, noise, delete, "
        "unbalance, overlap, alie, ipm, min-max, min-sum, fang-krum, fang-trim, "
        "stealth-backdoor, small-update, or package.module:Class. Of honest length: "
        "patch-, blended-, distributed-, neurotoxin-, optimised-, evasive-, multi-target-, "
        "semantic- and token-backdoor.")] = None,
    control: Annotated[bool, _option(
        "Failures", "Also run with no attacker, into OUT/control.", "--control")] = False,
    attack_fraction: Annotated[float | None, _option(
        "Failures", "The share of clients affected. Default: 0.3.")] = None,
    attack_strength: Annotated[float | None, _option(
        "Failures", "The attack's main parameter.")] = None,
    attack_param: Annotated[list[str] | None, _option(
        "Failures", "Another parameter of the attack. Repeatable.", metavar=_PAIR)] = None,
    attack_start: Annotated[int | None, _option(
        "Failures", "Attackers are honest before this round.")] = None,
    knowledge: Annotated[str | None, _option(
        "Failures", "Colluders see honest updates (full, default) or their own (partial).")] = None,
    inflate: Annotated[float | None, _option(
        "Failures", "Attackers report this many times their example count.")] = None,
    also: Annotated[list[str] | None, _option(
        "Failures", "A further attack. Repeatable.", metavar="NAME[,FRACTION[,STRENGTH]]")] = None,
    dropout: Annotated[float | None, _option(
        "Failures", "The chance that a selected client goes silent or cuts its upload.")] = None,
    stragglers: Annotated[float | None, _option(
        "Failures", "The share of clients that deliver late.")] = None,
    min_delay: Annotated[int | None, _option("Failures", "In rounds. Default: 1.")] = None,
    max_delay: Annotated[int | None, _option("Failures", "In rounds. Default: 5.")] = None,
) -> None:
    # fmt: on
    """Run the real server against simulated clients that attack, fail or lag.

    Example: fedserve simulate --task fashion-mnist-mini --attack sign-flip --rounds 10
    """
    from fedserve_lab import terminal
    from fedserve_lab.settings import Settings

    given = {
        key: value
        for key, value in context.params.items()
        if key in Settings.model_fields and value is not None
    }
    given["task_params"] = _table("--task-param", task_param)
    given["rule_params"] = _table("--rule-param", rule_param)
    given["attack_params"] = _table("--attack-param", attack_param)
    given["also"] = [_failure(text) for text in also or ()]
    result = terminal.simulate_with_progress(Settings.parse(given), out, workers)
    clean = None
    if control:  # with `f` filled in, so that the rule is the same
        settings = Settings.parse(given | {"f": result.settings.f}).without_attackers()
        clean = terminal.simulate_with_progress(settings, out / terminal.CONTROL_FOLDER, workers)
    terminal.print_summary(result, out, as_json, clean)


def _table(option: str, pairs: list[str] | None) -> dict[str, Any]:
    """A value is JSON if it can be read so, and text otherwise."""
    table = {}
    for pair in pairs or ():
        key, equals, text = pair.partition("=")
        if not equals:
            raise ConfigError(f"{option} takes {_PAIR}, not {pair!r}")
        try:
            table[key.strip()] = json.loads(text)
        except ValueError:
            table[key.strip()] = text.strip()
    return table


def _failure(text: str) -> dict[str, str]:
    keys, parts = ("attack", "attack_fraction", "attack_strength"), text.split(",")
    if len(parts) > len(keys):
        raise ConfigError(f"--also takes NAME[,FRACTION[,STRENGTH]], not {text!r}")
    return dict(zip(keys, map(str.strip, parts), strict=False))
