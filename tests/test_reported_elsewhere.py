"""What users have reported of the tools that forerun replaces, each with the right behaviour.

`SHOWN_ELSEWHERE` has those that a test of their own subject already shows.
"""

import csv
import json
import math
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import samples
import torch
import torch.distributed as dist
import transformers
from samples import SMALL_BERT, read_lines, train

import forerun
from forerun.cli.main import main
from forerun.cluster import network
from forerun.data.batching.masking import Masker
from forerun.data.corpus import blocks, store_writer, tokenization
from forerun.distributed.store import wait_for_ranks

TESTS = Path(__file__).parent
SHOWN_ELSEWHERE = {
    "BERT: whole-word masking does nothing for Chinese": "words_in_mixed_chinese_and_english",
    "ALBERT: a cap of 20 at length 512 is not 15%":
        "writing_again_replaces_its_own_files_and_no_others",
    "ALBERT: sentence-order data holds random documents": "pairs_fit_and_their_labels_are_true",
    "transformers, accelerate: ranks time out while one prepares":
        "the_others_wait_for_rank_0_past_the_timeout_and_share_its_error",
    "transformers: whole-word masking suits only BERT's vocabulary":
        "a_document_gets_the_ids_of_its_running_text_and_whole_words",
    "ModernBERT: an export gives NaN logits":
        "logits_and_gradients_are_those_of_transformers_also_after_export",
    "PyTorch: ranks with unequal batches hang, and padding with repeats spoils the evaluation":
        "losses_do_not_depend_on_how_the_work_is_split",
    "Lightning: a kill while saving corrupts the checkpoint":
        "sigkill_at_random_moments_and_while_saving_loses_nothing",
    "dmlcloud: the task count 1(x2) is taken for an integer": "task_lists_undo_slurms_compression",
    "DeepSpeed: batches cannot be sized by tokens":
        "an_epoch_of_dynamic_batches_has_every_token_once",
    "DeepSpeed: sqrt scaling crashes": "rates",
    "DeepSpeed: a resumed curriculum replays its draws":
        "steps_depend_on_neither_the_ranks_nor_a_stop",
    "DeepSpeed: a short batch leaves ranks empty":
        "the_ranks_shares_are_the_batch_and_differ_by_at_most_an_example",
    "DeepSpeed: minimum 8 with step 16 gives length 0, or drops every token":
        "a_ramp_rises_by_multiples_within_its_limits",
    "DeepSpeed: packing loses the last example": "an_epoch_packs_each_example_once_or_counts_it",
    "DeepSpeed: a small pool gives short batches":
        "a_step_draws_from_all_of_its_pool_and_a_small_pool_repeats",
    "SimAI: pipelines are formulas, not 1F1B schedules":
        "the_critical_path_is_the_length_of_the_simulated_schedule",
    "SimAI: overlap is a ratio that one supplies": "only_what_outlasts_the_compute_is_exposed",
    "SimAI: runs end with an empty file, NaNs or a wrong total": "bounds_and_sums",
    "SimAI: many GPUs take very long": "a_billion_ranks_are_multiplied_and_not_replayed",
    "ASTRA-sim: a cycle count comes with no breakdown": "the_astra_sim_csv",
}  # fmt: skip


def test_those_tests_exist():
    source = "".join(path.read_text() for path in TESTS.rglob("test_*.py"))
    assert [name for name in SHOWN_ELSEWHERE.values() if f"def test_{name}(" not in source] == []


def spy_on(monkeypatch, owner, name, place=-1):
    """Gives the list of one argument of each call, by default the last."""
    original, seen = getattr(owner, name), []
    monkeypatch.setattr(owner, name, lambda *given: seen.append(given[place]) or original(*given))
    return seen


def test_bert_and_albert_run_out_of_memory_preparing_a_large_corpus(
    material, vocab_file, tmp_path, monkeypatch
):
    """Here eight times the text takes less than a tenth of its size more."""
    for module in (blocks, tokenization):
        monkeypatch.setattr(module, "BLOCK_CHARACTERS", 1 << 14)
    monkeypatch.setattr(store_writer, "_SCAN_TOKENS", 1 << 12)
    text, peaks = (material / "train.txt").read_text() + "\n", {}
    for copies in (1, 40, 320):  # the first loads the libraries
        (path := tmp_path / f"{copies}.txt").write_text(text * copies)
        tracemalloc.start()
        settings = {"vocab_file": vocab_file, "keep_duplicates": True, "prepare_workers": 1}
        samples.prepare(path, tmp_path / str(copies), **settings)
        peaks[copies] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peaks[320] - peaks[40] < 280 * len(text) / 10


def test_bert_prepares_for_a_day(job, monkeypatch):
    """Here the text is tokenized once, however many passes and runs read it."""
    tokenized = spy_on(monkeypatch, tokenization.TextTokenizer, "tokenize_all", place=1)
    text = {name: job[name] for name in ("input_files", "vocab_file")}
    for passes in (1, 3):
        places = {"data_dir": job["output_dir"], "output_file": job["output_dir"] / "a.tfrecord"}
        forerun.prepare(forerun.PrepareSettings(**text, **places, dupe_factor=passes))
    characters = sum(block.characters for batch in tokenized for block in batch)
    assert characters == pytest.approx(len(job["input_files"].read_text()), rel=0.01)


def test_bert_cannot_parse_records_made_with_another_cap(job, tmp_path, caplog):
    """Here the records bring their own shapes."""
    text = {"input_files": job.pop("input_files"), "vocab_file": job["vocab_file"]}
    shapes = {"max_seq_length": 24, "max_predictions_per_seq": 3, "dupe_factor": 1}
    forerun.prepare(forerun.PrepareSettings(**text, **shapes, output_file=tmp_path / "a.tfrecord"))
    assert train(job, input_files=tmp_path / "a.tfrecord", max_predictions_per_seq=20)["finished"]
    assert "--max_predictions_per_seq" in caplog.text


def test_transformers_resumes_by_skipping_batches_or_repeats_them(job, monkeypatch):
    """Here a resume makes the next batch, and none of those before it."""
    job |= {"num_train_steps": 30, "prefetch": 0}
    masked = spy_on(monkeypatch, Masker, "__call__")
    train(job, stop_after_step=20)
    made_for_20 = len(masked)
    masked.clear()
    train(job, stop_after_step=21)
    assert len(masked) == made_for_20 - 19
    train(job)
    train(job, output_dir=(straight := job["output_dir"].with_name("straight")))
    assert samples.same_weights(job["output_dir"], straight)


@pytest.fixture
def modernbert(job, tmp_path):
    ids = dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 2)
    shape = {key: value for key, value in SMALL_BERT.items() if key != "model_type"}
    config = transformers.ModernBertConfig(**shape, **ids, pad_token_id=0)
    transformers.ModernBertForMaskedLM(config).save_pretrained(tmp_path / "modernbert")
    del job["bert_config_file"]
    return tmp_path / "modernbert"


def test_modernbert_cannot_go_on_from_its_published_weights(job, modernbert):
    summary = train(job, init_checkpoint=modernbert, learning_rate=1e-6, num_train_steps=2)
    before, after = (
        transformers.AutoModelForMaskedLM.from_pretrained(folder).state_dict()
        for folder in (modernbert, summary["model"])
    )
    torch.testing.assert_close(after, before, atol=1e-4, rtol=0)
    assert not all(torch.equal(after[name], before[name]) for name in before)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_modernbert_has_a_loss_of_nan_from_the_first_batch(job, modernbert, precision):
    job |= {"bert_config_file": modernbert / "config.json", "precision": precision}
    assert train(job, num_train_steps=2, print_steps=1)["skipped_steps"] == 0
    first = read_lines(job["output_dir"] / "metrics.jsonl")[0]["loss"]
    assert 1 < first < 1.5 * math.log(SMALL_BERT["vocab_size"])


def test_modernbert_leaves_a_csv_of_articles_to_split_hold_out_and_export(
    job, tmp_path, monkeypatch
):
    """Here one command does it all, and needs no version of transformers."""
    with (tmp_path / "articles.csv").open("w", newline="") as file:
        articles = enumerate(map(" ".join, samples.make_documents(40)))
        csv.writer(file).writerows([("id", "text"), *articles])
    with monkeypatch.context() as without:
        without.setitem(sys.modules, "transformers", None)
        summary = train(job, input_files=tmp_path / "articles.csv")
    assert math.isfinite(summary["masked_lm_loss"])
    model = transformers.AutoModelForMaskedLM.from_pretrained(summary["model"])
    assert model(torch.tensor([[2, 4, 3]])).logits.isfinite().all()


def test_pytorch_workers_read_the_last_attempts_address():
    """Here each attempt gets its own part of the store, with no count of restarts."""
    store = dist.HashStore()
    with ThreadPoolExecutor(2) as ranks:
        for attempt in (b"first", b"second"):
            first, second = ranks.map(lambda rank: wait_for_ranks(store, rank, 2, 60), (0, 1))
            assert not second.check(["address"])
            first.set("address", attempt)
            assert second.get("address") == attempt


def test_pytorch_binds_to_loopback_where_a_hosts_name_resolves_there(monkeypatch):
    """Here such a name decides nothing, and the interface is the one that the others reach."""
    monkeypatch.setattr(network, "address_towards", lambda host: "127.0.0.1")
    assert network.interface_towards("node-0") is None
    assert network.interface_towards("localhost") is not None


def test_lightning_hangs_when_slurms_counts_are_not_the_trainers():
    variables = {"SLURM_STEP_NODELIST": "a,b", "SLURM_STEP_TASKS_PER_NODE": "2(x2)"}
    variables |= {"SLURM_STEP_NUM_TASKS": "4", "SLURM_JOB_ID": "1"}
    variables |= dict.fromkeys(["SLURM_PROCID", "SLURM_NODEID", "SLURM_LOCALID"], "0")
    assert forerun.discover(environ=variables).world_size == 4
    with pytest.raises(forerun.ClusterError, match="--nproc_per_node"):
        forerun.discover(forerun.LaunchSettings(command="a", nproc_per_node=3), variables)


def result_of(capsys, line):
    assert main([*line.split(), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_simai_hangs_at_a_tensor_parallel_size_of_two(tmp_path, monkeypatch, capsys):
    examples = TESTS.parent / "examples/simulator"
    monkeypatch.chdir(tmp_path)
    Path("tp2.txt").write_text((examples / "moe.txt").read_text().replace("group: 4", "group: 2"))
    Path("busbw.yaml").write_text((examples / "busbw.yaml").read_text())
    result = result_of(capsys, "simulate tp2.txt --busbw busbw.yaml")
    assert result["total_ns"] > result["compute_ns"] > 0 < result["exposed_comm_ns"]


def test_simai_and_astra_sim_give_no_way_to_a_workload_of_ones_own(job, monkeypatch, capsys):
    """Here a few steps on a CPU write one."""
    train(job, trace=True)
    monkeypatch.chdir(job["output_dir"])
    result = result_of(capsys, "simulate workload.txt --ranks 64 --bandwidth 1Gbit/s")
    assert {"layer_0", "layer_1"} < {layer["name"] for layer in result["layers"]}
    assert result["compute_ns"] > 0 < result["exposed_comm_ns"]


def test_astra_sims_compute_time_ignores_the_number_of_ranks(capsys):
    """So must a workload file's, which is one rank's. A plan divides the batch."""
    job = "--layers 4 --hidden_size 1024 --attention_heads 8 --global_batch_size 64"
    layout = "--tensor_parallel 1 --pipeline_parallel 1 --micro_batch_size 2 --data_parallel"
    one, four = (result_of(capsys, f"plan --profile h100 {job} {layout} {n}")[0] for n in (1, 4))
    assert four["compute_seconds"] == pytest.approx(one["compute_seconds"] / 4, rel=0.1)
