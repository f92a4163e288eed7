"""Small stand-ins for the files, folders and models that the manual's commands name."""

import json
import re
import shutil
from pathlib import Path

import clicks
import profiles
import pyarrow as pa
import pyarrow.parquet as pq
import samples
import transformers
from formats import plain

import forerun
from forerun.planning.profile import write_profile

ROOT = Path(__file__).parents[2]
DOCUMENTS = samples.make_documents(150)
CONFIG = samples.SMALL_BERT | {"max_position_embeddings": 512, "type_vocab_size": 2}


def text(path):
    samples.write_documents(path, DOCUMENTS)


def text_folder(path):
    path.mkdir()
    text(path / "one.txt")


def other_text_folder(path):
    path.mkdir()
    samples.write_documents(path / "one.txt", samples.make_documents(30, seed=path.name))


def shards(path):
    for number in range(2):
        text = samples.write_documents(Path("shard.txt"), samples.make_documents(30, number))
        samples.prepare(text, path / str(number), vocab_file=_sources()["vocab_file"])


def crawl(path):
    lines = (json.dumps({"text": " ".join(each)}) for each in samples.make_documents(9, seed=1))
    Path("crawl/a").mkdir(parents=True)
    Path("crawl/a/b.jsonl.zst").write_bytes(pa.compress("\n".join(lines).encode(), "zstd"))


def labelled(path):
    rows = [f"{each[0]}\t{int('red' in each[0])}\n" for each in DOCUMENTS[:40]]
    path.write_text("sentence\tlabel\n" + "".join(rows))


def entities(path):
    words = (each[0].split() for each in DOCUMENTS[:20])
    lines = (
        [f"{word} {'B-COLOUR' if word == 'red' else 'O'}\n" for word in each] for each in words
    )
    path.write_text("\n".join(map("".join, lines)))


def classifier(path):
    public_model(base := Path("props-model"))
    labelled(rows := Path("props.tsv"))
    samples.call("finetune", {"model": base, "train_file": rows, "max_epochs": 1}, output_dir=path)


def criteo(path):
    rows = [[row % 2, *[row % 7] * 13, *[f"{row % 11:08x}"] * 26] for row in range(200)]
    path.write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))


def day_of_clicks(path):
    pq.write_table(pa.table(clicks.planted_log(200)[0]), str(path).replace("*", "0"))


def public_model(path):
    transformers.BertForMaskedLM(transformers.BertConfig(**CONFIG)).save_pretrained(path)
    samples.write_vocabulary(path / "vocab.txt")


def tf_checkpoint(path):
    model = transformers.BertForPreTraining(transformers.BertConfig(**CONFIG))
    spellings = {
        r"layer\.": "layer_",
        r"(embeddings)\.weight": r"\1",
        r"LayerNorm\.weight": "LayerNorm.gamma",
        r"LayerNorm\.bias": "LayerNorm.beta",
        r"(predictions|relationship)\.bias": r"\1.output_bias",
        r"relationship\.weight": "relationship.output_weights",
        r"\.weight": ".kernel",
        r"\.": "/",
    }
    variables = {}
    for name, weight in model.named_parameters():
        for theirs, googles in spellings.items():
            name = re.sub(theirs, googles, name)
        variables[name] = (weight.T if name.endswith("kernel") else weight).detach().numpy()
    plain.write_checkpoint(path.with_name("bert_model.ckpt"), variables)
    path.with_name("bert_config.json").write_text(json.dumps(CONFIG))
    samples.write_vocabulary(path.with_name("vocab.txt"))


def _sources():
    text(corpus := Path("props.txt"))
    return {"input_files": corpus, "vocab_file": samples.write_vocabulary(Path("props-vocab.txt"))}


def store(path):
    forerun.prepare(forerun.PrepareSettings(**_sources(), data_dir=path))


def records(path):
    flags = {"output_tfrecord_dir": path.parent, "dupe_factor": 2, "max_seq_length": 128}
    forerun.prepare(forerun.PrepareSettings(**_sources(), **flags))


def run(path):
    flags = {"num_train_steps": 11, "global_batch_size": 2, "save_checkpoints_steps": 1}
    samples.train(_sources() | flags, output_dir=path, trace=True, keep_checkpoint_max=11)


def in_a_run(path):
    folder = Path(*path.parts[:2])
    if not folder.exists():
        run(folder)
    if path.parent.name == "checkpoints":
        shutil.copytree(path.with_name("step-1"), path)


def nccl_log(path):
    rows = [(1 << power, 20 + (1 << power) // 10_000) for power in (10, 16, 22, 28)]
    hosts = 4 if "four" in path.name else 1
    path.write_text(profiles.printed_by_nccl_tests(rows, ranks=8 * hosts, hosts=hosts))


MAKERS = {
    r"examples/.*": lambda path: shutil.copy(ROOT / path, path),
    r"runs/classifier": classifier,
    r"entities\.conll|ncbi-disease/.*": entities,
    r"runs/\w+": run,
    r"runs/\w+/.*": in_a_run,
    r"corpus|books": text_folder,
    r"crawl/.*": crawl,
    r"code|papers": other_text_folder,
    r"data/shards": shards,
    r"vocab\.txt": samples.write_vocabulary,
    r"criteo/.*|clicks\.tsv": criteo,
    r"(clicks|new)\.csv": clicks.write_small_log,
    r"logs/day_.*": day_of_clicks,
    r"(held-out|test|zh|ohsumed|abstracts)\.txt": text,
    r".*(train|dev)\.tsv": labelled,
    r"(google(-bert)?|sentence-transformers)/.*": public_model,
    r".*/bert_(model\.ckpt|config\.json)": tf_checkpoint,
    r".*\.tfrecord": records,
    r"data/mine": store,
    r".*-nodes?\.log": nccl_log,
    r"cluster\.json": lambda path: write_profile(path, profiles.cpu_profile()),
    r"script\.py": lambda path: path.write_text("import os\nprint(os.environ['RANK'])\n"),
}


def provide(name):
    """Make it in the working folder, if it is the name of something that a reader would have."""
    path = Path(name)
    for pattern, make in MAKERS.items():
        if re.fullmatch(pattern, path.as_posix()) and not any(Path().glob(f"{path}*")):
            if "*" not in str(path.parent) and make is not in_a_run:
                path.parent.mkdir(parents=True, exist_ok=True)
            make(path)
            return
