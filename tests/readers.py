"""Every reader of users' text files, with a clean file for it. The fuzzer starts from these too."""

import csv
import io
import json
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import samples
from profiles import cpu_profile, links, printed_by_nccl_tests

from forerun.data.batching.masking import StopWords
from forerun.data.clicks.columns import choose_columns
from forerun.data.clicks.rows import read_rows
from forerun.data.clicks.schema import read_schema
from forerun.data.corpus.added_words import read_words
from forerun.data.corpus.blocks import read_blocks
from forerun.data.corpus.sources import find_sources
from forerun.data.corpus.vocabulary import Vocabulary, load_vocabulary
from forerun.data.labelled import read_labelled
from forerun.data.labelled.beir import read_judgements, read_texts_by_id
from forerun.data.labelled.questions import read_questions
from forerun.data.labelled.related import read_related
from forerun.data.labelled.tagged import read_tagged
from forerun.formats.tf_checkpoint import find_checkpoint
from forerun.models.registry import read_model_config
from forerun.planning.gpt.model_config import KNOWN_MODELS, read_shape
from forerun.planning.hardware_file import read_profile_or_hardware
from forerun.planning.nccl_tests import read_tests
from forerun.planning.profile import read_profile, to_json
from forerun.settings.commands import TrainSettings
from forerun.settings.config_file import read_config
from forerun.settings.corpus import ReadingSettings
from forerun.settings.deepspeed import read_deepspeed_config
from forerun.settings.dlrm import ColumnSettings
from forerun.settings.finetune import ColumnFlags, LabelSettings
from forerun.simulator import read_busbw, read_model, read_network, read_system
from forerun.simulator.chakra.reader import read_groups

EXAMPLES = Path(__file__).parent.parent / "examples"


class Reader(NamedTuple):
    read: Callable[[Path], object]
    """Gives what the file means, with nothing of its name or its line numbers."""
    clean: str


def corpus(path):
    """A space at a line's end is part of the text, which a tokenizer may want. It is left out of
    the comparison, and all other whitespace counts."""
    (source,) = find_sources([str(path)])
    blocks = read_blocks(source, ReadingSettings())
    documents = [each for block in blocks for each in block.documents(None) if each.text]
    return [[re.sub(r"(?m) $", "", text) for text in each.sentences] for each in documents]


def whole_file(path):
    """Such a file keeps its whitespace, so two that differ only in that are compared by words."""
    return ["".join(sentences).split() for sentences in corpus(path)]


def vocabulary(path):
    found = load_vocabulary(path)
    return found.tokens, found.lower_case


@cache
def small_vocabulary():
    return Vocabulary.from_tokens(samples.TOKENS, lower_case=True)


def stop_words(path):
    ids = np.arange(len(samples.TOKENS))
    found = StopWords(path, small_vocabulary())(ids, np.ones(len(ids), bool))
    return [samples.TOKENS[index] for index in ids[found]]


def labelled(path):
    found = read_labelled(path, LabelSettings(train_file=path, eval_file=path))
    return found.texts, found.targets(found.classes("auto"))


def label_sets(path):
    found = read_labelled(path, LabelSettings(train_file=path))
    return found.texts, found.labels, found.classes("auto")


def tagged(path):
    return [each[:4] for each in read_tagged(path, ColumnFlags())[1]]


def questions(path):
    return [each[:4] for each in read_questions(path, ColumnFlags())[1]]


def related(path):
    return read_related(path, LabelSettings(train_file=path))


def judgements(path):
    return [each[1:] for each in read_judgements(path)]


def click_log(path):
    columns, _ = choose_columns(path, ColumnSettings())
    blocks = [
        (rows.labels, rows.dense, rows.counts, rows.ids) for rows, _ in read_rows(path, columns)
    ]
    return [np.concatenate(parts).tolist() for parts in zip(*blocks, strict=True)]


def config(path):
    return dict(sorted(read_config(path, TrainSettings).items()))


def checkpoint_state(path):
    for step in (10, 20):
        path.with_name(f"model.ckpt-{step}.index").touch()
    found = find_checkpoint(path)
    return found and found.name


def nccl_tests(path):
    return [(test.kind, test.ranks, test.nodes, test.points()) for test in read_tests(path)]


def table(rows, delimiter=","):
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue()


def json_lines(rows):
    records = (dict(zip(rows[0], row, strict=True)) for row in rows[1:])
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def pdf_of(lines):
    """Return a page with these lines. PDFium rebuilds the table of offsets that it lacks."""
    shown = " ".join(f"({line}) Tj T*" for line in lines)
    page = f"BT /F 12 Tf 14 TL 72 720 Td {shown} ET"
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        "<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
        "<< /Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] /Contents 4 0 R"
        " /Resources << /Font << /F 5 0 R >> >> >>",
        f"<< /Length {len(page)} >>\nstream\n{page}\nendstream",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>",
    ]
    body = "".join(f"{n} 0 obj\n{each}\nendobj\n" for n, each in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer\n<< /Root 1 0 R >>\n%%EOF\n"


def example(name):
    return (EXAMPLES / name).read_text()


_SENTENCES = [
    ["The café’s owner said “good morning”, twice.", "Then she closed the door."],
    ['A naïve "critic" wrote a résumé; nobody read it.', "It rained all day."],
    ["They met at the château.", "The soirée went on until dawn."],
]
_TEXTS = [" ".join(each) for each in _SENTENCES]
_DOCUMENTS = [("id", "text"), *enumerate(_TEXTS, 1)]
_REVIEWS = [("sentence", "label"), *zip(_TEXTS, [1, 0, 1], strict=True)]
_PAIRS = [
    ("sentence1", "sentence2", "score"),
    *((*pair, score) for pair, score in zip(_SENTENCES, [0.5, 3.25, 4.0], strict=True)),
]
_TRIPLETS = [("anchor", "positive", "negative"), *((*pair, pair[0][::-1]) for pair in _SENTENCES)]
_QUERIES = [("_id", "text"), *((f"q{number}", text) for number, text in enumerate(_TEXTS))]
_JUDGEMENTS = [
    ("query-id", "corpus-id", "score"),
    ("q0", "d1", 1),
    ("q1", "d7", 2),
    ("q1", "d2", 0),
]
_TOPICS = [("text", "labels"), *zip(_TEXTS, ["food|talk", "talk", "night|food"], strict=True)]
_CONLL = "".join(
    "".join(f"{word} {'O' if word.isascii() else 'B-LOAN'}\n" for word in text.split()) + "\n"
    for text in _TEXTS
)
_SPANS = [("text", "spans"), *((text, [[0, text.index(" "), "FIRST"]]) for text in _TEXTS)]
_QUESTIONS = [("question", "context", "answer"), *(("What?", t, t.split()[1]) for t in _TEXTS)]
_SQUAD = [
    {"context": text, "qas": [{"question": question, "answers": [{"text": answer}]}]}
    for question, text, answer in _QUESTIONS[1:]
]
_CLICKS = [
    ("label", "price", "age", "user_id", "city", "tags"),
    (1, 12.5, 31, 7, "Zürich", "a|b"),
    (0, -0.25, "", 8, "São Paulo", ""),
    (0, 1250.75, 45, 7, "Orléans", "b"),
    (1, 3.0, 19, 9, "Málaga", "c|a"),
]
_CRITEO = [[row % 2, *range(row, row + 13), *[f"68fd1e6{row}"] * 26] for row in range(4)]
_SCHEMA = """\
label: rating
label_threshold: 4
time: "été à"
columns:
  prix_payé: dense
  scène: {kind: dense, width: 8}
  déjà_vus: {kind: categorical, separator: "^", pooling: mean}
"""
_SETTINGS = {"output_dir": "runs/café", "learning_rate": 0.0005, "num_train_steps": 2000}

READERS = {
    "sentences.txt": Reader(corpus, "\n\n".join(map("\n".join, _SENTENCES)) + "\n"),
    "documents.txt": Reader(corpus, "\n".join(_TEXTS) + "\n"),
    "corpus.jsonl": Reader(corpus, json_lines(_DOCUMENTS)),
    "corpus.csv": Reader(corpus, table(_DOCUMENTS)),
    "corpus.tsv": Reader(corpus, table(_DOCUMENTS, "\t")),
    "corpus.json": Reader(
        corpus, "[\n" + ",\n".join(json_lines(_DOCUMENTS).splitlines()) + "\n]\n"
    ),
    "wiki_00": Reader(
        corpus, "".join(f'<doc id="1" title="A">\nA\n\n{text}\n</doc>\n' for text in _TEXTS)
    ),
    "manual.md": Reader(whole_file, "# A day\n\n" + "".join(f"- {text}\n" for text in _TEXTS)),
    "script.py": Reader(
        whole_file, "def say():\n" + "".join(f"    print({t!r})\n" for t in _TEXTS)
    ),
    "page.html": Reader(corpus, "<html>\n" + "".join(f"<p>{text}</p>\n" for text in _TEXTS)),
    "vocab.txt": Reader(
        vocabulary, "\n".join([*samples.TOKENS, "café", "très", "façon", "être", ""])
    ),
    "tokenizer.json": Reader(vocabulary, small_vocabulary().tokenizer.to_str(pretty=True)),
    "added_words.txt": Reader(read_words, "ibuprofen\nheart attack\ncafé\ntrès\nfaçon\n"),
    "stop_words.txt": Reader(stop_words, "the\nand\nnear\ncafé\n"),
    "reviews.tsv": Reader(labelled, table(_REVIEWS, "\t")),
    "pairs.csv": Reader(labelled, table(_PAIRS)),
    "reviews.jsonl": Reader(labelled, json_lines(_REVIEWS)),
    "topics.csv": Reader(label_sets, table(_TOPICS)),
    "words.conll": Reader(tagged, _CONLL),
    "spans.jsonl": Reader(tagged, json_lines(_SPANS)),
    "questions.csv": Reader(questions, table(_QUESTIONS)),
    "squad.json": Reader(
        questions, json.dumps({"data": [{"paragraphs": _SQUAD}]}, indent=1, ensure_ascii=False)
    ),
    "triplets.csv": Reader(related, table(_TRIPLETS)),
    "queries.jsonl": Reader(read_texts_by_id, json_lines(_QUERIES)),
    "qrels.tsv": Reader(judgements, table(_JUDGEMENTS, "\t")),
    "clicks.csv": Reader(click_log, table(_CLICKS)),
    "criteo.tsv": Reader(click_log, table(_CRITEO, "\t")),
    "clicks.libsvm": Reader(click_log, "+1 3:1 7:0.5\n-1 2:1\n-1 2:1 3:1 7:-4e1\n"),
    "clicks.libffm": Reader(click_log, "1 0:3:1 1:8:1 1:9:1\n0 0:4:1 2:20:0.5\n"),
    "schema.yaml": Reader(read_schema, _SCHEMA),
    "config.json": Reader(config, json.dumps(_SETTINGS, indent=2, ensure_ascii=False) + "\n"),
    "config.toml": Reader(config, "".join(f"{k} = {v!r}\n" for k, v in _SETTINGS.items())),
    "config.yaml": Reader(config, "".join(f"{k}: {v}\n" for k, v in _SETTINGS.items())),
    "ds_config.json": Reader(read_deepspeed_config, example("ds_config.json")),
    "bert_config.json": Reader(read_model_config, json.dumps(samples.SMALL_BERT, indent=2)),
    "checkpoint": Reader(checkpoint_state, 'model_checkpoint_path: "model.ckpt-20"\n'),
    "dlrm.txt": Reader(read_model, example("simulator/dlrm.txt")),
    "moe.txt": Reader(read_model, example("simulator/moe.txt")),
    "network.json": Reader(
        lambda path: read_network(path).dimensions, example("simulator/network.json")
    ),
    "system.txt": Reader(
        lambda path: read_system(path)._replace(origins={}), example("simulator/system.txt")
    ),
    "network.yml": Reader(
        lambda path: read_network(path).dimensions, example("simulator/network.yml")
    ),
    "system.json": Reader(
        lambda path: read_system(path)._replace(origins={}), example("simulator/system.json")
    ),
    "groups.json": Reader(read_groups, '{\n  "1": [0, 1],\n  "2": [2, 3]\n}\n'),
    "busbw.yaml": Reader(
        lambda path: read_busbw(path).bytes_per_ns, example("simulator/busbw.yaml")
    ),
    "profile.json": Reader(read_profile, json.dumps(to_json(cpu_profile(between=links(1e9))))),
    "hardware.toml": Reader(
        read_profile_or_hardware, 'like = "h100"\nteraflops = 756.5\nnetwork = "800Gbit/s"\n'
    ),
    "decoder.json": Reader(
        lambda path: read_shape(str(path)), json.dumps(KNOWN_MODELS["deepseek-v3"], indent=2)
    ),
    "nccl.txt": Reader(nccl_tests, printed_by_nccl_tests([(1024, 20.5), (1 << 20, 60.0)])),
    "nccl.csv": Reader(
        nccl_tests,
        "size,count,type,time,busbw\n1200,300,float,20.5,0.1\n6000000,1500000,float,100.0,100.0\n",
    ),
}
