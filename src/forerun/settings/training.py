"""Settings for the model, the optimizer, the device and the run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from forerun.settings.base import REQUIRED, Settings, runtime_setting, setting

ModelSize = Literal[
    "tiny",
    "mini",
    "small",
    "medium",
    "base",
    "large",
    "modernbert-tiny",
    "modernbert-base",
    "modernbert-large",
]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
TPU_ADDRESS = "tpu_name", "tpu_zone", "gcp_project", "master"


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Settings):
    """The model."""

    model_size: ModelSize | None = setting(
        None,
        "by default one that suits the time limit, the corpus and the machine",
        common=True,
        inherit="locked",
    )
    architecture: Literal["bert", "modernbert"] | None = setting(
        None,
        "of a new model; by default bert with a --model_size, and else modernbert if it can",
        inherit="locked",
    )
    bert_config_file: Path | None = setting(
        None, "the model's shape, as a BERT config in JSON", resume="content", inherit="locked"
    )
    dropout: float | None = setting(
        None, "by default that of the config or checkpoint, and otherwise 0", at_least=0, below=1
    )
    neighbour_start: bool = setting(
        True, "start a new model's attention on the nearest tokens", inherit="locked"
    )
    matching_start: bool | None = setting(
        None,
        "start two attention heads on a token's copies; by default in most new ModernBERTs",
        inherit="locked",
    )
    matching_loss_weight: float | None = setting(
        None,
        "of a loss that teaches comparing two texts; by default 1 with the matching start",
        at_least=0,
        at_most=100,
    )
    context_start: bool = setting(
        True, "start a new model's token embeddings from co-occurrence counts", inherit="locked"
    )
    unigram_bias: bool = setting(
        True, "start a new model's output bias at the tokens' frequencies", inherit="locked"
    )
    sampled_words: int | None = setting(
        None,
        "train with a sampled softmax over so many tokens; 0 for the whole vocabulary; by "
        "default 8 for each hidden dimension of a new model, where that saves time",
        at_least=0,
    )

    @property
    def family_of_size(self) -> str | None:
        """The architecture that a size such as `modernbert-base` names."""
        return (self.model_size or "").rpartition("-")[0] or None


@dataclass(frozen=True, kw_only=True)
class LengthSettings(Settings):
    """How long to train: the first limit to be reached ends the run."""

    max_minutes: float | None = setting(
        None,
        "the command's wall time; the learning rate is fitted to have decayed by then",
        above=0,
        common=True,
        one_of="limit",
    )
    num_train_steps: int | None = setting(
        None, "a limit in optimizer steps", at_least=1, one_of="limit"
    )
    train_tokens: int | None = setting(
        None,
        "a limit in tokens trained on, without padding, such as 300M, 100B or 1.5e9",
        abbreviated=True,
        at_least=1,
        at_most=10**15,
        one_of="limit",
    )
    max_epochs: float | None = setting(
        None,
        "a limit in epochs; with no limit at all, 10, or 3 from a checkpoint",
        above=0,
        one_of="limit",
    )


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings(Settings):
    """Optimisation."""

    optimizer: Literal["muon", "adamw", "lamb"] = setting(
        "muon", "Muon takes the layers' matrices, and leaves the rest to AdamW"
    )
    learning_rate: float | None = setting(
        None, "the peak; by default from the optimizer, the model, the batch and the steps", above=0
    )
    lr_schedule: Literal["trapezoid", "polynomial", "constant", "deepspeed"] = setting(
        "trapezoid",
        "warm up, hold and decay; decay from step 0, as in the classic scripts; only hold; or "
        "follow a DeepSpeed config's scheduler",
    )
    num_warmup_steps: int | None = setting(
        None, "steps of learning-rate warm-up; by default 5% of the run", at_least=0
    )
    decay_share: float = setting(
        0.95, "the last share of the run, over which the learning rate decays", above=0, at_most=1
    )
    poly_power: float = setting(1.0, "the exponent of the polynomial decay", at_least=0)
    start_warmup_step: int = setting(
        0, "where the polynomial schedule's warm-up begins", at_least=0
    )
    weight_decay: float = setting(0.05, "decoupled decay of the matrices", at_least=0)
    adam_epsilon: float = setting(1e-8, "added to AdamW's denominator", above=0)
    adam_beta2: float = setting(0.98, "the decay of AdamW's second moment", above=0, below=1)
    bias_correction: bool = setting(True, "correct AdamW's early moments, as BERT's own does not")
    max_grad_norm: float = setting(1.0, "a limit on the gradient's norm; 0 for none", at_least=0)


@dataclass(frozen=True, kw_only=True)
class DeviceSettings(Settings):
    """The device."""

    device: Literal["auto", "cpu", "cuda", "mps"] = runtime_setting(
        "auto", "where to compute", per_node=True
    )
    device_ids: tuple[int, ...] | None = runtime_setting(
        None, "the GPUs to use; None for all", at_least=0, per_node=True
    )
    precision: Precision = setting(
        "auto", "bf16 where the processor has it; else fp16 on CUDA and fp32 elsewhere"
    )


@dataclass(frozen=True, kw_only=True)
class SpeedSettings(Settings):
    """Speed and memory."""

    compile: bool | None = setting(
        None, "use torch.compile; by default when the run is long enough to repay it", resume="warn"
    )
    gradient_checkpointing: bool = setting(
        False, "save memory by computing each layer again in the backward pass", resume="free"
    )


@dataclass(frozen=True, kw_only=True)
class ExchangeSettings(Settings):
    """The exchange of gradients among ranks."""

    sharding: Literal["none", "fsdp"] = setting(
        "none",
        "fsdp splits the parameters, gradients and optimizer state among the ranks",
        resume="warn",
    )
    gradient_compression: Literal["none", "bf16"] = setting(
        "none", "bf16 halves what is sent, for a slow link", resume="warn"
    )
    nrings: int = setting(
        1,
        "process groups that the buckets are spread over",
        at_least=1,
        at_most=64,
        resume="warn",
        inherit="never",
    )
    bucket_megabytes: float = setting(
        25.0,
        "gradients are sent in buckets of about so many MiB",
        above=0,
        at_most=1 << 20,
        resume="warn",
    )


@dataclass(frozen=True, kw_only=True)
class MonitoringSettings(Settings):
    """Monitoring the run."""

    report_to: tuple[Literal["tensorboard", "wandb", "mlflow"], ...] | None = runtime_setting(
        None, "also send the metrics to these trackers; each is an extra of its name"
    )
    trace: bool = runtime_setting(
        False, "write a few steps' timeline to trace.json, and a step in ASTRA-sim's formats"
    )
    predicted_step_seconds: float | None = runtime_setting(
        None, "from `forerun plan`, to be shown beside what is measured", above=0
    )
    predicted_memory_bytes: int | None = runtime_setting(None, "the same for memory", at_least=1)


@dataclass(frozen=True, kw_only=True)
class RunSettings(MonitoringSettings):
    """The run."""

    output_dir: Path = runtime_setting(REQUIRED, "the run's folder", common=True, per_node=True)
    seed: int = setting(
        123, "fixes the weights, the order, the masks and dropout", aliases=("random_seed",)
    )
    deterministic: bool = setting(False, "on CUDA, use only kernels that repeat to the bit")
    resume_from: Path | None = runtime_setting(
        None, "continue this run or checkpoint, with its settings except those given now"
    )
    stop_after_step: int | None = runtime_setting(
        None, "stop here with a checkpoint, leaving the schedule as it is", at_least=1
    )
    print_steps: int = setting(
        100,
        "steps between lines of metrics.jsonl; unless given, a short run has more lines",
        at_least=1,
        resume="free",
    )
    eval_steps: int = setting(
        1000,
        "steps between evaluations, or 0 for only the last; unless given, a short run has up to 8",
        at_least=0,
        resume="free",
    )
    save_checkpoints_steps: int = setting(
        1000, "steps between checkpoints", at_least=1, resume="early_stop"
    )
    save_checkpoints_minutes: float = setting(
        10.0, "the longest time between checkpoints", above=0, resume="free"
    )
    save_checkpoints_per_epoch: bool = setting(
        False, "save and evaluate after each epoch instead", resume="early_stop"
    )
    keep_checkpoint_max: int = setting(
        5, "the newest checkpoints to keep; 0 for all", at_least=0, resume="free"
    )
    upload_to: str | None = runtime_setting(
        None, "copy checkpoints, logs and the model to s3://, gs:// or a folder, and resume from it"
    )
    upload_wait_seconds: float | None = runtime_setting(
        None, "the longest wait for the last upload; by default 600, or 20 after a signal", above=0
    )
    early_stop: bool = setting(
        False, "evaluate at each checkpoint, stop once the score stalls, and export the best"
    )
    max_steps_without_increase: int = setting(
        2,
        "evaluations in a row without a better accuracy, AUC or correlation that stop the run",
        at_least=1,
        resume="early_stop",
    )
    throttle_secs: float = setting(
        0.0, "the least time between those evaluations", at_least=0, resume="early_stop"
    )


@dataclass(frozen=True, kw_only=True)
class EvaluationSettings(Settings):
    """Evaluation."""

    eval_files: tuple[str, ...] = setting(
        (),
        "text or TFRecords to evaluate on; by default some documents are held out",
        takes_texts=True,
        resume="content",
        inherit="path",
        one_of="evaluation_data",
    )
    eval_batch_size: int | None = setting(
        None, "examples in an evaluation batch", at_least=1, resume="early_stop"
    )
    max_eval_steps: int | None = setting(
        None, "evaluate only so many batches", at_least=1, resume="early_stop"
    )
    do_train: bool = runtime_setting(
        True, "train; alone, under a classic recipe, it means only that"
    )
    do_eval: bool = runtime_setting(
        True, "evaluate into eval_results.txt; alone, under a classic recipe, it means only that"
    )


@dataclass(frozen=True, kw_only=True)
class TpuSettings(Settings):
    """TPUs."""

    use_tpu: bool = runtime_setting(
        False, "train through PyTorch/XLA, on the TPU VM that this runs on"
    )
    num_tpu_cores: int = runtime_setting(
        8, "1, or all the cores, which share each batch", at_least=1
    )
    iterations_per_loop: int = runtime_setting(
        1000, "steps between readings of the loss", at_least=1
    )
    tpu_name: str | None = runtime_setting(
        None, "off a TPU VM, print the command that runs this there"
    )
    tpu_zone: str | None = runtime_setting(None, "the zone, for that command")
    gcp_project: str | None = runtime_setting(None, "the project, for that command")
    master: str | None = runtime_setting(None, "TensorFlow's address; answered with that command")
