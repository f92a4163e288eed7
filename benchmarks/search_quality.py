"""What a few minutes on a collection's documents, without its queries, do for searching it.

python benchmarks/search_quality.py CRANFIELD --minutes 5 --models MODEL ...

The folder is in BEIR's layout. The recipe was tuned with Cranfield's odd-numbered queries in view,
so the even-numbered ones are also scored by themselves.
"""

import argparse
import re
import tempfile
from collections import Counter
from math import log
from pathlib import Path
from statistics import fmean

import forerun
from forerun.data.labelled.beir import read_beir
from forerun.tasks.finetune.embedding_pipeline import HITS, ranking_scores

BASE = "google/bert_uncased_L-2_H-128_A-2"
K1, B = 1.2, 0.75


def bm25_hits(task):
    """Plain BM25 on lower-cased words, with no stemming and no stop words."""
    documents = [Counter(re.findall(r"\w+", text.lower())) for text in task.documents]
    mean_length = fmean(each.total() for each in documents)
    postings = {}
    for number, counts in enumerate(documents):
        norm = K1 * (1 - B + B * counts.total() / mean_length)
        for word, count in counts.items():
            postings.setdefault(word, {})[number] = count * (K1 + 1) / (count + norm)
    for query in task.queries:
        scores = Counter()
        for found in (postings.get(word, {}) for word in re.findall(r"\w+", query.lower())):
            rarity = log(1 + (len(documents) - len(found) + 0.5) / (len(found) + 0.5))
            scores.update({number: rarity * weight for number, weight in found.items()})
        yield [number for number, _ in scores.most_common(HITS)]


def model_hits(model, folder, task):
    numbers = {name: number for number, name in enumerate(task.document_ids)}
    result = forerun.predict(forerun.PredictSettings(model=model, input_files=[str(folder)]))
    return [[numbers[hit["id"]] for hit in each["hits"]] for each in result["predictions"]]


def show(name, hits, task):
    pairs = zip(hits, task.relevance, strict=True)
    scores = [ranking_scores(*pair)[f"ndcg_at_{HITS}"] for pair in pairs]
    print(f"{name}: nDCG@10 {fmean(scores):.3f}, on even queries {fmean(scores[1::2]):.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--minutes", type=float, help="train for so long")
    parser.add_argument("--models", nargs="*", default=[], help="also score these as they are")
    parser.add_argument("--output_dir", type=Path, help="keep the run here")
    flags = parser.parse_args()
    task = read_beir(flags.folder, ["test"])
    show("BM25", bm25_hits(task), task)
    with tempfile.TemporaryDirectory() as scratch:
        if flags.minutes:
            settings = forerun.FinetuneSettings(
                model=BASE,
                train_file=flags.folder,
                eval_file=flags.folder,
                max_minutes=flags.minutes,
                eval_steps=0,
                output_dir=flags.output_dir or scratch,
            )
            summary = forerun.finetune(settings)
            print(f"before training: nDCG@10 {summary['before_training']['ndcg_at_10']:.3f}")
            flags.models.insert(0, summary["model"])
        for model in flags.models:
            show(model, model_hits(model, flags.folder, task), task)


if __name__ == "__main__":
    main()
