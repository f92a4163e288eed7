"""Packing and whole-word masking against transformers' whole-word collator, on one core.

The peer is handed rows that are already tokenized, cut and in memory, in each form that it takes.
forerun's time includes shuffling, packing and reading from the token store.
"""

import argparse
import sys
import tempfile
import warnings
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import transformers
from measuring import fastest, judge, machine, print_rates, rates

import forerun
from forerun.data.batching.examples import SpanExamples
from forerun.data.batching.masking import Masker
from forerun.data.batching.sampling import Cursor, TokenBudgetSampler, load_batch
from forerun.settings.batching import MaskSettings

LENGTH, ROWS_A_ROUND = 128, 4096


def peer_rows(tokenizer, corpus):
    """Documents cut into rows. Only full ones are kept, which spares the peer any padding."""
    documents = Path(corpus).read_text().split("\n\n")[:400]
    encoded = tokenizer(
        documents,
        max_length=LENGTH,
        truncation=True,
        return_overflowing_tokens=True,
        return_offsets_mapping=True,
        return_special_tokens_mask=True,
    )
    names = "input_ids", "offset_mapping", "special_tokens_mask"
    columns = zip(*(encoded[name] for name in names), strict=True)
    rows = [dict(zip(names, row, strict=True)) for row in columns if len(row[0]) == LENGTH]
    return rows[:ROWS_A_ROUND]


def peer(tokenizer, rows, batch_rows, tensors):
    collate = transformers.DataCollatorForLanguageModeling(
        tokenizer,
        whole_word_mask=True,
        mask_replace_prob=1,
        random_replace_prob=0,
        return_tensors=tensors,
    )
    starts = range(0, len(rows), batch_rows)
    return lambda: sum(len(collate(rows[at : at + batch_rows])["labels"]) * LENGTH for at in starts)


def ours(store, batch_rows):
    masker = Masker(store.vocabulary, MaskSettings(masked_lm_prob=0.15, do_whole_word_mask=True))
    examples = SpanExamples(store, LENGTH, masker, 0)
    sample = TokenBudgetSampler(batch_rows * LENGTH).sample(examples, Cursor())
    count = ROWS_A_ROUND // batch_rows
    return lambda: sum(
        len(load_batch(examples, indices).input_ids) for indices, _ in islice(sample, count)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", help="a sentence per line, with blank lines between documents")
    parser.add_argument("vocab_file")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print(machine())
    met = True
    with tempfile.TemporaryDirectory() as folder:
        settings = forerun.PrepareSettings(
            input_files=arguments.corpus, vocab_file=arguments.vocab_file, data_dir=Path(folder)
        )
        forerun.prepare(settings)
        store = forerun.TokenStore(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(Path(folder) / "tokenizer")
        lists = peer_rows(tokenizer, arguments.corpus)
        arrays = [{name: np.array(value) for name, value in row.items()} for row in lists]
        for batch_rows in (32, 256):
            contenders = {"forerun": ours(store, batch_rows)}
            for form, rows in (("lists", lists), ("arrays", arrays)):
                for tensors in ("np", "pt"):
                    name = f"transformers, {form} to {tensors}"
                    contenders[name] = peer(tokenizer, rows, batch_rows, tensors)
            rates(contenders, 1)  # to warm up
            measured = rates(contenders, 5)
            print_rates(measured, "tokens/s")
            best = measured[fastest(measured, "transformers")]
            title = f"{batch_rows} rows, times the collator's speed"
            met &= judge(title, measured["forerun"], best, at_least=10)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
