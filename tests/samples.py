"""Small corpora and vocabularies, and ways to run forerun on them."""

import json
import random
import subprocess
import sys
from pathlib import Path

from safetensors.numpy import load_file

import forerun

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
NOUNS = ["cat", "dog", "bird", "horse", "river", "stone", "house", "tree", "ship", "cloud"]
VERBS = ["see", "follow", "paint", "watch", "lift", "push"]
ADJECTIVES = ["red", "old", "small", "quiet", "warm", "bright"]
TOKENS = [
    *SPECIAL,
    *(".", ",", "[", "]", "the", "a", "and", "near", "cafe", "mask", "##s", "##ed", "##ish"),
    *NOUNS,
    *VERBS,
    *ADJECTIVES,
]
SMALL_BERT = {
    "model_type": "bert",
    "vocab_size": len(TOKENS),
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
    "max_position_embeddings": 64,
}
SMALL_MODERNBERT = SMALL_BERT | {"model_type": "modernbert", "local_attention": 8}


def make_documents(count, seed=0, most_sentences=12):
    rng = random.Random(seed)

    def phrase():
        return f"{rng.choice(ADJECTIVES)}{rng.choice(['', 'ish'])} {rng.choice(NOUNS)}s"

    return [
        [
            f"The {phrase()} {rng.choice(VERBS)}ed the {phrase()} near a {rng.choice(NOUNS)}."
            for _ in range(rng.randint(2, most_sentences))
        ]
        for _ in range(count)
    ]


def write_documents(path, documents):
    path.write_text("\n\n".join("\n".join(document) for document in documents) + "\n")
    return path


def write_vocabulary(path, tokens=TOKENS):
    path.write_text("".join(f"{token}\n" for token in tokens))
    return path


def prepare(files, folder, **settings):
    forerun.prepare(forerun.PrepareSettings(input_files=files, data_dir=folder, **settings))
    return forerun.TokenStore(folder)


def contents(store):
    return [store.document(index).tolist() for index in range(len(store))]


def train(settings, **changes):
    return forerun.train(forerun.TrainSettings(**settings | changes))


def call(name, settings, **changes):
    """`train`, `finetune` or `dlrm`."""
    kind = getattr(forerun, f"{name.title()}Settings")
    return getattr(forerun, name)(kind(**settings | changes))


def files_in(folder):
    files = filter(Path.is_file, folder.rglob("*"))
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def command(name, settings, **changes):
    flags = [f"--{key}={value}" for key, value in (settings | changes).items()]
    return [sys.executable, "-m", "forerun", name, *flags]


def run(name, settings, **changes):
    return subprocess.run(command(name, settings, **changes), capture_output=True, text=True)


def weights(run_folder):
    return load_file(run_folder / "model" / "model.safetensors")


def same_weights(first, second):
    a, b = weights(first), weights(second)
    return a.keys() == b.keys() and all((a[name] == b[name]).all() for name in a)


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
