"""The command that trains a planned layout, in Megatron-LM or in MosaicML's LLM Foundry."""

import shlex
from typing import Any, NamedTuple

from forerun.planning.gpt.job import GptLayout, chunk_layers
from forerun.planning.gpt.model import Gpt

_LEARNING_RATE = 3e-4  # The command needs one to start, and the time does not depend on it.
_FSDP_STRATEGIES = {"full": "FULL_SHARD", "hybrid": "HYBRID_SHARD", "grad_op": "SHARD_GRAD_OP"}


class Run(NamedTuple):
    """What a command needs besides the model and its layout."""

    nodes: int
    precision: str
    steps: int
    eval_steps: int
    max_eval_steps: int
    save_steps: int


def command(model: Gpt, layout: GptLayout, run: Run) -> str:
    """Every node runs this. The data's and the checkpoints' places are shell variables."""
    return (_foundry if model.framework == "fsdp" else _megatron)(model, layout, run)


def _megatron(model: Gpt, layout: GptLayout, run: Run) -> str:
    flags = {
        **_shape_flags(model),
        **_expert_flags(model, layout, layout.gpus // run.nodes),
        **_layout_flags(model, layout, run.nodes),
        **_recompute_flags(model, layout),
        "attention-backend": not model.flash_attention and "unfused",
        "cross-entropy-loss-fusion": model.flash_attention,
        "attention-dropout": model.flash_attention and "0",
        "hidden-dropout": model.flash_attention and "0",
        run.precision: run.precision != "fp32",
        "fp8-format": model.fp8 and "hybrid",
        "fp8-recipe": model.fp8 and "tensorwise",
        "train-iters": run.steps,
        "eval-interval": run.eval_steps or run.steps,
        "eval-iters": run.max_eval_steps,
        "save-interval": run.save_steps,
        "lr": _LEARNING_RATE,
        "tokenizer-type": "NullTokenizer",
        "split": "99,1,0",
    }
    arguments = []
    for name, value in flags.items():
        if value and isinstance(value, list):
            arguments += [f"--{name}", *value]
        elif value:
            arguments.append(f"--{name}" if value is True else f"--{name}={value}")
    launcher = ["torchrun", f"--nnodes={run.nodes}", f"--nproc_per_node={layout.gpus // run.nodes}"]
    if run.nodes > 1:
        launcher.append('--rdzv_backend=c10d --rdzv_endpoint="$MASTER_ADDR"')
    # Megatron-LM insists on this for tensor and context parallelism, and its FSDP forbids it.
    if layout.tensor_parallel * layout.context_parallel > 1 and model.framework == "megatron":
        launcher.insert(0, "CUDA_DEVICE_MAX_CONNECTIONS=1")
    places = '--data-path="$DATA_PATH" --save="$CHECKPOINT_DIR" --load="$CHECKPOINT_DIR"'
    return " ".join([*launcher, shlex.join(["pretrain_gpt.py", *arguments]), places])


def _shape_flags(model: Gpt) -> dict[str, Any]:
    is_grouped = model.kv_heads != model.heads
    flags: dict[str, Any] = {
        "num-layers": model.layers,
        "hidden-size": model.hidden_size,
        "ffn-hidden-size": model.inner_size if model.gated_mlp else model.feedforward_size,
        "num-attention-heads": model.heads,
        "group-query-attention": is_grouped,
        "num-query-groups": is_grouped and model.kv_heads,
        "kv-channels": model.head_size and model.value_size,
        "swiglu": model.gated_mlp,
        "normalization": model.gated_mlp and "RMSNorm",
        "disable-bias-linear": model.gated_mlp,
        "position-embedding-type": model.rotary and "rope",
        "untie-embeddings-and-output-weights": not model.tied_embeddings,
        "vocab-size": model.vocab_size,
        "seq-length": model.length,
        "max-position-embeddings": model.length,
    }
    if model.window and model.window < model.length:
        flags["window-size"] = f"{model.window - 1},0"
        if full := model.full_attention_layers:
            windowed = ",".join("0" if layer in full else "1" for layer in range(model.layers))
            flags["window-attn-skip-freq"] = f"[{windowed}]"
    if latent := model.latent:
        flags |= {
            "multi-latent-attention": True,
            "q-lora-rank": latent.query_rank,
            "kv-lora-rank": latent.key_value_rank,
            "qk-head-dim": model.key_size - latent.rotary_size,
            "qk-pos-emb-head-dim": latent.rotary_size,
            "v-head-dim": latent.value_size,
            "rope-type": "yarn",
        }
    return flags


def _expert_flags(model: Gpt, layout: GptLayout, gpus_per_node: int) -> dict[str, Any]:
    if not (experts := model.experts):
        return {}
    dense, crosses_nodes = experts.dense_layers, layout.expert_parallel > gpus_per_node
    return {
        "num-experts": experts.total,
        "moe-router-topk": experts.per_token,
        "moe-router-pre-softmax": experts.per_token == 1,
        "moe-ffn-hidden-size": experts.inner_size,
        "moe-shared-expert-intermediate-size": experts.shared_inner_size,
        "moe-layer-freq": dense and f"[0]*{dense}+[1]*{model.layers - dense}",
        "moe-grouped-gemm": True,
        "moe-permute-fusion": True,
        "moe-token-dispatcher-type": "flex" if crosses_nodes else "alltoall",
        "moe-router-dtype": crosses_nodes and "fp32",
        "expert-model-parallel-size": layout.expert_parallel,
        "expert-tensor-parallel-size": 1,
        "overlap-moe-expert-parallel-comm": layout.overlaps_experts(model),
    }


def _layout_flags(model: Gpt, layout: GptLayout, nodes: int) -> dict[str, Any]:
    overlaps = model.overlap_communication
    flags: dict[str, Any] = {
        "global-batch-size": model.global_batch_size,
        "micro-batch-size": layout.micro_batch_size,
        "tensor-model-parallel-size": layout.tensor_parallel,
        "pipeline-model-parallel-size": layout.pipeline_parallel,
        "context-parallel-size": layout.context_parallel > 1 and layout.context_parallel,
        "sequence-parallel": layout.sequence_parallel,
        "use-distributed-optimizer": layout.shard_optimizer,
        "overlap-grad-reduce": overlaps,
        "overlap-param-gather": overlaps and layout.shard_optimizer,
        "tp-comm-overlap": overlaps and layout.sequence_parallel and layout.tensor_parallel > 1,
    }
    if model.layers % layout.chunks:
        runs = "|".join("t" * len(run) for run in chunk_layers(model.layers, layout.chunks))
        flags["pipeline-model-parallel-layout"] = f"E{runs}L"
    elif layout.virtual_stages > 1:
        flags["num-layers-per-virtual-pipeline-stage"] = model.layers // layout.chunks
    if layout.sharding != "none":
        strategy = "optim_grads" if layout.sharding == "grad_op" else "optim_grads_params"
        flags |= {
            "use-megatron-fsdp": True,
            "data-parallel-sharding-strategy": strategy,
            "num-distributed-optimizer-instances": layout.sharding == "hybrid" and nodes,
            "ckpt-format": "fsdp_dtensor",
        }
    return flags


def _recompute_flags(model: Gpt, layout: GptLayout) -> dict[str, Any]:
    if layout.recompute == "full":
        return {
            "recompute-granularity": "full",
            "recompute-method": "uniform",
            "recompute-num-layers": 1,
        }
    if layout.recompute == "none":
        return {}
    modules = {
        "layernorm": model.experts,
        "moe_act": model.experts,
        "mla_up_proj": model.experts and model.latent,
        "core_attn": not (model.experts and model.flash_attention),
    }
    chosen = [name for name, is_chosen in modules.items() if is_chosen]
    return {"recompute-granularity": "selective", "recompute-modules": chosen}


def _foundry(model: Gpt, layout: GptLayout, run: Run) -> str:
    """Write the shape and the layout as overrides of one of LLM Foundry's own configs."""
    per_node = layout.gpus // run.nodes
    is_grouped, is_hybrid = model.kv_heads != model.heads, layout.sharding == "hybrid"
    overrides = {
        "model.n_layers": model.layers,
        "model.d_model": model.hidden_size,
        "model.n_heads": model.heads,
        "model.vocab_size": model.vocab_size,
        "model.tie_word_embeddings": not model.tied_embeddings and "false",
        "model.ffn_config.ffn_type": "mptglu" if model.gated_mlp else "mptmlp",
        "model.ffn_config.ffn_hidden_size": model.inner_size,
        "model.attn_config.attn_impl": "flash" if model.flash_attention else "torch",
        "model.attn_config.attn_type": is_grouped and "grouped_query_attention",
        "model.attn_config.kv_n_heads": is_grouped and model.kv_heads,
        "model.attn_config.rope": model.rotary and "true",
        "model.attn_config.sliding_window_size": model.window,
        "model.fc_type": model.fp8 and "te",
        "precision": {"fp32": "fp32"}.get(
            run.precision, f"amp_{'fp8' if model.fp8 else run.precision}"
        ),
        "variables.max_seq_len": model.length,
        "global_train_batch_size": model.global_batch_size,
        "device_train_microbatch_size": layout.micro_batch_size,
        "device_eval_batch_size": layout.micro_batch_size,
        "fsdp_config.sharding_strategy": _FSDP_STRATEGIES[layout.sharding],
        "fsdp_config.data_parallel_shard_degree": is_hybrid and per_node,
        "fsdp_config.data_parallel_replicate_degree": is_hybrid and run.nodes,
        "fsdp_config.activation_checkpointing": str(layout.recompute == "full").lower(),
        "max_duration": f"{run.steps}ba",
        "eval_interval": f"{run.eval_steps or run.steps}ba",
        "eval_subset_num_batches": run.max_eval_steps * layout.micro_batches(model),
        "save_interval": f"{run.save_steps}ba",
    }
    launcher = f"composer --nproc={per_node}"
    if run.nodes > 1:
        launcher += f' --world_size={layout.gpus} --node_rank="$NODE_RANK"'
        launcher += ' --master_addr="$MASTER_ADDR" --master_port="$MASTER_PORT"'
    arguments = [f"{name}={value}" for name, value in overrides.items() if value]
    script = ["train/train.py", "train/yamls/pretrain/mpt-7b.yaml"]
    places = 'variables.data_local="$DATA_PATH" save_folder="$CHECKPOINT_DIR"'
    return " ".join([launcher, shlex.join([*script, *arguments]), places])
