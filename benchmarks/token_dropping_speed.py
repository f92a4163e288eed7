"""A training step of a 12-layer BERT with half the tokens dropped in its ten middle layers,
against the same step with none dropped. Both make their own batches and update the weights."""

import argparse
import dataclasses
import sys
import tempfile
from pathlib import Path

from measuring import judge, machine, print_rates, rates
from training_speed import CPU, LENGTH, SETTINGS, forerun_step

import forerun
from forerun.data.batching.examples import SpanExamples
from forerun.data.batching.masking import Masker
from forerun.models.bert.config import BertConfig
from forerun.settings.deepspeed import read_deepspeed_config
from forerun.training import hardware

LAYERS = 12
ROWS = {"mini": 16, "base": 8}  # for the width of each
HALF = {
    "enabled": True,
    "total_layer_num": LAYERS,
    "random_ltd_layer_num": LAYERS - 2,
    "random_ltd_layer_id": list(range(1, LAYERS - 1)),
    "random_ltd_schedule": {
        "min_value": LENGTH // 2,
        "max_value": LENGTH // 2,
        "schedule_type": "fixed_linear",
        "schedule_config": {"require_steps": 1, "seq_per_step": 1},
    },
}


def compare(size, store, rounds):
    config = BertConfig.of_size(size, len(store.vocabulary))
    config = dataclasses.replace(config, num_hidden_layers=LAYERS)
    examples = SpanExamples(store, LENGTH, Masker(store.vocabulary, SETTINGS), SETTINGS.seed)
    how = config, store, examples, ROWS[size], hardware.choose_precision("auto", CPU), False
    dropping = read_deepspeed_config({"data_efficiency": {"data_routing": {"random_ltd": HALF}}})
    contenders = {
        "half dropped": forerun_step(*how, dropping.efficiency),
        "none dropped": forerun_step(*how),
    }
    rates(contenders, 1)  # to warm up
    measured = rates(contenders, rounds)
    print_rates(measured, "tokens/s")
    return judge(f"width {config.hidden_size}, times as fast", *measured.values(), at_least=1.45)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("vocab_file")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print(machine())
    hardware.tune_process(CPU)
    with tempfile.TemporaryDirectory() as folder:
        corpus = {"input_files": arguments.corpus, "vocab_file": arguments.vocab_file}
        forerun.prepare(forerun.PrepareSettings(**corpus, data_dir=Path(folder)))
        results = [compare(size, forerun.TokenStore(folder), arguments.rounds) for size in ROWS]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
