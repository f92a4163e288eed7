"""Pre-train a ModernBERT for a given time with transformers' Trainer, saving it along the way.

It is run_mlm.py at its best on a CPU: sparse prediction, grouped texts with 30% masked, fp32 or
real bf16, fused AdamW, no dropout, forerun's settings of the allocator and of denormals, and a
learning rate that has fallen to 0 when the time is up. Its clock counts training steps alone:
neither starting, tokenizing nor saving.
"""

import argparse
import json
import time
from pathlib import Path

import datasets
import torch
import transformers

from forerun.training import hardware
from forerun.training.hardware import flushed_to_zero

LENGTH, MASKED_SHARE, WARMUP_SHARE, SNAPSHOTS = 128, 0.3, 0.06, 6
CPU = torch.device("cpu")


class Clock(transformers.TrainerCallback):
    def __init__(self, seconds, folder, tokenizer):
        self.limit, self.folder, self.tokenizer = seconds, folder, tokenizer
        self.seconds, self.snapshots = 0.0, []

    def rate_share(self, step):
        done = self.seconds / self.limit
        return min(done / WARMUP_SHARE, max(0.0, 1 - done) / (1 - WARMUP_SHARE))

    def on_train_begin(self, args, state, control, **more):
        self.last = time.monotonic()

    def on_step_end(self, args, state, control, model, **more):
        self.seconds += time.monotonic() - self.last
        if self.seconds >= self.limit * (len(self.snapshots) + 1) / SNAPSHOTS:
            path = self.folder / f"step-{state.global_step}"
            model.save_pretrained(path)
            self.tokenizer.save_pretrained(path)
            tokens = state.global_step * args.per_device_train_batch_size * LENGTH
            self.snapshots.append({"seconds": self.seconds, "tokens": tokens, "model": path.name})
        control.should_training_stop = self.seconds >= self.limit
        self.last = time.monotonic()


def grouped_texts(corpus, tokenizer):
    def group(batch):
        lines = tokenizer(batch["text"], add_special_tokens=False)["input_ids"]
        ids, size = [token for line in lines for token in line], LENGTH - 2
        ends = [tokenizer.cls_token_id], [tokenizer.sep_token_id]
        firsts = range(0, len(ids) - size + 1, size)
        return {"input_ids": [ends[0] + ids[first : first + size] + ends[1] for first in firsts]}

    text = datasets.Dataset.from_dict({"text": corpus.read_text().splitlines()})
    return text.map(group, batched=True, batch_size=10_000, remove_columns=["text"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("model", help="the model whose shape and vocabulary are taken")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--minutes", type=float, required=True)
    parser.add_argument("--rate", type=float, required=True)
    parser.add_argument("--rows", type=int, required=True)
    arguments = parser.parse_args()

    hardware.tune_process(CPU)
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    config = transformers.ModernBertConfig.from_pretrained(arguments.model, sparse_prediction=True)
    # The biases and the high rotary base serve only forerun's starts.
    config.attention_bias = False
    config.rope_parameters["full_attention"]["rope_theta"] = 10_000.0
    model = transformers.ModernBertForMaskedLM(config)
    clock = Clock(60 * arguments.minutes, arguments.folder, tokenizer)
    groups = [
        {
            "params": [each for each in model.parameters() if each.ndim == ndim],
            "weight_decay": decay,
        }
        for ndim, decay in ((2, 0.01), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, arguments.rate, betas=(0.9, 0.98), fused=True)
    transformers.Trainer(
        model,
        transformers.TrainingArguments(
            arguments.folder,
            max_steps=1 << 30,
            per_device_train_batch_size=arguments.rows,
            use_cpu=True,
            bf16=hardware.choose_precision("auto", CPU) == "bf16",
            save_strategy="no",
            logging_steps=200,
            disable_tqdm=True,
            report_to="none",
        ),
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=MASKED_SHARE),
        grouped_texts(arguments.corpus, tokenizer),
        callbacks=[clock],
        optimizers=(optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, clock.rate_share)),
    ).train()
    (arguments.folder / "snapshots.json").write_text(json.dumps(clock.snapshots))


if __name__ == "__main__":
    with flushed_to_zero():
        main()
