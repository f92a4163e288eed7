"""The commands that `plan gpt` prints, put through Megatron-LM's own argument checks.

    python benchmarks/megatron_commands.py MEGATRON_LM

MEGATRON_LM is a checkout of github.com/NVIDIA/Megatron-LM. Each command goes through its parser,
`validate_args` and `TransformerConfig`. No GPU is needed, and nothing is trained: Triton,
Transformer Engine and the device are stand-ins that only say that they are there.
"""

import argparse
import contextlib
import importlib
import importlib.abc
import importlib.machinery
import io
import logging
import os
import random
import shlex
import sys
import typing
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch._dynamo  # This must find that Triton is missing, before the stand-in exists.
import typing_extensions
from packaging.version import Version

import forerun

_SHAPE = {"layers": 24, "hidden_size": 2048, "attention_heads": 16, "global_batch_size": 256}
JOBS = [
    {"model_config": "llama-3-8b", "gpus": 512},
    {"model_config": "llama-3-8b", "gpus": 32, "framework": "megatron_fsdp"},
    {"model_config": "llama-3-70b", "gpus": 64, "precision": "fp8"},
    {"model_config": "llama-3.1-405b", "gpus": 1024},
    {"model_config": "mixtral-8x7b", "gpus": 256},
    {"model_config": "mixtral-8x7b", "gpus": 64, "framework": "megatron_fsdp"},
    {"model_config": "deepseek-v3", "gpus": 1024, "max_seq_length": 4096, "precision": "fp8"},
    {"model_config": "gpt-oss-120b", "gpus": 64},
    {"model_config": "qwen3-30b-a3b", "gpus": 16, "profile": "b200"},
    {**_SHAPE, "gpus": 8},
    {**_SHAPE, "gpus": 16, "profile": "a100", "flash_attention": False},
    {**_SHAPE, "gpus": 16, "profile": "v100"},
]
BEST, SAMPLED = 5, 45
_ONE_CONNECTION = "CUDA_DEVICE_MAX_CONNECTIONS=1 "


class TritonStandIn(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] != "triton":
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return mock.MagicMock(__path__=[], __version__="3.4.0", __spec__=spec)

    def exec_module(self, module):
        """The mock is complete as it was made."""


def import_arguments(checkout):
    """Import `megatron.training.arguments` as if on an H100 with Transformer Engine."""
    importlib.import_module("transformers")  # It too looks for Triton.
    sys.path.insert(0, str(checkout))
    sys.meta_path.append(TritonStandIn())
    typing.override = typing_extensions.override  # Megatron-LM is written for Python 3.12.
    torch.compile = lambda function=None, **_: function or (lambda later: later)
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    arguments = importlib.import_module("megatron.training.arguments")
    arguments.get_device_arch_version = lambda: 9
    sys.modules["megatron.core.utils"].get_te_version = lambda: Version("2.12.0")
    for name in ("transformer.moe.moe_utils", "models.common.embeddings.rope_utils"):
        module = importlib.import_module(f"megatron.core.{name}")
        for kernel, found in list(vars(module).items()):
            if kernel.startswith("fused_") and found is None:
                setattr(module, kernel, object())
    # Building the parser takes far longer than using it.
    parser = arguments.add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))
    arguments.add_megatron_arguments = lambda _: parser
    return arguments


def refusal(arguments, plan, command):
    """Return why Megatron-LM refuses the command or reads another layout in it, if it does."""
    words, output = shlex.split(command), io.StringIO()
    connections = "1" if command.startswith(_ONE_CONNECTION) else "8"
    os.environ.update(WORLD_SIZE=str(plan.ranks), CUDA_DEVICE_MAX_CONNECTIONS=connections)
    sys.argv = words[words.index("pretrain_gpt.py") :]
    try:
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            parsed = arguments.parse_args()
            arguments.validate_args(parsed, {})
            parsed.padded_vocab_size = parsed.vocab_size
            arguments.core_transformer_config_from_args(parsed)
    except SystemExit:
        return output.getvalue().splitlines()[-1]
    except (AssertionError, ValueError, RuntimeError) as error:
        return repr(error)
    read = parsed.data_parallel_size, parsed.virtual_pipeline_model_parallel_size or 1
    planned = plan.flags["data_parallel"], plan.flags["virtual_stages"]
    return None if read == planned else f"replicas and virtual stages are {read}, not {planned}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("megatron_lm", type=Path)
    checkout = parser.parse_args().megatron_lm
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    arguments, plans = import_arguments(checkout), []
    for job in JOBS:
        found = forerun.plan(
            forerun.GptPlanSettings(**{"profile": "h100", "train_tokens": "100B"} | job)
        )
        plans += found[:BEST] + random.Random(0).sample(found[BEST:], SAMPLED)
    refused = [(why, plan) for plan in plans if (why := refusal(arguments, plan, plan.command))]
    for why, plan in refused:
        print(f"{why}\n  {plan.command}")
    print(f"{len(plans) - len(refused)} of {len(plans)} commands are accepted")

    # The stand-ins must not have turned the checks off.
    plan = next(each for each in plans if each.command.startswith(_ONE_CONNECTION))
    damaged = [plan.command.removeprefix(_ONE_CONNECTION), f"{plan.command} --no-such-flag"]
    controls = [refusal(arguments, plan, command) for command in damaged]
    print("Damaged on purpose:", *controls, sep="\n  ")
    return 0 if all(controls) and not refused else 1


if __name__ == "__main__":
    sys.exit(main())
