"""Each of the classic scripts' 54 flags changes the outcome that it should."""

import json
import sys
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from samples import SMALL_BERT, SPECIAL, TOKENS, read_lines, weights, write_vocabulary

import forerun
from forerun import InspectSettings, PrepareSettings, TrainSettings, UserError
from forerun.cli.arguments import parse_arguments
from forerun.training import hardware, xla

PREPARE = (
    "--input_files={}/train.txt --vocab_file={}/vocab.txt --output_tfrecord_dir=out "
    "--max_seq_length=32 --dupe_factor=2"
)
TRAIN = (
    "--train_tfrecord_dir={}/few --eval_tfrecord_dir={}/few --bert_config_file={}/config.json "
    "--output_dir=out --do_train=true --do_eval=true --device=cpu --precision=fp32 --print_steps=1 "
    "--train_batch_size=8 --num_train_steps=8 --num_warmup_steps=2 --learning_rate=0.01"
)


class Records:
    def __init__(self, settings):
        self.files = forerun.prepare(settings)["tfrecord_files"]
        rows = [row for path in self.files for row in forerun.inspect(InspectSettings(path=path))]
        self.rows = {name: np.array([row[name] for row in rows]) for name in rows[0]}
        self.count, self.lengths = len(rows), self.rows["input_mask"].sum(1)
        self.masked = np.zeros_like(self.rows["input_ids"], bool)
        self.ids = self.rows["input_ids"].copy()
        row, slot = np.nonzero(self.rows["masked_lm_weights"])
        at = row, self.rows["masked_lm_positions"][row, slot]
        self.masked[at], self.ids[at] = True, self.rows["masked_lm_ids"][row, slot]
        self.beside_a_mask = (self.masked[:, 1:] & self.masked[:, :-1]).sum() / self.masked.sum()

    def share(self, token):
        return (self.ids == TOKENS.index(token)).mean()

    def half_masked(self, second_halves):
        return (
            np.isin(self.ids[:, 1:], second_halves)
            & (self.ids[:, :-1] > 4)
            & (self.masked[:, 1:] != self.masked[:, :-1])
        ).sum()

    @property
    def mixed(self):
        """Of the pairs from halves.txt, the share with both a cat and a dog."""
        has = [(self.ids == TOKENS.index(token)).any(1) for token in ("cat", "dog")]
        return (has[0] & has[1]).mean()


class Run:
    def __init__(self, settings):
        self.folder, self.error = settings.output_dir.resolve(), ""
        try:
            self.summary = forerun.train(settings)
        except UserError as error:
            self.error = str(error)
        self.fake_xla = SimpleNamespace(**vars(sys.modules["torch_xla"]))

    def logged(self, key, log="metrics"):
        return [line[key] for line in read_lines(self.folder / f"{log}.jsonl")]

    @cached_property
    def weights(self):
        return np.concatenate([each.ravel() for _, each in sorted(weights(self.folder).items())])

    @property
    def saved(self):
        return sorted(int(path.name[5:]) for path in (self.folder / "checkpoints").iterdir())

    @property
    def rates(self):
        return np.array(self.logged("learning_rate"))


def moves_the_weights(a, b):
    return a.logged("loss")[0] == b.logged("loss")[0] and np.abs(a.weights - b.weights).max() > 1e-4


PIECES = [TOKENS.index(piece) for piece in ("##s", "##ed", "##ish")]
HALVES = "--input_files={}/halves.txt --random_next_sentence=true"
CHINESE = "--input_files={}/zh.txt --vocab_file={}/zh-vocab.txt"
STALLED = "--early_stop=true --save_checkpoints_steps=1 --learning_rate=1e-12"
TPU = "--use_tpu=true --num_tpu_cores=1"

# The flag, other flags for both sides, and what must hold of the outcomes without and with it.
DATA_FLAGS = [
    ("--seed=1", "", lambda a, b: not np.array_equal(a.ids[:9], b.ids[:9])),
    ("--input_files={}/halves.txt", "", lambda a, b: a.share("ship") > b.share("ship") == 0),
    (
        "--vocab_file={}/reversed.txt",
        "",
        lambda a, b: (a.ids[0, 0], b.ids[0, 0]) == (2, len(TOKENS) - 3),
    ),
    ("--do_lower_case=false", "", lambda a, b: b.share("[UNK]") > a.share("[UNK]") == 0),
    (
        "--stop_words_file={}/stop.txt",
        "",
        lambda a, b: (
            [x.masked[x.ids == TOKENS.index("the")].any() for x in (a, b)] == [True, False]
        ),
    ),
    ("--random_queue_size=10", HALVES, lambda a, b: a.mixed > 0.1 and b.mixed == 0),
    ("--output_tfrecord_dir=other", "", lambda a, b: b.files[0] == "other/example_0.tfrecord"),
    (
        "--num_output_tfrecord=3",
        "",
        lambda a, b: (len(a.files), len(b.files), a.count) == (10, 3, b.count),
    ),
    ("--max_seq_length=48", "", lambda a, b: (a.lengths.max(), b.lengths.max()) == (32, 48)),
    ("--masked_lm_prob=0.3", "", lambda a, b: 1.8 < b.masked.sum() / a.masked.sum() < 2.2),
    (
        "--max_predictions_per_seq=2",
        "",
        lambda a, b: (a.masked.sum(1).max(), b.masked.sum(1).max()) == (5, 2),
    ),
    ("--dupe_factor=6", "", lambda a, b: 2.8 < b.count / a.count < 3.2),
    (
        "--sentence_order_prediction=false",
        "",
        lambda a, b: (
            "next_sentence_labels" in a.rows.keys() - b.rows.keys()
            and ((b.ids == 3).sum(1) == 1).all()
        ),
    ),
    (
        "--random_next_sentence=true",
        "--input_files={}/halves.txt",
        lambda a, b: a.mixed == 0 < b.mixed,
    ),
    (
        "--do_whole_word_mask=false",
        "",
        lambda a, b: a.half_masked(PIECES) == 0 < b.half_masked(PIECES),
    ),
    (
        "--do_whole_word_mask_cn=true",
        CHINESE,
        lambda a, b: a.half_masked([6, 9]) > b.half_masked([6, 9]) == 0,
    ),
    (
        "--ngram=1",
        "--do_whole_word_mask=false",
        lambda a, b: b.beside_a_mask < a.beside_a_mask - 0.15,
    ),
    (
        "--favor_shorter_ngram=false",
        "--do_whole_word_mask=false",
        lambda a, b: b.beside_a_mask > a.beside_a_mask + 0.05,
    ),
    ("--short_seq_prob=1", "", lambda a, b: b.lengths.mean() < a.lengths.mean() - 2),
]
TRAINING_FLAGS = [
    ("--device=cuda", "", lambda a, b: not a.error and "finds no such device" in b.error),
    (
        "--do_train=false",
        "--init_checkpoint={}/trained",
        lambda a, b: (
            a.saved == [8] and b.summary["step"] == 0 and not (b.folder / "model").exists()
        ),
    ),
    (
        "--do_eval=false",
        "",
        lambda a, b: [(x.folder / "eval_results.txt").exists() for x in (a, b)] == [True, False],
    ),
    ("--bert_config_file={}/deeper.json", "", lambda a, b: len(b.weights) > len(a.weights)),
    (
        "--init_checkpoint={}/trained",
        "",
        lambda a, b: b.logged("loss")[0] < a.logged("loss")[0] - 0.3,
    ),
    (
        "--train_batch_size=16",
        "",
        lambda a, b: 1.8 < b.summary["tokens"] / a.summary["tokens"] < 2.2,
    ),
    (
        "--eval_batch_size=2",
        "--max_eval_steps=1",
        lambda a, b: a.summary["unigram_loss"] != b.summary["unigram_loss"],
    ),
    ("--optimizer=lamb", "", moves_the_weights),
    ("--poly_power=2", "", lambda a, b: np.allclose([a.rates[4], b.rates[4]], [0.005, 0.0025])),
    (
        "--learning_rate=0.02",
        "",
        lambda a, b: np.allclose(b.rates, 2 * a.rates) and moves_the_weights(a, b),
    ),
    ("--max_grad_norm=0.001", "", moves_the_weights),
    ("--weight_decay=5", "", lambda a, b: np.abs(b.weights).sum() < np.abs(a.weights).sum()),
    ("--adam_epsilon=0.1", "", moves_the_weights),
    (
        "--max_epochs=1",
        "",
        lambda a, b: 0 < b.summary["step"] < 8 and np.allclose(b.rates, a.rates[: len(b.rates)]),
    ),
    ("--num_train_steps=5", "", lambda a, b: (a.summary["step"], b.summary["step"]) == (8, 5)),
    ("--num_warmup_steps=0", "", lambda a, b: (a.rates[0], b.rates[0]) == (0, 0.01)),
    ("--start_warmup_step=3", "", lambda a, b: np.allclose(b.rates[:5], [0, 0, 0, 0, 0.005])),
    ("--print_steps=4", "", lambda a, b: b.logged("step") == [4, 8] != a.logged("step")),
    ("--output_dir=other", "", lambda a, b: (b.folder.name, b.saved) == ("other", [8])),
    ("--save_checkpoints_steps=3", "", lambda a, b: (a.saved, b.saved) == ([8], [3, 6, 8])),
    (
        "--keep_checkpoint_max=0",
        "--save_checkpoints_steps=1",
        lambda a, b: (len(a.saved), len(b.saved)) == (5, 8),
    ),
    (
        "--save_checkpoints_per_epoch=true",
        "--do_eval=false",
        lambda a, b: len(b.saved) > 1 and b.saved == b.logged("step", "evaluations"),
    ),
    ("--train_tfrecord_dir={}/many", "", lambda a, b: a.logged("loss") != b.logged("loss")),
    (
        "--eval_tfrecord_dir={}/many",
        "",
        lambda a, b: (a.weights == b.weights).all() and a.summary["loss"] != b.summary["loss"],
    ),
    ("--early_stop=false", STALLED, lambda a, b: (a.summary["step"], b.summary["step"]) == (3, 8)),
    ("--max_steps_without_increase=4", STALLED, lambda a, b: b.summary["step"] == 5),
    ("--throttle_secs=999", STALLED, lambda a, b: b.logged("step", "evaluations") == [1, 8]),
    (
        "--use_tpu=true",
        "--num_tpu_cores=1 --dropout=0 --micro_batch_size=3",
        lambda a, b: (
            b.fake_xla.graphs == 8
            and np.allclose(a.logged("loss"), b.logged("loss"), atol=1e-4)
            and a.summary["loss"] == pytest.approx(b.summary["loss"], abs=1e-3)
        ),
    ),
    (
        "--num_tpu_cores=4",
        TPU,
        lambda a, b: not a.fake_xla.shapes and len(b.fake_xla.shapes) == 1 and not b.error,
    ),
    (
        "--tpu_name=mine",
        TPU,
        lambda a, b: "gcloud compute tpus tpu-vm ssh mine " in b.error and not a.error,
    ),
    ("--tpu_zone=us-x", f"{TPU} --tpu_name=mine", lambda a, b: "--zone=us-x" in b.error),
    ("--gcp_project=ours", f"{TPU} --tpu_name=mine", lambda a, b: "--project=ours" in b.error),
    (
        "--master=grpc://a:1",
        TPU,
        lambda a, b: "no counterpart" in b.error and "PJRT_DEVICE=TPU forerun train --" in b.error,
    ),
]
TESTED_APART = ["--iterations_per_loop", "--device_ids"]


@pytest.fixture(scope="module")
def files(material, tmp_path_factory):
    folder = tmp_path_factory.mktemp("flags")
    for name in ("train.txt", "vocab.txt", "config.json"):
        (folder / name).write_bytes((material / name).read_bytes())
    write_vocabulary(folder / "reversed.txt", TOKENS[::-1])
    write_vocabulary(folder / "zh-vocab.txt", [*SPECIAL, *"我们在北京。"])
    (folder / "zh.txt").write_text(("我们在北京。\n" * 4 + "\n") * 30)
    (folder / "halves.txt").write_text(("A cat.\n" * 9 + "\n") * 10 + ("A dog.\n" * 9 + "\n") * 10)
    (folder / "stop.txt").write_text("the\n")
    (folder / "deeper.json").write_text(json.dumps(SMALL_BERT | {"num_hidden_layers": 3}))
    (folder / "few.txt").write_text(
        "\n\n".join((folder / "train.txt").read_text().split("\n\n")[:12])
    )
    for name, text in (("few", "few"), ("many", "train")):
        flags = f"{PREPARE} --dupe_factor=1 --output_tfrecord_dir={{}}/{name}"
        forerun.prepare(settings_of(PrepareSettings, folder, flags.replace("train", text)))
    forerun.train(settings_of(TrainSettings, folder, TRAIN + " --output_dir={}/trained"))
    return folder


def settings_of(kind, files, flags):
    last = {word.partition("=")[0]: word.replace("{}", str(files)) for word in flags.split()}
    return parse_arguments(kind, list(last.values())).settings


@pytest.fixture
def outcome(files, tmp_path, monkeypatch):
    """Runs a command line in a folder of its own, with a stand-in for torch_xla on the CPU."""

    def run(kind, flags):
        fake = SimpleNamespace(
            graphs=0,
            shapes=set(),
            device=lambda: torch.device("cpu"),
            manual_seed=torch.manual_seed,
        )
        fake.sync = lambda: setattr(fake, "graphs", fake.graphs + 1)
        fake.use_spmd, fake.global_runtime_device_count, fake.Mesh = (
            lambda: None,
            lambda: 4,
            lambda *_: None,
        )
        fake.mark_sharding = lambda tensor, *_: tensor.ndim == 4 and fake.shapes.add(tensor.shape)
        for name in ("", ".runtime", ".distributed.spmd"):
            monkeypatch.setitem(sys.modules, f"torch_xla{name}", fake)
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        monkeypatch.chdir(folder)
        return (Records if kind is PrepareSettings else Run)(settings_of(kind, files, flags))

    monkeypatch.setenv("PJRT_DEVICE", "CPU")
    monkeypatch.setattr(xla, "on_tpu_vm", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return run


@pytest.mark.parametrize(
    ("kind", "base", "flag", "others", "holds"),
    [
        pytest.param(kind, base, *row, id=row[0].partition("=")[0])
        for kind, base, rows in (
            (PrepareSettings, PREPARE, DATA_FLAGS),
            (TrainSettings, TRAIN, TRAINING_FLAGS),
        )
        for row in rows
    ],
)
def test_flag(outcome, kind, base, flag, others, holds):
    assert holds(outcome(kind, f"{base} {others}"), outcome(kind, f"{base} {others} {flag}"))


def test_iterations_per_loop_sets_how_often_losses_are_read(outcome, monkeypatch):
    read_at, item = [], torch.Tensor.item
    monkeypatch.setattr(
        torch.Tensor,
        "item",
        lambda tensor: read_at.append(sys.modules["torch_xla"].graphs) or item(tensor),
    )
    run = outcome(TrainSettings, f"{TRAIN} {TPU} --iterations_per_loop=3")
    assert set(read_at) - {0} == {3, 6, 8} and run.logged("step") == list(range(1, 9))


def test_device_ids_choose_the_gpu_and_multiply_the_batch(files, monkeypatch):
    from forerun.models.bert.config import BertConfig
    from forerun.tasks.mlm import choices
    from forerun.tasks.mlm.choices import Scale
    from forerun.training import ranks

    current = []
    patches = {
        "is_available": lambda: True,
        "device_count": lambda: 4,
        "set_device": current.append,
    }
    for name, patch in (patches | {"current_device": lambda: current[-1]}).items():
        monkeypatch.setattr(torch.cuda, name, patch)
    monkeypatch.setattr(hardware, "memory_bytes", lambda device: 2**34)
    for ids, index, rows in (("1", 1, 8), ("2,3", 2, 16), ("None", 2, 32)):
        settings = settings_of(TrainSettings, files, f"{TRAIN} --device=cuda --device_ids={ids}")
        device = ranks.open_device(settings)
        scale, config = Scale(settings, device, 1e14, 10**6), BertConfig.of_size("tiny", 100)
        assert (device.index, choices._global_batch_size(scale, config)) == (index, rows)
    with pytest.raises(UserError, match="no GPU 4"):
        ranks.open_device(settings.replace(device_ids=4))


def test_there_are_54_and_both_commands_take_them_all(files):
    flags = [row[0] for row in DATA_FLAGS + TRAINING_FLAGS] + [f"{name}=1" for name in TESTED_APART]
    assert len({flag.partition("=")[0] for flag in flags}) == 54
    line = " ".join([*flags, "--do_train=true"])
    for kind in (PrepareSettings, TrainSettings):
        assert settings_of(kind, files, line).output_dir == Path("other")
