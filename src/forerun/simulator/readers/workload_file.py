"""ASTRA-sim 1.0's and SimAI's text workloads: a header, a count, and a row for each layer."""

import os
import re
from collections import deque
from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Literal

from forerun.files.compression import open_decompressed
from forerun.files.errors import UserError
from forerun.files.text import read_text, split_lines
from forerun.simulator.model import (
    DLRM_POLICIES,
    TRANSFORMER_POLICIES,
    Layer,
    Model,
    Parallelism,
    Policy,
    Step,
)
from forerun.simulator.readers.fields import choose, located, whole_number
from forerun.simulator.schedules import SCHEDULES
from forerun.simulator.workload import Kind

MAX_CHARACTERS = 1 << 27
MAX_LINE_CHARACTERS = 1 << 22
MAX_LAYERS = 1_000_000
_TITLE_LINES = 10
_WRAPPED_HEADER_WORDS = 100

_Line = tuple[int, str]
_Collective = tuple[Kind | None, Literal["ep", "dp_ep"] | None]
_KINDS: dict[str, Kind] = {
    "ALLREDUCE": "all_reduce",
    "ALLGATHER": "all_gather",
    "REDUCESCATTER": "reduce_scatter",
    "ALLTOALL": "all_to_all",
    "BROADCAST": "broadcast",
    "REDUCE": "reduce",
}
_ASTRA_COLLECTIVES: dict[str, _Collective] = {
    "NONE": (None, None),
    **{name: (kind, None) for name, kind in _KINDS.items()},
}
_SIMAI_COLLECTIVES: dict[str, _Collective] = {
    **_ASTRA_COLLECTIVES,
    **{f"{name}_EP": (kind, "ep") for name, kind in _KINDS.items()},
    **{f"{name}_DP_EP": (kind, "dp_ep") for name, kind in _KINDS.items()},
}
POLICIES: dict[str, Policy] = {policy: policy for policy in SCHEDULES}
_LAYER_POLICIES = {
    name: policy
    for name, policy in POLICIES.items()
    if policy not in (*TRANSFORMER_POLICIES, "HYBRID_CUSTOMIZED")
}
_GROUP, _LAST_BOTTOM = "model_parallel_NPU_group", "DLRM_LAST_BOTTOM_LAYER"
_LISTS = ("checkpoints", "checkpoint_initiates")
_SIMAI_FIELDS = {
    "ep": "expert_parallel",
    "pp": "pipeline_stages",
    "vpp": "virtual_stages",
    "ga": "micro_batches",
    "pp_comm": "pipeline_bytes",
    "all_gpus": "gpus",
}
_KEYS = {key: key for key in (_GROUP, _LAST_BOTTOM, *_LISTS, *_SIMAI_FIELDS)}


def read_model(path: str | os.PathLike[str]) -> Model:
    """Read a workload file. Its header tells which tool it was written for."""
    path = Path(path)
    try:
        return parse_model(read_text(path, limit=MAX_CHARACTERS), path)
    except UserError:
        refuse_chakra(path)
        raise


def parse_model(text: str, path: Path) -> Model:
    lines = _from_the_header(_lines(text, path), path)
    width = 13 if lines[0][1].upper().startswith("HYBRID_CUSTOMIZED") else 12
    (header_line, header), *rest = _one_row_a_line(lines, width)
    with located(path, header_line):
        model = parse_header(header.split())
    if not rest:
        raise UserError("ends before the number of layers", path, header_line)
    (count_line, count_text), *rows = rest
    with located(path, count_line):
        count = whole_number(count_text, "the number of layers", 1, MAX_LAYERS)
    model = model._replace(layers=_parse_rows(rows, model, width, path))
    if len(rows) != count:
        raise UserError(f"says {count:,} layers, but {len(rows):,} follow", path, count_line)
    with located(path, header_line):
        model.check()
    return model


def _lines(text: str, path: Path) -> list[_Line]:
    if text.count("\n") > 4 * MAX_LAYERS:
        raise UserError(f"has more lines than the limit of {MAX_LAYERS:,} layers needs", path)
    last_row = text.rstrip().rpartition("\n")[2]
    for separator in ",;|":  # A spreadsheet saves the rows with one of these.
        if last_row.count(separator) >= 11:
            text = text.replace(separator, " ").replace('"', " ")
    chunks = (
        text[at : at + MAX_LINE_CHARACTERS] for at in range(0, len(text), MAX_LINE_CHARACTERS)
    )
    numbered = enumerate(map(str.strip, split_lines(chunks, MAX_LINE_CHARACTERS, path)), 1)
    return [(number, line) for number, line in numbered if line and not line.startswith("#")]


def _from_the_header(lines: list[_Line], path: Path) -> list[_Line]:
    if not lines:
        raise UserError("is empty", path)
    for position, (_, line) in enumerate(lines[:_TITLE_LINES]):
        followed_by_count = position + 1 < len(lines) and lines[position + 1][1].isdigit()
        if line.split(None, 1)[0].upper() in POLICIES and followed_by_count:
            return lines[position:]
    number, line = lines[0]
    if line.startswith(("{", "[")) or not line[0].isalpha():
        cause = "is not a workload, which starts with a policy such as DATA or HYBRID_DLRM"
        raise UserError(cause, path, number)
    return lines


def _one_row_a_line(lines: list[_Line], width: int) -> list[_Line]:
    """Upstream reads word by word, so a row may take several lines or share one.

    Lines that do not add up to whole rows are left as they are, for the error to point at.
    """
    count_stands_alone = len(lines) > 1 and lines[1][1].isdecimal()
    if count_stands_alone and lines[1][1] == str(len(lines) - 2):
        return lines
    total = sum(len(line.split()) for _, line in lines)
    words = ((number, word) for number, line in lines for word in line.split())
    header_words = len(lines[0][1].split())
    head = list(islice(words, header_words + _WRAPPED_HEADER_WORDS))
    for at in [header_words] if count_stands_alone else range(1, len(head)):
        count, remainder = divmod(total - at - 1, width)
        if not remainder and head[at][1] == str(count):
            rest = chain(head[at + 1 :], words)
            rows = (_joined(list(islice(rest, width))) for _ in range(count))
            return [_joined(head[:at]), head[at], *rows]
    return lines


def _joined(words: list[_Line]) -> _Line:
    return words[0][0], " ".join(word for _, word in words)


def _parse_rows(rows: list[_Line], model: Model, width: int, path: Path) -> list[Layer]:
    collectives = _SIMAI_COLLECTIVES if model.simai else _ASTRA_COLLECTIVES
    seen: dict[str, Layer] = {}  # most rows of a large model repeat
    for number, line in rows:
        if line not in seen:
            with located(path, number):
                seen[line] = _parse_row(line.split(), width, collectives)
    return [seen[line] for _, line in rows]


def _parse_row(words: Sequence[str], width: int, collectives: dict[str, _Collective]) -> Layer:
    if len(words) != width:
        raise UserError(
            f"a row has {width} fields, but this one has {len(words)} (name, -1, then time, "
            "collective and size for each of fwd, ig and wg, then the update delay"
            f"{', then the policy' if width == 13 else ''})"
        )
    whole_number(words[1], "the second field", least=-(2**31))
    return Layer(
        name=words[0],
        fwd=_parse_step(words[2:5], "fwd", collectives),
        ig=_parse_step(words[5:8], "ig", collectives),
        wg=_parse_step(words[8:11], "wg", collectives),
        update_delay_ns=whole_number(words[11], "the update delay"),
        policy=choose(words[12], "layer policy", _LAYER_POLICIES) if width == 13 else None,
    )


def _parse_step(words: Sequence[str], stage: str, collectives: dict[str, _Collective]) -> Step:
    compute_ns = whole_number(words[0], f"the {stage} compute time")
    kind, experts = choose(words[1], f"{stage} collective", collectives)
    return Step(compute_ns, kind, whole_number(words[2], f"the {stage} size"), experts)


def parse_header(header: Sequence[str]) -> Model:
    """Parse the header into a model with no layers. Any key beyond ASTRA-sim's makes it SimAI's."""
    words = deque(" ".join(header).replace(":", " ").split())
    policy = choose(words.popleft(), "policy", POLICIES)
    last_bottom = None
    if policy in DLRM_POLICIES and words and not words[0][0].isalpha():
        last_bottom = whole_number(words.popleft(), "the last bottom layer")

    numbers: dict[str, int] = {}
    lists: dict[str, tuple[int, ...]] = {}
    while words:
        key = choose(words.popleft(), "header key", _KEYS)
        if key in numbers:
            raise UserError(f"the header gives {key} twice")
        least = 0 if key in (*_LISTS, _LAST_BOTTOM, "pp_comm") else 1
        numbers[key] = _take(words, key, least)
        if key in _LISTS:
            what = f"each of the {numbers[key]} {key}"
            lists[key] = tuple(_take(words, what, 0) for _ in range(numbers[key]))

    last_bottom = numbers.get(_LAST_BOTTOM, last_bottom)
    if policy in DLRM_POLICIES and last_bottom is None:
        raise UserError(f"{policy} must be followed by the index of the last bottom layer")
    if policy in TRANSFORMER_POLICIES and _GROUP not in numbers:
        raise UserError(f"{policy} must be followed by `{_GROUP}: N`")
    if any(lists.values()) and policy != "HYBRID_TRANSFORMER_FWD_IN_BCKWD":
        raise UserError("only HYBRID_TRANSFORMER_FWD_IN_BCKWD has checkpoints")
    simai = {field: numbers[key] for key, field in _SIMAI_FIELDS.items() if key in numbers}
    return Model(
        policy,
        layers=(),
        last_bottom_layer=last_bottom or 0,
        model_parallel=numbers.get(_GROUP, 1),
        checkpoints=lists.get("checkpoints", ()),
        recompute_before=lists.get("checkpoint_initiates", ()),
        simai=Parallelism(**simai) if simai or _LAST_BOTTOM in numbers else None,
    )


def _take(words: deque[str], what: str, least: int) -> int:
    if not words:
        raise UserError(f"the header ends where {what} needs a number")
    return whole_number(words.popleft(), what, least)


# A length, then protobuf field 1 of the trace's metadata: a version such as "0.0.4".
_PROTOBUF_START = rb"(?s)[\x80-\xff]{0,2}[\x00-\x7f]\x0a[\x03-\x40]\d+\.\d+"
_JSON_START = rb'(?is)\s*\{.*"schema"\s*:\s*"[^"]*chakra'
_STARTS = (_PROTOBUF_START, _JSON_START)


def refuse_chakra(path: Path) -> None:
    """Call once `path` has failed to read as a text workload."""
    # ASTRA-sim 2 is given the prefix of one file for each rank.
    first_rank = Path(f"{path}.0.et")
    if path.is_file():
        with open_decompressed(path) as (stream, _):
            head = stream.read(512)
        found = path.suffix == ".et" or any(re.match(start, head) for start in _STARTS)
    else:
        found = first_rank.is_file() or (path.is_dir() and any(path.glob("*.0.et")))
    if found:
        raise UserError(
            "is a Chakra execution trace (ASTRA-sim 2), and no text workload; `simulate PREFIX` "
            "reads such traces from protobuf files named PREFIX.0.et, PREFIX.1.et and so on",
            path,
        ) from None
