"""What can be known of a step on CUDA without one: its operators, its shapes and its graphs."""

import json
import os
import shutil
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest
import samples
import torch
from compiled_shapes import count_shapes, signature, task_of
from flash_reference import as_on_cuda, reference_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from forerun.data.batching.sampling import Cursor
from forerun.models.attention import VariableLengthLayout

HERE, TORCH = Path(__file__).parent, Path(torch.__file__).parent
LOAD_THEN_RUN = """
import ctypes, runpy, sys
ctypes.CDLL(sys.argv.pop(1))
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""
# The operator's parameters in each release: those that go by position, and the keyword-only ones.
POSITIONAL = "query key value cum_seq_q cum_seq_k max_q max_k dropout_p is_causal return_debug_mask"
KEYWORDS = {"2.11": "scale window_size_left window_size_right seqused_k alibi_slopes"}
KEYWORDS["2.13"] = KEYWORDS["2.11"] + " block_table num_splits"


@pytest.fixture
def default_modernbert(job):
    return {**job, "bert_config_file": None, "architecture": "modernbert", "max_seq_length": 128}


@pytest.mark.skipif(
    bool(torch.version.cuda) or sys.platform != "linux" or not shutil.which("g++"),
    reason="needs g++ and a CPU build of torch, on Linux",
)
def test_a_step_has_no_host_sync_and_no_dense_attention(job, default_modernbert, tmp_path):
    library, libraries = tmp_path / "fake_device.so", TORCH / "lib"
    build = ["g++", "-std=c++20", "-shared", "-fPIC", HERE / "fake_device.cpp", "-o", library]
    build += [f"-I{TORCH / 'include'}", f"-L{libraries}", f"-Wl,-rpath,{libraries}"]
    subprocess.run([*build, "-lc10", "-ltorch_cpu"], check=True)
    runs = [
        (default_modernbert, "bf16", "muon", False),
        (default_modernbert | {"sampled_words": 20, "micro_batch_size": 4}, "fp16", "muon", False),
        (default_modernbert | {"matching_start": False}, "bf16", "muon", False),  # It has a window.
        (job | {"sentence_order_prediction": True}, "bf16", "lamb", False),
        (job, "bf16", "adamw", True),
    ]
    names = "settings", "precision", "optimizer", "on_host"
    runs = [dict(zip(names, run, strict=True)) for run in runs]
    for index, run in enumerate(runs):
        run["settings"] = run["settings"] | {"output_dir": tmp_path / str(index)}
    command = [sys.executable, "-c", LOAD_THEN_RUN, library, HERE / "fake_steps.py"]
    paths = os.pathsep.join([str(HERE.parent), *sys.path])
    printed = subprocess.check_output(
        [*command, json.dumps(runs, default=str)], env=os.environ | {"PYTHONPATH": paths}
    )
    steps = json.loads(printed)
    # The last run decides on the host whether to step, which shows that a sync would be seen.
    assert [step["sync"] for step in steps] == [0, 0, 0, 0, 1]
    for step, layers in zip(steps, [3, 6, 2, 2, 2], strict=True):
        attention = {name: count for name, count in step.items() if "attention" in name}
        assert attention == {
            "_flash_attention_forward": layers,
            "_flash_attention_backward": layers,
        }
        assert not {"view_as_complex", "_softmax", "_safe_softmax"} & step.keys()


@pytest.fixture
def corpus(material):
    """Real text where there is some, and else the sample."""
    if folder := os.environ.get("FORERUN_TEST_DATA"):
        folder = Path(folder, "corpus")
        return {"input_files": folder / "en-news.txt", "vocab_file": folder / "vocab.txt"}
    return {"input_files": material / "train.txt", "vocab_file": material / "vocab.txt"}


@pytest.mark.parametrize(
    ("changes", "limit"),
    [
        ({"global_batch_size": 64}, 4),
        ({"global_batch_size": 48, "micro_batch_size": 24}, 4),
        ({"recipe": "google", "architecture": "bert", "global_batch_size": None}, 8),
    ],
    ids=str,
)
def test_a_thousand_micro_batches_have_few_shapes(default_modernbert, corpus, changes, limit):
    settings = (
        default_modernbert | corpus | changes | {"model_size": "tiny", "context_start": False}
    )
    assert count_shapes(task_of(samples.call, "train", settings))[0] <= limit


def test_a_thousand_steps_of_fine_tuning_have_few_shapes(test_data, job, tmp_path):
    folder = test_data / "corpus"
    job |= {"vocab_file": folder / "vocab.txt", "bert_config_file": None, "max_seq_length": 128}
    settings = {"model": samples.train(job, num_train_steps=1)["model"], "device": "cpu"}
    settings |= {"train_file": folder / "sst2/dev.tsv", "eval_file": folder / "sst2/dev.tsv"}
    task = task_of(samples.call, "finetune", settings | {"output_dir": tmp_path / "tuned"})
    assert count_shapes(task)[0] <= 8


def test_the_forward_pass_and_the_loss_are_one_graph_for_each_shape(default_modernbert):
    def backend(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return graph

    graphs, settings = [], default_modernbert | {"compile": True, "sampled_words": 20}
    with as_on_cuda(backend):
        task = task_of(samples.call, "train", settings | {"global_batch_size": 32})
        batches = [step.micro_batches[0] for step in islice(task.batches(Cursor()), 12)]
        shapes = {signature(batch[:2]) for batch in batches}
        for batch in batches:
            task.loss(batch, seed=0)
    assert len(graphs) == len(shapes) <= 4
    for targets in graphs:
        assert targets.count("aten._flash_attention_forward") == 3 and "logsumexp" in targets


@pytest.mark.parametrize("release", KEYWORDS)
def test_the_call_fits_the_operator_of_each_release(release):
    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            if "flash" in function.__name__:
                calls.append((function._schema, arguments, keywords))
            return function(*arguments, **keywords or {})

    calls, offsets = [], torch.tensor([0, 3], dtype=torch.int32)
    layout = VariableLengthLayout(offsets, offsets, 3, 3, radius=1)
    with reference_kernel(), Spy():
        layout.attend(torch.ones(3, 1, 8), torch.ones(3, 2, 1, 8), 0.1, scale=0.5)
    ((schema, arguments, keywords),) = calls
    names = [each.name for each in schema.arguments]
    assert names[: len(arguments)] == POSITIONAL.split()
    assert len(keywords) == 3 and keywords.keys() <= set(KEYWORDS[release].split())
    if torch.__version__.startswith(release):
        assert names[len(arguments) :] == KEYWORDS[release].split()
