"""The techniques in `forerun train`, and their preview."""

import json
import runpy
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import samples
import transformers
from ds_configs import block, config, dropping, metric, write, write_index
from ranks import results
from samples import SMALL_BERT, read_lines, same_weights, train

import forerun
from forerun import ScheduleSettings, TrainSettings, UserError
from forerun.cli.arguments import parse_arguments
from forerun.cli.main import main
from forerun.training import trainer
from forerun.training.optim.step_budget import StepBudget

EXAMPLES = Path(__file__).parents[2] / "examples"
RARITY = {"voc": metric(20, 100, 8, unit="percentile")}
TRUNCATE = {"seqlen_truncate": metric(12, 32, 10, selects=False)}
RESHAPE = {"seqlen_reshape": metric(8, 32, 10, selects=False)}
LTD = dropping(4, 32, 20, layer_token_lr_schedule={"enabled": True})
EVERYTHING = config(
    3,
    metrics=RARITY | TRUNCATE | RESHAPE,
    batching={"max_tokens": 90, "lr_scaling_method": "sqrt"},
    ltd=LTD,
) | {"train_micro_batch_size_per_gpu": 1}


@pytest.fixture
def job(job):
    del job["global_batch_size"]
    return job | {"print_steps": 1, "learning_rate": 1e-3}


@pytest.fixture
def ds(tmp_path):
    return lambda content: {"deepspeed_config": write(tmp_path / "ds.json", content)}


def logged(folder, key):
    return [line[key] for line in read_lines(folder / "metrics.jsonl")]


def record(folder):
    return json.loads((folder / "run.json").read_text())["settings"]


def test_flags_win_over_the_config_file_and_that_over_deepspeeds(tmp_path, ds):
    sizes = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2}
    path = ds(
        config(4, ltd=dropping(8, 32), seed=5)
        | sizes
        | {"gradient_clipping": 3, "steps_per_print": 9}
    )
    own = tmp_path / "own.toml"
    own.write_text(
        "max_grad_norm = 2\nprint_steps = 8\n"
        "[data_efficiency.data_routing.random_ltd.random_ltd_schedule]\nmin_value = 4\n"
    )
    flags = f"--data_dir=x --output_dir=y --recipe=classic --config={own} --print_steps=7"
    flags += f" --deepspeed_config={path['deepspeed_config']}"
    settings = parse_arguments(TrainSettings, flags.split()).settings
    assert (settings.train_batch_size, settings.max_grad_norm, settings.print_steps) == (4, 2, 7)
    assert settings.efficiency.token_dropping.random_ltd_schedule.min_value == 4
    assert settings.efficiency.data_efficiency.seed == 5
    larger = settings.replace(train_batch_size=16)
    assert (larger.global_batch_size, larger.gradient_accumulation_steps) == (None, None)
    own.write_text("[data_efficiency]\nsede = 1")
    with pytest.raises(UserError, match=r"own\.toml: data_efficiency\.sede: unknown key"):
        parse_arguments(TrainSettings, flags.split())


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ({"train_batch_size": 6, "gradient_accumulation_steps": 3}, (6, 2)),
        ({"train_micro_batch_size_per_gpu": 3, "gradient_accumulation_steps": 2}, (6, 3)),
        ({"train_micro_batch_size_per_gpu": 3}, (3, 3)),
        ({"train_batch_size": "auto", "gradient_accumulation_steps": 2}, (128, 64)),
    ],
)
def test_two_batch_sizes_give_the_third(job, ds, content, expected):
    train(job | ds(content), num_train_steps=1)
    settings = record(job["output_dir"])
    assert (settings["global_batch_size"], settings["micro_batch_size"]) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            config(8) | {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2},
            r"ds\.json: train_batch_size is 8, but .* 2 × 2 × 1",
        ),
        (config(ltd=dropping(8, 32, depth=12)), "total_layer_num: is 12, but the model has 2"),
        (config(metrics={"seqlen": metric(1, 2)}), "no example is admitted at step 1"),
        (config(metrics={"vocab_rarty": metric(1, 2)}), "did you mean vocab_rarity"),
    ],
)
def test_a_config_that_does_not_fit_the_run_is_refused(job, ds, content, message):
    with pytest.raises(UserError, match=message):
        train(job | ds(content))


def test_one_warning_lists_what_has_no_effect(job, ds, caplog):
    extra = {"zero_optimization": {"stage": 2}, "prescale_gradients": True}
    train(job | ds(config(ltd=dropping(32, 32, model_type="encoder")) | extra), num_train_steps=1)
    (warning,) = (each.message for each in caplog.records if each.levelname == "WARNING")
    assert all(key in warning for key in ("prescale_gradients", "model_type", "zero_optimization"))


def test_schedules_for_another_run_are_pointed_out(job, ds, caplog):
    ltd = dropping(
        8, 512, 10**6, layer_token_lr_schedule={"enabled": True, "total_layer_tokens": 9}
    )
    train(job | ds(config(ltd=ltd)), num_train_steps=2)
    assert "goes from 8 to 512, but --max_seq_length is 32" in caplog.text
    assert "the last step, 2, still" in caplog.text and "rate is 0 after" in caplog.text


def test_schedules_that_are_at_their_end_change_nothing(job, ds, tmp_path):
    train(job, global_batch_size=4, output_dir=tmp_path / "plain")
    legacy = metric(32, 32) | {"enabled": True, "curriculum_type": "seqlen"}
    del legacy["difficulty_type"], legacy["clustering_type"]
    train(job | ds(config(ltd=dropping(32, 32)) | {"curriculum_learning": legacy}))
    assert same_weights(job["output_dir"], tmp_path / "plain")
    train(job | ds(config(ltd=dropping(31, 32))), output_dir=tmp_path / "dropping")
    assert not same_weights(tmp_path / "dropping", tmp_path / "plain")


def test_truncating_leaves_out_tokens_and_reshaping_keeps_them(job, ds, tmp_path):
    runs = {}
    for name, length in (("seqlen_truncate", 32), ("seqlen_truncate", 8), ("seqlen_reshape", 8)):
        folder = tmp_path / f"{name}{length}"
        train(
            job | ds(config(metrics={name: metric(length, length, selects=False)})),
            output_dir=folder,
        )
        runs[name, length] = logged(folder, "batch_size"), logged(folder, "tokens")[-1]
        assert sum(logged(folder, "batch_tokens")) == logged(folder, "tokens")[-1]
    (sizes, whole), truncated, reshaped = runs.values()
    assert sizes == truncated[0] == reshaped[0]
    assert truncated[1] <= 8 * sum(sizes) < whole < reshaped[1] < 1.5 * whole


@pytest.mark.parametrize("order", ["dataloader", "random", "seqlen"])
def test_an_epoch_of_dynamic_batches_has_every_token_once(job, ds, store, order):
    batching = {"max_tokens": 400, "sequence_picking_order": order}
    content = config(batching=batching, num_epochs=1)
    summary = train(
        job | ds(content), num_train_steps=None, eval_files=job["input_files"], learning_rate=1e-5
    )
    sizes = logged(job["output_dir"], "batch_size")
    assert summary["tokens"] == len(store.tokens) + 2 * sum(sizes)
    assert logged(job["output_dir"], "rate_factor") == [size / 4 for size in sizes]


def test_a_step_of_packs_leaves_as_much_time_to_evaluate_as_one_of_rows(job, ds, monkeypatch):
    reserved = []

    def budget(fits, record, *, closing_steps, **limits):
        reserved.append(closing_steps)
        return StepBudget(fits)

    monkeypatch.setattr(trainer, "TimeBudget", budget)
    for index, content in enumerate([config(8), config(2, batching={"max_tokens": 4 * 32})]):
        folder = job["output_dir"] / str(index)
        train(job | ds(content), max_minutes=1, num_train_steps=1, output_dir=folder)
    assert reserved[0] == reserved[1] > 1


def test_left_out_examples_are_counted_to_the_end(job, ds, caplog):
    summary = train(job | ds(config(batching={"max_tokens": 25, "lr_scaling_method": "none"})))
    assert summary["left_out_examples"] == logged(job["output_dir"], "left_out")[-1]["too_long"] > 0
    assert f"leaves out {summary['left_out_examples']} of the examples that this" in caplog.text


def test_the_preview_has_the_values_that_training_logs(job, ds, tmp_path):
    lines = (" ".join(samples.NOUNS[(i + j * j) % 10] for j in range(30)) for i in range(60))
    samples.write_documents(tmp_path / "even.txt", [[line] for line in lines])
    job |= ds(EVERYTHING) | {"input_files": tmp_path / "even.txt", "keep_duplicates": True}
    train(job)
    preview = forerun.schedule(ScheduleSettings(**job, steps=list(range(1, 13))))
    for row, line in zip(
        preview.rows, read_lines(job["output_dir"] / "metrics.jsonl"), strict=True
    ):
        assert row.pop("learning_rate") == pytest.approx(line["learning_rate"])
        del row["rate_share"]
        assert row.items() <= line.items()
    assert logged(job["output_dir"], "learning_rate")[-1] == 0


def test_the_preview_needs_no_torch_and_replaces_no_plot_unasked(tmp_path, capsys):
    flags = ["schedule", f"--deepspeed_config={EXAMPLES / 'ds_config.json'}", "--steps=1,200"]
    check = f"from forerun.cli.main import *; main({flags}); "
    check += "assert not {'torch', 'numba'} & set(sys.modules)"
    table = subprocess.run(
        [sys.executable, "-c", check], check=True, capture_output=True, text=True
    )
    assert table.stdout.splitlines()[2].split()[:4] == ["200", "100", "128", "72"]
    flags.append(f"--plot={tmp_path / 'plot.svg'}")
    assert (main(flags), main(flags)) == (0, 1) and "--overwrite" in capsys.readouterr().err
    assert "seqlen_truncate" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        (EVERYTHING, {}),
        (
            config(5, metrics=RARITY | RESHAPE, ltd=LTD),
            {"sharding": "fsdp", "random_next_sentence": True},
        ),
        (
            config(
                metrics=TRUNCATE, batching={"max_tokens": 70, "sequence_picking_order": "seqlen"}
            ),
            {},
        ),
    ],
    ids=["dynamic", "packed pairs", "sorted"],
)
def test_two_ranks_see_the_batches_of_one(job, ds, tmp_path, content, flags):
    job |= ds(content) | flags | {"dropout": 0}
    train(job, output_dir=tmp_path / "alone")
    results(2, lambda rank: train(job))
    for key in ("tokens", "batch_size", "learning_rate", "loss"):
        expected = logged(tmp_path / "alone", key)
        assert logged(job["output_dir"], key) == pytest.approx(expected, abs=1e-5, rel=1e-6)


def test_other_nodes_need_neither_the_index_nor_the_function(job, ds, tmp_path):
    job |= ds(config(metrics={"own": metric(50, 100, unit="percentile")})) | {"dropout": 0}
    functions = {"own": lambda ids: ids[1]}
    train(job, metric_functions=functions, output_dir=tmp_path / "alone")
    results(
        2,
        lambda rank: train(
            job, metric_functions=None if rank else functions, output_dir=tmp_path / f"node{rank}"
        ),
    )
    assert logged(tmp_path / "node0", "loss") == pytest.approx(logged(tmp_path / "alone", "loss"))


def test_a_killed_run_resumes_to_the_same_weights(job, ds, tmp_path):
    job |= ds(EVERYTHING) | {"num_train_steps": 60, "save_checkpoints_steps": 3}
    process = subprocess.Popen(samples.command("train", job), stderr=subprocess.DEVNULL)
    while process.poll() is None and not (job["output_dir"] / "checkpoints" / "step-6").exists():
        time.sleep(0.002)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    train(job)
    train(job, output_dir=tmp_path / "unbroken", save_checkpoints_steps=100)
    assert same_weights(job["output_dir"], tmp_path / "unbroken")
    for key in ("layer_tokens", "learning_rate", "loss"):
        assert logged(job["output_dir"], key) == logged(tmp_path / "unbroken", key)


def test_a_resume_compares_the_config_by_content(job, ds, tmp_path):
    content = config(ltd=dropping(8, 32)) | {"gradient_clipping": 0.5}
    train(job | ds(content), stop_after_step=2)
    with pytest.raises(UserError, match=r"min_value was 8 and is now 9"):
        train(job | ds(content | config(ltd=dropping(9, 32))))
    with pytest.raises(UserError, match=r"--max_grad_norm was 0\.5 and is now 1\.0"):
        train(job | ds(config(ltd=dropping(8, 32))))
    moved = write(tmp_path / "moved.json", content | {"wall_clock_breakdown": True})
    train(job, deepspeed_config=moved, stop_after_step=4)
    same = {"data_efficiency": content["data_efficiency"], "max_grad_norm": 0.5}
    assert train(job | same, global_batch_size=4)["finished"]


def test_a_branch_goes_on_with_the_schedules_or_takes_new_ones(job, ds, tmp_path):
    train(job | ds(EVERYTHING), output_dir=tmp_path / "unbroken")
    train(job | ds(EVERYTHING), stop_after_step=5)
    (tmp_path / "ds.json").unlink()
    branch = {"resume_from": job["output_dir"], "output_dir": tmp_path / "same"}
    train(branch)
    assert same_weights(tmp_path / "same", tmp_path / "unbroken")
    train(branch | ds(config(2, ltd=dropping(1, 32, 31))), output_dir=tmp_path / "other")
    assert logged(tmp_path / "other", "random_ltd") == list(range(6, 13))
    assert record(tmp_path / "other")["data_efficiency"]["data_sampling"] == {}


def test_users_functions_and_index_files_choose_the_examples(job, ds, tmp_path):
    code = tmp_path / "own.py"
    code.write_text("def short(ids): return len(ids)\ndef pace(step): return 20 + step // 100")
    flags = {"metric_functions": f"own={code}:short", "schedule_functions": f"own={code}:pace"}
    job |= ds(config(metrics={"own": metric(1, 32, schedule_type="custom")})) | {
        "train_batch_size": 4
    }
    train(job | flags, stop_after_step=6)
    assert max(logged(job["output_dir"], "batch_tokens")) <= 4 * 20
    code.write_text(code.read_text().replace("len(ids)", "-len(ids)").replace("20", "21"))
    with pytest.raises(UserError, match="metric own has changed; the schedule of own has changed"):
        train(job | flags)

    shutil.rmtree(job["output_dir"])
    index = config(metrics={"own": metric(1, 1, **write_index(tmp_path, [1, 2, 3]))})
    with pytest.raises(
        UserError, match=r"numbers 3 examples, but the training data has \d+"
    ) as error:
        train(job | ds(index))
    count = int(error.value.cause.split("has ")[1].split(",")[0])
    write_index(tmp_path, [1] + [2] * (count - 1))
    train(job)
    assert len(set(logged(job["output_dir"], "batch_tokens"))) == 1


@pytest.mark.parametrize("metrics", [None, RARITY | RESHAPE])
def test_tfrecords_count_with_their_true_lengths(job, material, metrics):
    made = {
        "output_tfrecord_dir": job["output_dir"].parent / "records",
        "dupe_factor": 1,
        "max_seq_length": 32,
    }
    forerun.prepare(
        forerun.PrepareSettings(
            input_files=job.pop("input_files"), vocab_file=job["vocab_file"], **made
        )
    )
    efficiency = block(metrics=metrics, ltd=dropping(4, 32))
    summary = train(
        job,
        train_tfrecord_dir=made["output_tfrecord_dir"],
        data_efficiency=efficiency,
        num_warmup_steps=1,
    )
    assert sum(logged(job["output_dir"], "batch_tokens")) == summary["tokens"] < 12 * 32 * 40


def test_the_example_trains_a_transformers_model(vocab_file, tmp_path):
    shutil.copy(vocab_file, tmp_path)
    write(tmp_path / "config.json", SMALL_BERT)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    examples = tokenizer([" ".join(each[:4]) for each in samples.make_documents(60)])["input_ids"]
    run = runpy.run_path(str(EXAMPLES / "own_loop.py"))["train"](examples, tokenizer, 6)
    losses = [loss for _, loss in run]
    assert len(losses) == 6 and losses[-1] < losses[0]


def test_a_change_to_one_key_keeps_the_rest_of_the_block(job, ds, tmp_path):
    off = {"data_routing": {"random_ltd": {"enabled": False}}}
    train(job | ds(config(metrics=TRUNCATE, ltd=LTD)), num_train_steps=2)
    branch = {"resume_from": job["output_dir"], "output_dir": tmp_path / "branch", "print_steps": 1}
    train(branch, data_efficiency=off, num_train_steps=3)
    (line,) = read_lines(tmp_path / "branch/metrics.jsonl")
    assert ("curriculum" in line, "random_ltd" in line) == (True, False)

    file = write(tmp_path / "c.json", {"data_efficiency": block(metrics=TRUNCATE, ltd=LTD)})
    flags = [f"--config={file}", f"--data_efficiency={json.dumps(off)}"]
    efficiency = parse_arguments(ScheduleSettings, flags).settings.efficiency
    assert (list(efficiency.metrics), efficiency.token_dropping) == (["seqlen_truncate"], None)


def test_a_run_that_ends_before_its_curriculum_admits_everything_says_so(job, ds, caplog):
    train(job | ds(config(metrics=RARITY)), num_train_steps=2)
    assert "the last step, 2, admits at most" in caplog.text


def test_reshaping_loses_no_example_that_fits_a_pack(job, ds):
    content = config(2, metrics=RESHAPE, batching={"max_tokens": 32, "lr_scaling_method": "none"})
    assert train(job | ds(content), num_train_steps=4)["left_out_examples"] == 0


@pytest.mark.parametrize(("kind", "rate"), [("OneBitAdam", 1e-4), ("Lion", None)])
def test_a_rate_is_taken_only_with_its_optimizer(ds, kind, rate):
    file = ds({"optimizer": {"type": kind, "params": {"lr": 1e-4}}})
    settings = TrainSettings(input_files="a", output_dir="b", **file)
    assert (settings.optimizer, settings.learning_rate) == ("adamw" if rate else "muon", rate)
