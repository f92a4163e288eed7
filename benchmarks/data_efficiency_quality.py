"""Each data-efficiency technique, and all together, against a tuned baseline in the same time.

Every run has `--max_minutes`, so its learning rate decays to 0 within that time. Runs have one
thread each and go two at a time. The baseline's batch size and rate are tuned first, on a seed of
their own, and every arm inherits them. Finished runs are kept, so the same command goes on.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measuring import machine

import forerun

LENGTH, VOCABULARY, LAYERS = 128, 8192, 4
MODEL = {
    "model_type": "bert",
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
    "intermediate_size": 512,
}
GRID = [*itertools.product((8, 16), (2e-3, 4e-3, 8e-3)), (32, 4e-3), (32, 8e-3)]  # rows and rates
TUNING_SEED, SEEDS, SIDE_BY_SIDE = 0, (1, 2, 3), 2


def curriculum(name, low, high, unit, clustering, steps, multiple, root):
    pace = {"total_curriculum_step": steps, "difficulty_step": multiple, "root_degree": root}
    metric = {"min_difficulty": low, "max_difficulty": high, "schedule_config": pace}
    kinds = {"difficulty_type": unit, "clustering_type": clustering, "schedule_type": "fixed_root"}
    return {name: metric | kinds}


def arms(rows, steps):
    """The published BERT schedules, scaled to a baseline of so many steps: from a quarter of the
    length or 5% of the data, curricula take half the run, and token dropping nearly all."""
    half = steps // 2
    length = curriculum(
        "seqlen_truncate", LENGTH // 4, LENGTH, "value", "single_cluster", half, 8, 1
    )
    rarity = curriculum("vocab_rarity", 5, 100, "percentile", "schedule_based", half, 1, 2)
    packs = {
        "max_tokens": 4 * LENGTH,
        "sequence_picking_order": "random",
        "lr_scaling_method": "none",
    }
    dropping = {
        "total_layer_num": LAYERS,
        "random_ltd_layer_num": LAYERS - 2,
        "random_ltd_layer_id": list(range(1, LAYERS - 1)),
        "random_ltd_schedule": {
            "min_value": LENGTH // 4,
            "max_value": LENGTH,
            "schedule_type": "fixed_linear",
            "schedule_config": {"require_steps": steps * 9 // 10, "seq_per_step": 4},
        },
    }

    def flags(metrics=None, batching=None, ltd=None):
        def switched(block):
            return {"enabled": bool(block), **(block or {})}

        sampling = {
            "curriculum_learning": switched(metrics and {"curriculum_metrics": metrics}),
            "dynamic_batching": switched(batching),
        }
        block = {"data_sampling": sampling, "data_routing": {"random_ltd": switched(ltd)}}
        return {"data_efficiency": block, "global_batch_size": rows // 4 if batching else rows}

    return {
        "baseline": flags(),
        "length curriculum": flags(metrics=length),
        "rarity curriculum": flags(metrics=rarity),
        "dynamic batching": flags(batching=packs),
        "token dropping": flags(ltd=dropping),
        "all together": flags(length | rarity, packs, dropping),
    }


class Runs:
    def __init__(self, arguments):
        self._folder, self._allowed = arguments.folder, arguments.at_most
        store, model = self._folder / "store", self._folder / "model.json"
        forerun.prepare(
            forerun.PrepareSettings(
                input_files=arguments.corpus, data_dir=store, vocab_size=VOCABULARY
            )
        )
        model.write_text(json.dumps(MODEL))
        self._common = {
            "data_dir": str(store),
            "eval_files": arguments.eval_file,
            "eval_batch_size": 32,
            "max_eval_steps": 24,
            "eval_steps": 0,
            "bert_config_file": str(model),
            "dropout": 0,
            "context_start": False,
            "sampled_words": 0,
            "decay_share": 0.6,
            "weight_decay": 0.01,
            "max_seq_length": LENGTH,
            "max_minutes": arguments.minutes,
        }

    def summaries(self, runs):
        """For each name and its flags. A run is never resumed, which would change its time."""
        missing = [name for name in runs if not (self._folder / name / "summary.json").exists()]
        now, self._allowed = missing[: self._allowed], self._allowed - len(missing)
        with ThreadPoolExecutor(SIDE_BY_SIDE) as pool:
            list(pool.map(lambda name: self._train(name, runs[name]), now))
        if self._allowed < 0:
            sys.exit("more runs are to come; give the same command again")
        return {
            name: json.loads((self._folder / name / "summary.json").read_text()) for name in runs
        }

    def _train(self, name, flags):
        folder, config = self._folder / name, self._folder / f"{name}.json"
        if folder.exists():
            sys.exit(f"{folder} was cut short; remove it")
        config.write_text(json.dumps(self._common | flags | {"output_dir": str(folder)}))
        command = [sys.executable, "-m", "forerun", "train", "--quiet", "--config", config]
        threads = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
        subprocess.run(command, check=True, env=os.environ | threads, stdout=subprocess.DEVNULL)


def seeded(flags, seed):
    return flags | {"seed": seed, "data_efficiency": flags["data_efficiency"] | {"seed": seed}}


def report(results):
    """An arm wins or loses only if its losses and the baseline's do not overlap."""
    baseline = [each["masked_lm_loss"] for each in results["baseline"]]
    for arm, summaries in results.items():
        losses = [each["masked_lm_loss"] for each in summaries]
        verdict = "wins" * (max(losses) < min(baseline)) + "loses" * (min(losses) > max(baseline))
        steps, tokens, seconds = (
            statistics.fmean(each[key] for each in summaries)
            for key in ("step", "tokens", "seconds")
        )
        print(
            f"  {arm:20}{statistics.fmean(losses):.3f} ({min(losses):.3f} to {max(losses):.3f})"
            f"{steps:8,.0f} steps{tokens:12,.0f} tokens{seconds:6.1f} s  {verdict}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("eval_file")
    parser.add_argument("folder", type=Path, help="where the runs are kept")
    parser.add_argument("--minutes", type=float, default=1.5, help="for each run")
    parser.add_argument("--at_most", type=int, default=1000, help="runs to make now")
    runs = Runs(parser.parse_args())
    print(machine())

    grid = {
        f"tuning {rows} {rate}": {
            "global_batch_size": rows,
            "learning_rate": rate,
            "seed": TUNING_SEED,
        }
        for rows, rate in GRID
    }
    tuning = runs.summaries(grid)
    for name, summary in tuning.items():
        print(f"  {name:20}{summary['masked_lm_loss']:.3f}{summary['step']:8,} steps")
    best = min(tuning, key=lambda name: tuning[name]["masked_lm_loss"])
    contenders = arms(grid[best]["global_batch_size"], tuning[best]["step"])
    found = runs.summaries(
        {
            f"{arm} {seed}": seeded(grid[best] | flags, seed)
            for seed in SEEDS
            for arm, flags in contenders.items()
        }
    )
    report({arm: [found[f"{arm} {seed}"] for seed in SEEDS] for arm in contenders})


if __name__ == "__main__":
    main()
