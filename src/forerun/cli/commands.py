"""The table of commands, and for each a function that calls the library and prints the result.

Every start imports this module, so it reaches the library through forerun's lazy exports or an
import inside a function. Thus only the chosen command is loaded, and most start without torch.
"""

import json
import logging
import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import forerun
from forerun.cli.arguments import HelpRequested, ParsedCommand, parse_arguments, usage_error
from forerun.console.messages import printable
from forerun.files.errors import UserError
from forerun.settings.base import REQUIRED, Settings, declarations, setting
from forerun.settings.cluster import ClusterSettings, DiscoverySettings, LaunchSettings

logger = logging.getLogger(__name__)

_MLM_METRICS = "masked_lm_loss", "unigram_loss", "masked_lm_accuracy", "next_sentence_accuracy"
_FINETUNE_METRICS = (
    *("accuracy", "majority_accuracy", "exact_match", "f1", "micro_f1", "macro_f1"),
    *("precision", "recall", "has_answer_f1", "no_answer_accuracy", "matthews"),
    *("pearson", "spearman", "ndcg_at_10", "mrr_at_10", "recall_at_10", "loss"),
)
_DLRM_METRICS = "auc", "user_auc", "log_loss", "base_log_loss", "calibration", "unseen_id_share"
# A metric, what guessing scores in it, and the ratio to that past which a model is far worse.
_GUESSING = (
    ("masked_lm_loss", "unigram_loss", 1.25),
    ("log_loss", "base_log_loss", 1.1),
    ("accuracy", "majority_accuracy", 0.8),
)


def _print_result(result: object, as_json: bool, *lines: str) -> None:
    """Write to standard output either one JSON value or the lines for people."""
    print(json.dumps(result, default=os.fspath) if as_json else printable("\n".join(lines)))


def _metric_lines(result: Mapping[str, Any], names: Iterable[str]) -> list[str]:
    before = {
        name: f" ({value:.4f} before training)"
        for name, value in result.get("before_training", {}).items()
        if value not in (None, result.get(name))
    }
    return [
        f"{name} = {result[name]:.4f}{before.get(name, '')}" for name in names if name in result
    ]


def _speed_line(result: Mapping[str, Any], unit: str) -> str:
    from forerun.console.quantities import format_mfu

    figures = (result[key] for key in ("mfu", "peak_flops_per_second", "peak_source"))
    mfu = format_mfu(*figures) if result["mfu"] else "unknown"
    return f"Speed: {result[f'{unit}_per_second']:,.0f} {unit}/s; MFU {mfu}."


def _worse_than_guessing(summary: Mapping[str, Any]) -> str | None:
    for metric, baseline, limit in _GUESSING:
        if metric in summary and summary.get(baseline):
            ratio = summary[metric] / summary[baseline]
            if ratio > limit > 1 or ratio < limit < 1:
                return (
                    f"Its {metric} is {summary[metric]:.4f}, and guessing has "
                    f"{summary[baseline]:.4f}. A run that was long enough needs a lower "
                    "--learning_rate."
                )
    return None


def _print_run(summary: dict[str, Any], as_json: bool, unit: str, metrics: Iterable[str]) -> None:
    from forerun.console.quantities import duration, format_memory, format_seconds

    lines = _metric_lines(summary, metrics)
    if "finished" not in summary:  # The command only evaluated.
        _print_result(summary, as_json, *lines)
        return
    done = f"{summary['step']:,} steps, {summary[unit]:,} {unit}, {duration(summary['seconds'])}"
    if summary["finished"] and (comparison := _worse_than_guessing(summary)):
        lines[:0] = [f"Ended with a model that is far worse than guessing: {done}.", comparison]
    elif summary["finished"]:
        lines.insert(0, f"Finished: {done}.")
    else:
        lines = [f"Stopped: {done}. Without --stop_after_step, the same command goes on."]
    if f"{unit}_per_second" in summary:  # A run that an earlier release finished has no speed.
        lines.append(_speed_line(summary, unit))
    for key, title, format_value in (
        ("step_seconds", "A step", format_seconds),
        ("memory_bytes", "Peak memory", format_memory),
    ):
        if predicted := summary.get("predicted", {}).get(key):
            measured = summary["measured"][key]
            lines.append(
                f"{title}: predicted {format_value(predicted)}, measured {format_value(measured)} "
                f"({predicted / measured - 1:+.1%})."
            )
    if trace := summary.get("trace"):
        lines.append(f"The timeline is in {trace}, the workload in {summary['workload']}")
    if summary["finished"]:
        lines.append(f"The model is in {summary['model']}")
    _print_result(summary, as_json, *lines)


def _train(settings: "forerun.TrainSettings", as_json: bool) -> None:
    """Prepare text, train a BERT on it, evaluate and export it. Run again, it resumes."""
    summary = forerun.train(settings)
    by_input = [name for name in summary if name.startswith("masked_lm_loss/")]
    _print_run(summary, as_json, "tokens", [*_MLM_METRICS, *by_input])


def _finetune(settings: "forerun.FinetuneSettings", as_json: bool) -> None:
    """Train a model to classify, score, tag or answer, and report how well it does."""
    _print_run(forerun.finetune(settings), as_json, "tokens", _FINETUNE_METRICS)


def _predict(settings: "forerun.PredictSettings", as_json: bool) -> None:
    """Apply a fine-tuned model to new files, and score it if they have labels."""
    from forerun.commands.predict import predictions, write_records

    if settings.output or as_json:
        result = forerun.predict(settings)
        written = f"{result['examples']:,} predictions are in {settings.output}"
        _print_result(result, as_json, *_metric_lines(result, _FINETUNE_METRICS), written)
        return
    result = {}
    write_records(predictions(settings, result), sys.stdout)
    for line in _metric_lines(result, _FINETUNE_METRICS):
        logger.info(line)


def _dlrm(settings: "forerun.DlrmSettings", as_json: bool) -> None:
    """Train a DLRM on click logs, its tables spread over the ranks. Run again, it resumes."""
    _print_run(forerun.dlrm(settings), as_json, "rows", _DLRM_METRICS)


def _prepare(settings: "forerun.PrepareSettings", as_json: bool) -> None:
    """Tokenize text into a token store, or write it as TFRecords."""
    from forerun.data.corpus.prepare import describe

    summary = forerun.prepare(settings)
    if "inputs" in summary:  # Each input has been described as it was prepared.
        held = f"{summary['tokens']:,} tokens in {summary['stores']:,} token stores"
        _print_result(summary, as_json, f"{held}; train with --data_dir {summary['data_dir']}")
        return
    lines = [describe(summary)]
    if summary["data_dir"]:
        lines.append(f"The token store is in {summary['data_dir']}")
    if files := summary.get("tfrecord_files"):
        where = files[0] + (f" and {len(files) - 1} more" if len(files) > 1 else "")
        lines.append(f"Recipe {summary['recipe']}: {summary['examples']:,} examples are in {where}")
    _print_result(summary, as_json, *lines)


def _inspect(settings: "forerun.InspectSettings", as_json: bool) -> None:
    """Print a token store or TFRecord file, a JSON line for each document or example."""
    encoder = json.JSONEncoder(
        ensure_ascii=False, default=lambda data: data.decode(errors="backslashreplace")
    )
    lines = map(encoder.encode, forerun.inspect(settings))
    if as_json:  # The array is streamed, since the records may not fit in memory.
        sys.stdout.write("[" + next(lines, ""))
        sys.stdout.writelines(f",\n{line}" for line in lines)
        sys.stdout.write("]\n")
    else:
        sys.stdout.writelines(f"{line}\n" for line in lines)


def _evaluate(settings: "forerun.EvalSettings", as_json: bool) -> None:
    """Score a model's masked-token predictions on text."""
    metrics = forerun.evaluate(settings)
    _print_result(metrics, as_json, *_metric_lines(metrics, metrics.keys()))


def _export(settings: "forerun.ExportSettings", as_json: bool) -> None:
    """Write a run or a checkpoint as a Hugging Face folder or as ONNX, with a model card."""
    folder = forerun.export(settings)
    _print_result({"model": folder}, as_json, f"The model is in {folder}")


def _schedule(settings: "forerun.ScheduleSettings", as_json: bool) -> None:
    """Preview a DeepSpeed config's curricula, token dropping, batch sizes and learning rates."""
    from forerun.reporting.schedule_preview import describe

    preview = forerun.schedule(settings)
    _print_result(preview.to_json(), as_json, describe(preview))
    if settings.plot:
        logger.info("wrote %s", settings.plot)


def _score(settings: "forerun.ScoreSettings", as_json: bool) -> None:
    """Give a trained DLRM's click probability for each row of a log."""
    from forerun.commands.score import as_csv

    result = forerun.score(settings)
    probabilities = result.pop("probabilities", None)
    metrics = _metric_lines(result, _DLRM_METRICS)
    if settings.output:
        written = f"{result['rows']:,} probabilities are in {settings.output}"
        _print_result(result, as_json, *metrics, written)
    elif as_json:
        _print_result({**result, "probabilities": probabilities.tolist()}, as_json)
    else:
        sys.stdout.writelines(as_csv(probabilities))
        for line in metrics:
            logger.info("%s", line)


def _report(settings: "forerun.ReportSettings", as_json: bool) -> None:
    """Write one page on one run or several: losses, speed, guesses, what differs."""
    result = forerun.report(settings)
    _print_result(result, as_json, f"The report is in {result['report']}")


def _cluster(settings: DiscoverySettings, as_json: bool) -> None:
    """Show the nodes and ranks that the environment describes, connecting to nothing."""
    from forerun.cluster.discovery import show_warnings
    from forerun.cluster.inputs import endpoint
    from forerun.cluster.machine import visible_gpus

    keys = ["source", "world_size", "nnodes", "node_rank", "master_host", "master_port"]
    keys += ["endpoints", "global_ranks_on_this_node"]
    result: dict[str, Any] = dict.fromkeys([*keys, "trainers_num", "warnings", "error"])
    try:
        cluster = forerun.discover(settings, default_processes=visible_gpus() or 1)
        result["trainers_num"] = forerun.get_trainers_num()
    except forerun.ClusterError as error:
        if as_json:
            _print_result(result | {"warnings": [], "error": error.code}, as_json)
        raise
    show_warnings(cluster)
    result |= {key: getattr(cluster, key) for key in keys}
    result["warnings"] = [notice.code for notice in cluster.warnings]
    rows = {
        "source": cluster.source,
        "processes": cluster.world_size,
        "nodes": cluster.nnodes,
        "this node": cluster.node_rank,
        "its ranks": " ".join(map(str, cluster.global_ranks_on_this_node or ())) or None,
        "master": endpoint(cluster.master_host, cluster.master_port),
        "endpoints": " ".join(cluster.endpoints or ()) or None,
    }
    lines = (f"{title:11}{'unknown' if value is None else value}" for title, value in rows.items())
    _print_result(result, as_json, *lines)


def _launch(settings: LaunchSettings, as_json: bool) -> None:
    """Run a forerun command or any script on every rank, and restart it if one dies."""
    words = settings.command[1:] if settings.command[0] == "forerun" else settings.command
    if words and words[0] in COMMANDS:
        settings = _with_inner_flags(settings, *words)
    result = forerun.launch(settings, stdout=sys.stderr if as_json else sys.stdout)
    if as_json:
        _print_result(result, as_json)


def _with_inner_flags(settings: LaunchSettings, name: str, *flags: str) -> LaunchSettings:
    """Check a launched forerun command's flags once, and adopt those meant for a launcher."""
    from forerun.commands.launch import log_folder

    settings = settings.replace(command=("forerun", name, *flags))
    try:
        inner = parse_arguments(COMMANDS[name].settings(), flags).settings
    except HelpRequested:
        return settings
    except UserError as error:
        raise usage_error(error) from None
    if not isinstance(inner, ClusterSettings):
        return settings
    given, device_ids = inner.given, inner.given.get("device_ids")
    if settings.device_ids and device_ids and settings.device_ids != device_ids:
        raise usage_error(f"--device_ids differs between `launch` and `{name}`")
    adopted = {key: given[key] for key in declarations(ClusterSettings) if key in given}
    if given.get("device") == "cpu" or device_ids:
        adopted["device_ids"] = device_ids or ()
    return LaunchSettings(**{"log_dir": log_folder(inner), **adopted, **settings.given})


def _profile(settings: "forerun.ProfileSettings", as_json: bool) -> None:
    """Measure this machine or cluster, or describe another, for `plan`."""
    from forerun.planning.profile import from_json
    from forerun.reporting.plan_text import describe_profile

    content = forerun.profile(settings)
    lines = describe_profile(from_json(content))
    _print_result(content, as_json, *lines, f"The profile is in {settings.output}")


def _doctor(settings: "forerun.DoctorSettings", as_json: bool) -> None:
    """Check this device's fast paths against plain fp32, and time it. Paste it in a bug report."""
    from forerun.console.quantities import table

    result = forerun.doctor(settings)
    device = "{device} ({device_name}) in {precision}; ranks: {ranks}, threads: {threads}"
    versions = ", ".join(" ".join(each) for each in result["versions"].items())
    rows = [
        ["ok" if check["ok"] else "FAILED", check["name"], check["detail"]]
        for check in result["checks"]
    ]
    rows += [["skipped", *each] for each in result["skipped"].items()]
    lines = [versions, device.format(**result), table(rows, "<<<")]
    if result["tokens_per_second"]:
        lines += [f"Timed: {result['timed']}.", _speed_line(result, "tokens")]
    _print_result(result, as_json, *lines)
    if settings.strict and not result["ok"]:
        failed = (check["name"] for check in result["checks"] if not check["ok"])
        raise UserError(f"these checks failed: {', '.join(failed)}")


def _plan_variants() -> dict[str, type[Settings]]:
    from forerun.settings.planning import DlrmPlanSettings, GptPlanSettings, TrainPlanSettings

    return {"train": TrainPlanSettings, "dlrm": DlrmPlanSettings, "gpt": GptPlanSettings}


def _plan(settings: "forerun.TrainPlanSettings", as_json: bool) -> None:
    """Predict the time and memory of `train`, `dlrm` or a GPT; rank the ways to run it."""
    from forerun.reporting.plan_text import describe_plans

    plans = forerun.plan(settings)
    _print_result([plan.to_json() for plan in plans], as_json, *describe_plans(plans))


def _simulate(settings: "forerun.SimulateSettings", as_json: bool) -> None:
    """Simulate an ASTRA-sim or SimAI workload on a network."""
    import gc

    run = forerun.sweep if settings.sweep else forerun.simulate
    gc.freeze()  # Collecting among the imported modules would take longer than most simulations.
    result = run(settings)
    if as_json:
        print(json.dumps(result.to_json()))
        return
    from forerun.reporting.simulation_text import describe

    print(describe(result))
    for path in settings.outputs:
        is_chakra = settings.writes_chakra and path == settings.timeline
        logger.info("wrote %s", path.with_suffix(".*.et") if is_chakra else path)


@dataclass(frozen=True, kw_only=True)
class CompletionSettings(Settings):
    shell: Literal["bash", "zsh", "fish"] = setting(REQUIRED, "bash, zsh or fish", positional=True)


def _completion(settings: CompletionSettings, as_json: bool) -> None:
    """Print a script that makes the Tab key complete commands, flags and choices."""
    from forerun.cli.completion import SCRIPTS

    _print_result(SCRIPTS[settings.shell], as_json, SCRIPTS[settings.shell])


COMMANDS = {
    "train": ParsedCommand(_train),
    "prepare": ParsedCommand(_prepare),
    "inspect": ParsedCommand(_inspect),
    "eval": ParsedCommand(_evaluate),
    "export": ParsedCommand(_export),
    "schedule": ParsedCommand(_schedule),
    "finetune": ParsedCommand(_finetune),
    "predict": ParsedCommand(_predict),
    "dlrm": ParsedCommand(_dlrm),
    "score": ParsedCommand(_score),
    "report": ParsedCommand(_report),
    "cluster": ParsedCommand(_cluster),
    "launch": ParsedCommand(_launch),
    "doctor": ParsedCommand(_doctor),
    "profile": ParsedCommand(_profile),
    "plan": ParsedCommand(_plan, _plan_variants),
    "simulate": ParsedCommand(_simulate),
    "completion": ParsedCommand(_completion),
}
