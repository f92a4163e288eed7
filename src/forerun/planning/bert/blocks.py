"""The time of one micro-batch in each block of an encoder, eager or compiled."""

from collections.abc import Sequence
from typing import Literal

from forerun.planning.bert.job import AttentionShape, BertJob, MicroBatchShape
from forerun.planning.device_costs import DeviceCosts, Seconds
from forerun.tasks.execution import LAUNCH_BOUND_LAYER_SECONDS

Graph = Literal["none", "mixer", "layer", "model", "replayed"]
"""What one compiled graph holds. A replayed one is the whole model as a CUDA graph."""

# These count the host's work outside any kernel, in calls.
_MICRO_BATCH_CALLS, _LAYER_CALLS, _RECOMPUTE_CALLS, _ROTARY_CALLS = 80, 10, 40, 12
# This share of the host's calls is assumed to be left. No GPU run has measured it.
_LAUNCHES: dict[Graph, float] = {"layer": 0.5, "model": 0.5, "replayed": 0.1}


def compiled_graph(
    job: BertJob, tokens: float, micro_batches: int, costs: DeviceCosts, *, sharded: bool
) -> Graph:
    """Choose as `Execution` will, but at the profile's speed and not at this machine's."""
    if not job.is_compiled:
        return "none"
    if job.pads_attention:
        return "mixer"
    seconds = 6 * job.config.layer_parameters * tokens / costs.rates().flops_per_second
    is_launch_bound = seconds < LAUNCH_BOUND_LAYER_SECONDS
    if costs.nodes * costs.ranks_per_node > 1 and (sharded or not is_launch_bound):
        return "layer"
    return "replayed" if is_launch_bound and micro_batches == 1 else "model"


def block_seconds(
    job: BertJob,
    shape: MicroBatchShape,
    dropping_layers: Sequence[int],
    costs: DeviceCosts,
    graph: Graph,
) -> list[Seconds]:
    """Time one micro-batch in each block: the embeddings, each layer and the head."""
    config = job.config
    width, vocab_size, depth = config.hidden_size, config.vocab_size, config.num_hidden_layers
    prices = _LayerPrices(job, costs, graph)
    layers = []
    for index in range(depth):
        whole, kept, selected = shape.attention, shape.kept_attention, shape.selected_attention
        if config.is_local(index):
            whole, kept = shape.local_attention, shape.local_kept_attention
            selected = shape.local_selected_attention
        if index in dropping_layers and shape.kept < shape.tokens:
            moved = 2 * shape.tokens + 4 * shape.kept
            layers.append(prices.layer(shape.kept, shape.kept, kept, moved))
        elif index == depth - 1:
            layers.append(prices.layer(shape.tokens, shape.selected, selected, 0))
        else:
            layers.append(prices.layer(shape.tokens, shape.tokens, whole, 0))
    tying = Seconds(costs.calls(_MICRO_BATCH_CALLS), costs.stream(12 * job.softmax_size * width))
    activating = costs.stream(40 * shape.selected * width)
    lookup = costs("embeddings", shape.tokens, width, vocab_size)
    transform = costs("linear", shape.selected, width, width)
    logits = costs("vocabulary", shape.selected, width, job.softmax_size)
    head = Seconds.total(transform, Seconds(activating, activating), logits)
    return [Seconds.total(lookup, prices.dropout(shape.tokens), tying), *layers, head]


class _LayerPrices:
    """Compiling leaves fewer calls to the host, and fuses a layer's elementwise work into the
    kernels around it. The multiplies and the attention take what they took."""

    def __init__(self, job: BertJob, costs: DeviceCosts, graph: Graph) -> None:
        self._job, self._costs = job, costs
        self._launches = _LAUNCHES.get(graph, 1.0)
        self._fuses_mixer, self._fuses_layer = graph != "none", graph in _LAUNCHES
        self._itemsize = 4 if job.precision == "fp32" else 2

    def layer(
        self, tokens: float, queries: float, attention: AttentionShape, moved: float
    ) -> Seconds:
        job, costs, config = self._job, self._costs, self._job.config
        width = config.hidden_size
        projections = [(tokens, width, 3 * width)]
        if queries != tokens:
            projections = [(tokens, width, 2 * width), (queries, width, width)]
        kernel = "attention_with_dropout" if config.attention_probs_dropout_prob else "attention"
        # The profile's mixer has no gates, so it is given as many weights as the real one.
        inner = (job.feed_forward_width + config.intermediate_size) / 2
        # The backward pass joins the three projections' gradients and adds the residual's.
        copying = self._stream(4 * width * (9 * tokens + moved))
        host = costs.calls(self._launches * _LAYER_CALLS)
        total = Seconds.total(
            *(self._kernel("linear", *each) for each in projections),
            self._rotation(tokens, queries),
            self._kernel(kernel, *attention, width),
            self._kernel("mixer", queries, width, inner),
            self._gating(queries),
            *([] if self._fuses_mixer else [self.dropout(queries)] * 2),
            Seconds(host + self._stream(4 * width * moved + 1), copying),
        )
        if not job.recompute:
            return total
        overhead = costs.calls(self._launches * _RECOMPUTE_CALLS)
        return Seconds(total.forward + overhead, total.both + overhead)

    def dropout(self, tokens: float) -> Seconds:
        config = self._job.config
        if not config.hidden_dropout_prob:
            return Seconds()
        return self._costs("dropout", tokens * config.hidden_size)

    def _rotation(self, tokens: float, queries: float) -> Seconds:
        """Fused, the queries and keys are read and written once. Eager code takes the values
        along, works in 32 bits, and converts to that and back."""
        config, itemsize = self._job.config, self._itemsize
        if config.rotary_window is None:
            return Seconds()
        values = config.hidden_size * (queries + (1 if self._fuses_layer else 2) * tokens)
        if self._fuses_layer:
            seconds = self._stream(2 * itemsize * values)
        else:
            converting = 0 if itemsize == 4 else 2 * (4 + itemsize)
            seconds = self._stream((8 + converting) * values) + self._costs.calls(_ROTARY_CALLS)
        return Seconds(seconds, seconds)

    def _gating(self, tokens: float) -> Seconds:
        """Eager code makes a pass of its own over the gates, in each direction."""
        config = self._job.config
        if self._fuses_mixer or not config.has_gated_feed_forward:
            return Seconds()
        seconds = self._stream(3 * self._itemsize * tokens * config.intermediate_size)
        return Seconds(seconds, seconds)

    def _kernel(self, name: str, *shape: float) -> Seconds:
        return self._costs(name, *shape, launches=self._launches)

    def _stream(self, size_bytes: float) -> float:
        return self._kernel("stream", size_bytes).forward
