"""Recipes: sets of defaults. The declared defaults are those of `fast`, from scratch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

Recipe = Literal["fast", "classic", "google", "albert"]

# A trained model has much to lose, so it continues the way it was most likely trained.
CONTINUING = {
    "optimizer": "adamw",
    "masked_lm_prob": 0.15,
    "weight_decay": 0.01,
    "sampled_words": 0,
}

# QunBB/bert-pretraining.
CLASSIC: dict[str, Any] = {
    "keep_duplicates": True,
    "max_seq_length": 512,
    "dupe_factor": 40,
    "random_queue_size": 100_000,
    "sentence_order_prediction": True,
    "masked_lm_prob": 0.15,
    "max_predictions_per_seq": 20,
    "do_whole_word_mask": True,
    "ngram": 3,
    "neighbour_start": False,
    "context_start": False,
    "unigram_bias": False,
    "sampled_words": 0,
    "weight_decay": 0.01,
    "train_batch_size": 32,
    "eval_batch_size": 128,
    "optimizer": "adamw",
    "bias_correction": False,
    "adam_beta2": 0.999,
    "adam_epsilon": 1e-6,
    "lr_schedule": "polynomial",
    "learning_rate": 3e-5,
    "num_train_steps": 50_000,
    "num_warmup_steps": 5000,
    "max_epochs": 10.0,
    "eval_steps": 0,
    "device_ids": (0,),
}
_GOOGLES_SCRIPTS = {
    "seed": 12345,
    "random_queue_size": -1,
    "max_epochs": None,
    "max_eval_steps": 100,
}
GOOGLE = (
    CLASSIC
    | _GOOGLES_SCRIPTS
    | {
        "max_seq_length": 128,
        "dupe_factor": 10,
        "sentence_order_prediction": False,
        "random_next_sentence": True,
        "do_whole_word_mask": False,
        "ngram": 1,
        "eval_batch_size": 8,
        "learning_rate": 5e-5,
        "num_train_steps": 100_000,
        "num_warmup_steps": 10_000,
    }
)
ALBERT = (
    CLASSIC
    | _GOOGLES_SCRIPTS
    | {
        "train_batch_size": 4096,
        "eval_batch_size": 64,
        "optimizer": "lamb",
        "learning_rate": 0.00176,
        "num_train_steps": 125_000,
        "num_warmup_steps": 3125,
        "save_checkpoints_steps": 5000,
    }
)
_RECIPES = {"fast": {}, "classic": CLASSIC, "google": GOOGLE, "albert": ALBERT}

_ONLY_ALBERT = {
    "albert_config_file",
    "do_permutation",
    "init_from_group0",
    "input_file_mode",
    "masked_lm_budget",
    "spm_model_file",
}
TFRECORD_OUTPUTS = {"output_tfrecord_dir", "num_output_tfrecord", "output_file"}
_ONLY_OLD_SCRIPTS = TFRECORD_OUTPUTS | {
    "train_tfrecord_dir",
    "eval_tfrecord_dir",
    "do_train",
    "do_eval",
}
_TEXT = {"input_files", "input_file", "data_dir", "resume_from"}
_CLASSIC_DATA = Path("../data")


def recipe_of(given: Mapping[str, Any]) -> str:
    """An old command line keeps its meaning without naming a recipe."""
    if "recipe" in given:
        return str(given["recipe"])
    if given.get("input_file"):
        return "albert" if _ONLY_ALBERT & given.keys() else "google"
    return "classic" if _ONLY_OLD_SCRIPTS & given.keys() else "fast"


def recipe_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    recipe = recipe_of(given)
    defaults: dict[str, Any] = {"recipe": recipe, **_RECIPES[recipe]}
    if recipe == "fast" and (given.get("init_checkpoint") or given.get("model_name")):
        defaults |= CONTINUING
    defaults |= _implied_by(given, recipe)
    if recipe != "fast":
        defaults |= _as_the_old_scripts_read({**defaults, **given})
    return defaults


def _implied_by(given: Mapping[str, Any], recipe: str) -> dict[str, Any]:
    """Defaults that give way, so that a flag which is given has its effect."""
    implied: dict[str, Any] = {}
    if given.get("model_name"):
        implied["init_checkpoint"] = given["model_name"]
    if given.get("albert_config_file"):
        implied["bert_config_file"] = Path(given["albert_config_file"])
    if given.get("spm_model_file"):
        implied["vocab_file"] = given["spm_model_file"]
    if given.get("num_workers") == 0:
        implied["prefetch"] = 0
    if given.get("sentence_order_prediction"):
        implied["random_next_sentence"] = False
    if recipe == "google" and given.get("random_next_sentence") is False:
        implied["sentence_order_prediction"] = True  # what it means in the scripts that have it
    if {"poly_power", "start_warmup_step"} & given.keys():
        implied["lr_schedule"] = "polynomial"
    if "decay_share" in given:
        implied["lr_schedule"] = "trapezoid"
    if given.get("global_batch_size") and recipe != "fast":
        implied["train_batch_size"] = given["global_batch_size"]
    if (given.get("do_train") or given.get("do_eval")) and recipe != "fast":
        implied |= {"do_train": recipe == "albert", "do_eval": False}
    return implied


def _as_the_old_scripts_read(values: Mapping[str, Any]) -> dict[str, Any]:
    has_pairs = values.get("sentence_order_prediction") or values.get("random_next_sentence")
    defaults: dict[str, Any] = {"input_format": "sentences" if has_pairs else "documents"}
    if str(values.get("vocab_file")).lower().endswith(".txt"):
        defaults["do_lower_case"] = True
    if not (values.get("bert_config_file") or values.get("init_checkpoint")):
        defaults["dropout"] = 0.1
    return defaults


def classic_paths_for_prepare(given: Mapping[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    if not {"input_files", "input_file"} & given.keys():
        defaults["input_files"] = (str(_CLASSIC_DATA / "example_sop.txt"),)
    if not {"data_dir", "output_file"} & given.keys():
        defaults["output_tfrecord_dir"] = _CLASSIC_DATA / "tfrecord"
    return defaults


def classic_paths_for_train(given: Mapping[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = {"output_dir": _CLASSIC_DATA / "tf_model"}
    if not _TEXT & given.keys():
        defaults["train_tfrecord_dir"] = _CLASSIC_DATA / "train_tfrecord"
        if (given.get("do_eval") or given.get("early_stop")) and "eval_files" not in given:
            defaults["eval_tfrecord_dir"] = _CLASSIC_DATA / "eval_tfrecord"
    return defaults
