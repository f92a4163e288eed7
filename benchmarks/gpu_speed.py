"""Training speed on one GPU against transformers at its best, as a table for docs/performance.md.

    python benchmarks/gpu_speed.py --output build/gpu.md

Both sides train the same ModernBERT from a config, on made-up text in full sequences, with 15% of
the tokens masked, the whole softmax, clipping and fused AdamW. The peer has sparse prediction, and
is tried with each kind of attention that is installed. forerun's time includes making its batches,
and the peer's does not. Each contender has a process, so that all compile at once; they are then
timed in turns. It needs no network and no data.
"""

import argparse
import importlib.metadata
import importlib.util
import itertools
import logging
import statistics
import sys
import tempfile
import time
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import dlrm_speed
import numpy as np
import torch
from measuring import fastest, judge

import forerun
from forerun.data.batching.keys import Purpose, make_key
from forerun.data.batching.sampling import Cursor
from forerun.diagnostics.synthetic import write_corpus, zipf_ids
from forerun.models.modernbert.config import ModernBertConfig
from forerun.planning.peak import device_peak
from forerun.reporting.monitor import RunMonitor
from forerun.tasks.mlm.job import PretrainingJob
from forerun.training import hardware
from forerun.training.loop import train_step
from forerun.training.trainer import Trainer

LEARNING_RATE, MASKED_SHARE, WARMUP_STEPS = 1e-4, 0.15, 6
H100_TOKENS_PER_SECOND, TIMES_THE_PEER = 450_000, 1.5
OURS = "forerun, compiled"
# These are the modules that transformers needs for each kind of attention.
CUDA_ATTENTION = {
    "flex_attention": "triton",
    "flash_attention_2": "flash_attn",
    "flash_attention_3": "flash_attn_3",
}


class LoopKeeper(RunMonitor):
    def start(self, loop):
        super().start(loop)
        self.loop = loop


def forerun_step(arguments):
    """Make a short real run, and go on stepping what it built."""
    folder = arguments.folder / "forerun"
    folder.mkdir()
    lengths = np.full(8 * arguments.batch_size, arguments.length - 2)
    settings = forerun.TrainSettings(
        **write_corpus(folder, lengths, arguments.vocab_size),
        output_dir=folder / "run",
        device=arguments.device,
        architecture="modernbert",
        model_size=arguments.size,
        neighbour_start=False,  # It would add biases that the published shape lacks.
        max_seq_length=arguments.length,
        global_batch_size=arguments.batch_size,
        num_train_steps=WARMUP_STEPS,
        optimizer="adamw",
        learning_rate=LEARNING_RATE,
        masked_lm_prob=MASKED_SHARE,
        sampled_words=0,
        compile=arguments.compile,
    )
    job, monitor = PretrainingJob(check_memory=lambda *_: None), LoopKeeper(settings)
    Trainer(job, settings, monitor).run()
    task, updater = monitor.loop.task, monitor.loop.updater
    batches = enumerate(task.batches(Cursor()))

    def step():
        number, batch = next(batches)
        train_step(task, updater, batch, LEARNING_RATE, make_key(0, Purpose.DROPOUT, number))
        return batch.tokens

    return step


def peer_step(arguments, attention, compiled):
    import transformers

    device, shape = torch.device(arguments.device), (arguments.batch_size, arguments.length)
    precision = hardware.choose_precision("auto", device)
    tokens = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
    config = transformers.AutoConfig.for_model(
        **config_of(arguments).to_transformers(), **tokens, sparse_prediction=True
    )
    model = transformers.AutoModelForMaskedLM.from_config(config, attn_implementation=attention)
    model.to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    forward = torch.compile(model) if compiled else model
    random, batches = np.random.default_rng(0), []
    for _ in range(8):
        ids = zipf_ids(random, np.prod(shape), arguments.vocab_size)
        # Every batch has as many masks, so the peer compiles for one shape.
        labels = np.where(random.permutation(len(ids)) < MASKED_SHARE * len(ids), ids, -100)
        batches.append([torch.from_numpy(each).view(shape).to(device) for each in (ids, labels)])
    endless = itertools.cycle(batches)

    def step():
        input_ids, labels = next(endless)
        with hardware.autocast(device, precision):
            loss = forward(input_ids=input_ids, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return input_ids.numel()

    return step


def config_of(arguments):
    return ModernBertConfig.of_size(arguments.size, arguments.vocab_size, arguments.length)


def serve(make_step, arguments, pipe):
    """Answer None once warm, or the reason for a failure; then a speed for each request."""
    logging.basicConfig(level=logging.WARNING)
    device = torch.device(arguments.device)
    hardware.tune_process(device)
    try:
        step = make_step(arguments)
        for _ in range(WARMUP_STEPS):
            step()
    except Exception as error:
        logging.exception("a contender failed")
        first_line = str(error).strip().partition("\n")[0]
        pipe.send(f"failed: {type(error).__name__}: {first_line[:120]}")
        return
    pipe.send(None)
    while steps := pipe.recv():
        started = hardware.now(device)
        tokens = sum(step() for _ in range(steps))
        pipe.send(tokens / (hardware.now(device) - started))


def contenders(arguments):
    makers = {OURS if arguments.compile else "forerun": forerun_step}
    makers["transformers, sdpa"] = partial(peer_step, attention="sdpa", compiled=False)
    installed = [name for name, needs in CUDA_ATTENTION.items() if importlib.util.find_spec(needs)]
    for name in ["sdpa", *(installed if arguments.device == "cuda" else [])]:
        if arguments.compile:
            makers[f"transformers, {name}, compiled"] = partial(
                peer_step, attention=name, compiled=True
            )
    return makers


def measure(arguments):
    """Return each contender's tokens a second in every round, and why any has none."""
    spawn, pipes, processes, absent = get_context("spawn"), {}, {}, {}
    deadline = time.monotonic() + arguments.warmup_seconds
    try:
        for name, make_step in contenders(arguments).items():
            pipes[name], theirs = spawn.Pipe()
            processes[name] = spawn.Process(target=serve, args=(make_step, arguments, theirs))
            processes[name].start()
            theirs.close()
        for name, pipe in pipes.items():
            reason = f"not warm after {arguments.warmup_seconds:g} s"
            try:
                reason = pipe.recv() if pipe.poll(max(0, deadline - time.monotonic())) else reason
            except EOFError:
                reason = "its process died"
            if reason:
                absent[name] = reason
                processes[name].kill()
        measured = {name: [] for name in pipes if name not in absent}
        for _, name in itertools.product(range(arguments.rounds), measured):
            pipes[name].send(arguments.steps)
            measured[name].append(pipes[name].recv())
        return measured, absent
    finally:
        for process in processes.values():
            process.kill()
            process.join()


def dlrm_row(arguments):
    """Time a real run of the DLRM that `dlrm_speed.py` describes."""
    folder = arguments.folder / "dlrm"
    folder.mkdir()
    settings = dlrm_speed.settings_for(argparse.Namespace(folder=folder))
    dlrm_speed.convert(settings, 4 * arguments.dlrm_batch_size)
    summary = forerun.dlrm(
        settings.replace(
            output_dir=folder / "run",
            data_dir=folder,
            device=arguments.device,
            nproc_per_node=1,
            table_rows=[min(rows, 100 * arguments.dlrm_batch_size) for rows in settings.table_rows],
            global_batch_size=arguments.dlrm_batch_size,
            num_train_steps=20 * arguments.steps,
            learning_rate=dlrm_speed.RATE,
        )
    )
    title = f"forerun's DLRM, {arguments.dlrm_batch_size:,} rows a step, in one run"
    return f"| {title} | {summary['rows_per_second']:,.0f} rows/s | {summary['mfu']:.1%} | |"


def table(measured, absent, arguments):
    device = torch.device(arguments.device)
    precision = hardware.choose_precision("auto", device)
    peak = device_peak(device, precision)
    lengths = np.array([arguments.length])
    flops = config_of(arguments).training_flops(lengths, MASKED_SHARE * lengths[0]) / lengths[0]
    ours = next((rates for name, rates in measured.items() if name.startswith("forerun")), None)

    def spread(values, form):
        middle, low, high = statistics.median(values), min(values), max(values)
        return f"{middle:{form}} ({low:{form}} to {high:{form}})"

    lines = [
        f"`make gpu` on {hardware.device_name(device)}, with torch {torch.__version__} and "
        f"transformers {importlib.metadata.version('transformers')}: {arguments.size} in "
        f"{precision}, {arguments.batch_size} sequences of {arguments.length:,} tokens a step. "
        f"Each figure is the median of {arguments.rounds} rounds, with their range. The MFU counts "
        f"forerun's FLOPs for both sides, against {peak.source}.",
        "",
        "| contender | tokens/s | MFU | forerun's ratio to it |",
        "|---|---|---|---|",
    ]
    for name, rates in measured.items():
        mfu = statistics.median(rates) * flops / peak.flops_per_second
        ratio = spread(np.divide(ours, rates), ".2f") if ours and rates is not ours else ""
        lines.append(f"| {name} | {spread(rates, ',.0f')} | {mfu:.1%} | {ratio} |")
    return lines + [f"| {name} | {reason} | | |" for name, reason in absent.items()]


def meets_targets(measured, arguments):
    """The targets are for the default shape on an H100. Elsewhere both sides need only run."""
    if not all(any(name.startswith(x) for name in measured) for x in ("forerun", "transformers")):
        return False
    is_h100 = "H100" in hardware.device_name(torch.device(arguments.device))
    if not is_h100 or (arguments.size, arguments.length) != ("modernbert-base", 1024):
        return True
    ours, peer = measured[fastest(measured, "forerun")], fastest(measured, "transformers")
    is_fast = judge("tokens/s", ours, [1] * len(ours), at_least=H100_TOKENS_PER_SECOND)
    return judge(f"times {peer}", ours, measured[peer], at_least=TIMES_THE_PEER) and is_fast


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True, help="the table, in Markdown")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--size", default="modernbert-base")
    parser.add_argument("--vocab_size", type=int, default=50368)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--batch_size", type=int, default=16, help="all must fit on one GPU")
    parser.add_argument("--dlrm_batch_size", type=int, default=8192)
    parser.add_argument("--steps", type=int, default=15, help="in each turn")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--warmup_seconds", type=float, default=210)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("there is no GPU here; `make gpu DEVICE=cpu` rehearses on the CPU")
    logging.basicConfig(level=logging.WARNING)
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        arguments.folder = Path(folder)
        measured, absent = measure(arguments)
        lines = table(measured, absent, arguments)
        arguments.output.write_text("\n".join([*lines, ""]))  # It stays if the DLRM fails.
        lines.append(dlrm_row(arguments))
    arguments.output.write_text("\n".join([*lines, ""]))
    print(*lines, f"The table is in {arguments.output}", sep="\n")
    return 0 if meets_targets(measured, arguments) else 1


if __name__ == "__main__":
    sys.exit(main())
