"""Training tokens per second against transformers' BERT or ModernBERT, on the CPU.

Both take the same text in full rows with 15% masked, with the whole softmax, the model's usual
dropout, clipping and fused AdamW, each in a process of its own, in turn. ModernBERT's peer has
sparse prediction on. The peer runs as it ships, and also with the allocator
settings that forerun makes for itself; the target is judged against its fastest form. forerun's
time includes making its batches; the peer's are made beforehand.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
import transformers
from measuring import fastest, judge, machine, print_rates, rates

import forerun
from forerun.data.batching.batch_scheduler import BatchScheduler
from forerun.data.batching.curriculum_sampler import PlainSampler
from forerun.data.batching.examples import SpanExamples
from forerun.data.batching.keys import Purpose, make_key
from forerun.data.batching.masking import Masker
from forerun.data.batching.negative_samples import NegativeSampler
from forerun.data.batching.sampling import Cursor, TokenBudgetSampler
from forerun.data.curriculum.schedules import Schedules
from forerun.distributed.parallelize import DataParallel
from forerun.models.config import MODEL_SIZES
from forerun.models.registry import config_class
from forerun.tasks.execution import Execution
from forerun.tasks.mlm.model_init import new_model
from forerun.tasks.mlm.task import MaskedLM
from forerun.training import hardware
from forerun.training.loop import train_step
from forerun.training.optim.optimizers import make_optimizers
from forerun.training.optim.updater import DenseUpdater

LENGTH, RATE = 128, 1e-4
ROWS = {"mini": 32, "base": 8}  # so that all the processes fit in memory together
SETTINGS = forerun.TrainSettings(
    data_dir=".",
    output_dir=".",
    optimizer="adamw",
    masked_lm_prob=0.15,
    context_start=False,
    neighbour_start=False,
)
SAMPLED = "with the sampled softmax"
CPU = torch.device("cpu")


def forerun_step(
    config, store, examples, rows, precision, compiled, efficiency=SETTINGS.efficiency, words=0
):
    schedules = Schedules(efficiency, {}, LENGTH)
    model = new_model(config, SETTINGS, examples, store.token_counts)
    sampler = words and NegativeSampler(store.token_counts, config.vocab_size, words, SETTINGS.seed)
    task = MaskedLM(
        model=model,
        parallel=DataParallel(model),
        vocabulary=store.vocabulary,
        examples=examples,
        batch_scheduler=BatchScheduler(
            schedules, PlainSampler(examples, TokenBudgetSampler(rows * LENGTH)), special_tokens=2
        ),
        negative_sampler=sampler or None,
        evaluation=None,
        token_counts=store.token_counts,
        max_seq_length=LENGTH,
        global_batch_size=rows,
        execution=Execution(
            device=CPU, precision=precision, micro_batch_size=rows, compile=compiled, prefetch=0
        ),
    )
    task.execution.place(model.train())
    optimizers = make_optimizers(task.parameter_roles(), SETTINGS, precision)
    updater = DenseUpdater(task.model, optimizers, max_grad_norm=1.0)
    batches = enumerate(task.batches(Cursor()))

    def step():
        number, batch = next(batches)
        train_step(task, updater, batch, RATE, make_key(SETTINGS.seed, Purpose.DROPOUT, number))
        return batch.tokens

    return step


def peer_step(config, store, examples, rows, precision, attention, compiled):
    tokens = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
    peer_config = transformers.AutoConfig.for_model(
        **config.to_transformers(), **tokens, sparse_prediction=True
    )
    model = transformers.AutoModelForMaskedLM.from_config(
        peer_config, attn_implementation=attention
    ).train()
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    forward = torch.compile(model) if compiled else model
    numbers = np.arange(examples.count(0))
    full = numbers[examples.lengths(0, numbers) == LENGTH]
    batches = []
    for members in full[: 8 * rows].reshape(-1, rows):
        batch = examples.load(0, members)
        labels = np.full_like(batch.input_ids, -100)
        labels[batch.masked_positions] = batch.masked_labels
        batches.append(
            [torch.from_numpy(each).view(rows, -1) for each in (batch.input_ids, labels)]
        )
    endless = itertools.cycle(batches)

    def step():
        input_ids, labels = next(endless)
        with hardware.autocast(CPU, precision):
            loss = forward(input_ids=input_ids, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return input_ids.numel()

    return step


def matrix_multiply(precision):
    a, b = (torch.randn(2048, 2048, dtype=hardware.DTYPES[precision]) for _ in range(2))
    result = torch.empty_like(a)

    def multiply():
        for _ in range(5):
            torch.mm(a, b, out=result)
        return 5 * 2 * 2048**3 / 1e9

    return multiply


_step = None


def _start(make_step, kind, size, folder, tuned, **options):
    global _step
    if tuned:
        hardware.tune_process(CPU)
    store = forerun.TokenStore(folder)
    examples = SpanExamples(store, LENGTH, Masker(store.vocabulary, SETTINGS), SETTINGS.seed)
    config = kind.of_size(size, len(store.vocabulary))
    _step = make_step(config, store, examples, ROWS[size], **options)


def _take_steps(count):
    return sum(_step() for _ in range(count))


def compare(size, folder, arguments):
    precision = hardware.choose_precision("auto", CPU)
    kind, makers = config_class(arguments.architecture), {}
    for compiled in (False, True) if arguments.compiled else (False,):
        mark = ", compiled" * compiled
        makers[f"forerun{mark}"] = (
            forerun_step,
            True,
            {"precision": precision, "compiled": compiled},
        )
    if (arguments.architecture, size) == ("modernbert", "mini"):
        options = {"precision": precision, "compiled": False, "words": 8 * MODEL_SIZES[size][1]}
        makers[SAMPLED] = forerun_step, True, options
    for each, attention in itertools.product({"fp32", precision}, ("sdpa", "eager")):
        options = {"precision": each, "attention": attention, "compiled": False}
        makers[f"transformers {each} {attention}"] = peer_step, False, options
        makers[f"transformers {each} {attention}, allocator"] = peer_step, True, options
    if arguments.compiled:
        options = {"precision": precision, "attention": "sdpa", "compiled": True}
        makers["transformers compiled, allocator"] = peer_step, True, options

    with ExitStack() as stack:
        contenders = {"matrix multiply": matrix_multiply(precision)}
        for name, (make_step, tuned, options) in makers.items():
            start = partial(_start, make_step, kind, size, folder, tuned, **options)
            pool = stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"), start))
            # Turns of about equal length, so that both sides meet as much of the machine's noise.
            count = (
                3
                if (size, make_step, arguments.architecture) == ("mini", forerun_step, "bert")
                else 1
            )
            contenders[name] = lambda pool=pool, count=count: pool.submit(
                _take_steps, count
            ).result()
        rates(contenders, 2)  # to warm up
        measured = rates(contenders, arguments.rounds)

    gigaflops = measured.pop("matrix multiply")
    print(
        f"{size}, {precision}; matrix multiplies run at {statistics.median(gigaflops):.0f} GFLOP/s"
    )
    print_rates(measured, "tokens/s")
    ours = measured[fastest(measured, "forerun")]
    as_shipped = {name: rate for name, rate in measured.items() if "allocator" not in name}
    target = 3 if size == "mini" else 1.4 if precision == "bf16" else 1.25
    target = 1.3 if arguments.architecture == "modernbert" else target
    theirs = measured[fastest(as_shipped, "transformers")]
    judge(f"{size}, times transformers as it ships", ours, theirs, at_least=target)
    theirs = measured[fastest(measured, "transformers")]
    met = judge(f"{size}, times transformers at its fastest", ours, theirs, at_least=target)
    if SAMPLED in measured:
        judge(f"{size}, {SAMPLED}, which is less work", measured[SAMPLED], theirs)
    if size == "base":
        config = kind.of_size(size, len(forerun.TokenStore(folder).vocabulary))
        done = [rate * config.training_flops_per_token(LENGTH, 0.15) / 1e9 for rate in ours]
        met &= judge("base, share of the matrix-multiply rate", done, gigaflops, at_least=0.6)
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("vocab_file")
    parser.add_argument("--sizes", nargs="+", default=["mini", "base"], choices=["mini", "base"])
    parser.add_argument("--architecture", default="bert", choices=["bert", "modernbert"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--compiled", action="store_true", help="also torch.compile both sides")
    arguments = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        corpus = {"input_files": arguments.corpus, "vocab_file": arguments.vocab_file}
        forerun.prepare(forerun.PrepareSettings(**corpus, data_dir=Path(folder)))
        results = [compare(size, folder, arguments) for size in arguments.sizes]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
