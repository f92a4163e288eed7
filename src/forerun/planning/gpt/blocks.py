"""The time of each block of a decoder on one GPU, from its kernels' arithmetic and memory traffic.

One model serves every framework and GPU. They differ in what is counted: which kernels are fused,
which collectives there are, and which of those run beside compute.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from forerun.planning.gpt.job import GptLayout, Weights, block_weights
from forerun.planning.gpt.model import Experts, Gpt, Matrix
from forerun.planning.hardware import Constants
from forerun.planning.link_costs import LinkCosts
from forerun.planning.profile import Rates
from forerun.simulator.workload import Collective, Group, Kind

# The operations that the host starts in a forward pass. A backward pass has as many again.
_LAYER_CALLS, _ATTENTION_CALLS, _EMBEDDING_CALLS, _HEAD_CALLS = 40, 12, 20, 40
_FUSED_LAYER_CALLS, _ROUTING_CALLS = 20, 40
_ADAM_BYTES = 28  # Adam reads four numbers and writes three for each parameter.
_SHARPNESS = 4  # This sets how abruptly a pass turns from host-bound to GPU-bound.
_ATTENTION_TILE = 128  # FlashAttention takes this many queries, or keys, at a time.


class Kernels(NamedTuple):
    """The GPU's time for some kernels, forward and backward."""

    forward: float = 0.0
    backward: float = 0.0


class Overlap(NamedTuple):
    """Collectives that run beside compute, and the seconds of compute that can hide them."""

    collectives: Sequence[Collective]
    window: float = math.inf


class PassCost(NamedTuple):
    """A block's forward or backward pass over one micro-batch."""

    compute_seconds: float
    """This includes any time that the GPU spends waiting for the host."""
    collectives: Sequence[Collective]
    """The collectives that nothing overlaps."""
    overlapped: Sequence[Collective]
    stall_seconds: float
    """What the overlapped collectives add to the pass."""
    comm_seconds: float
    """The stall and the other collectives together."""

    @property
    def seconds(self) -> float:
        return self.compute_seconds + self.comm_seconds


class BlockCost(NamedTuple):
    forward: PassCost
    backward: PassCost


class Traffic(NamedTuple):
    """The collectives of one pass."""

    blocking: list[Collective]
    overlaps: list[Overlap]


def collective(kind: Kind, size_bytes: float, group: Group) -> list[Collective]:
    """`size_bytes` is the whole tensor's, of which a rank starts an all-gather with one piece."""
    size = size_bytes / group.size if kind == "all_gather" else size_bytes
    return [Collective(kind, int(size), group)] if group.size > 1 else []


class Transfer(NamedTuple):
    """The time of some collectives, and what compute loses if it runs beside all of them."""

    seconds: float
    contention_seconds: float

    def exposed_seconds(self, window: float) -> float:
        """Time what they add when they have `window` seconds of compute to hide behind."""
        hidden = min(self.seconds, max(window, 0.0))
        return self.seconds - hidden + (hidden and self.contention_seconds * hidden / self.seconds)


def transfer(
    counted: Iterable[tuple[float, Collective]], links: LinkCosts, constants: Constants
) -> Transfer:
    """Add up collectives, each so many times. The cores and the memory bandwidth that one takes
    from compute grow with its rate, so a slow network makes it longer but no more costly."""
    seconds = busy = 0.0
    for count, each in counted:
        own = links.cost(each).seconds
        seconds += count * own
        busy += count * min(own, links.on_one_node.cost(each).seconds)
    return Transfer(seconds, constants.overlap_cost * busy)


class BlockCosts:
    def __init__(
        self, model: Gpt, layout: GptLayout, rates: Rates, links: LinkCosts, constants: Constants
    ) -> None:
        self._model, self._layout, self._rates, self._links = model, layout, rates, links
        self._constants, self._is_eager = constants, model.framework == "fsdp"
        # All wait for the slowest node, and the slowest of n lies this far out.
        nodes = math.ceil(layout.gpus / links.ranks_per_node)
        self._lag = 1 + constants.node_spread * math.sqrt(2 * math.log(nodes))
        self._tokens = layout.tokens(model)
        self._states = self._tokens * model.hidden_size
        self._tensor_group = Group("tp", layout.tensor_parallel)
        self.weights = block_weights(model, layout)
        embedding, dense, sparse, head = self.weights
        layer = self._layer(sparse, model.experts) if model.experts else self._layer(dense, None)
        has_both = model.experts and model.dense_layers
        first_layers = self._layer(dense, None) if has_both else layer
        self.costs = self._embedding(embedding), first_layers, layer, self._head(head)
        """These are in the order of `StageBlocks`, as `weights` are."""

    def update_seconds(self, weights: Weights) -> float:
        layout = self._layout
        shards = weights.shards(layout, self._links.ranks_per_node).size
        return self._stream(
            _ADAM_BYTES * weights.parameters / (shards if layout.shard_optimizer else 1)
        )

    def _layer(self, weights: Sequence[Weights], experts: Experts | None) -> BlockCost:
        model, layout, tokens = self._model, self._layout, self._tokens
        ranks = layout.tensor_parallel
        inner = model.shared_inner_size(sparse=bool(experts)) / ranks
        products = self._linear(tokens, model.attention_matrices(ranks) + model.mlp_matrices(inner))
        # Two norms and two dropouts with their residuals; the activation; rotary positions.
        states = self._states / (ranks if layout.sequence_parallel else 1)
        rotated = (model.heads + model.kv_heads) * model.key_size / ranks if model.rotary else 0
        elementwise = self._elementwise(
            22 * states + self._activation(tokens, inner) + 4 * tokens * rotated
        )
        attention = self._attention()
        accumulating = Kernels(0, self._stream(6 * sum(each.parameters for each in weights)))
        parts = [products, elementwise, attention, accumulating]
        calls = _FUSED_LAYER_CALLS if model.flash_attention else _LAYER_CALLS
        cheap = 0.0 if model.flash_attention and experts else attention.forward
        if experts:
            parts += self._experts(experts)
            projections = model.attention_matrices(ranks)[1:3] if model.latent else []
            cheap += elementwise.forward + self._linear(tokens, projections).forward
        forward = sum(part.forward for part in parts)
        backward = sum(part.backward for part in parts)

        ahead, back = self._layer_traffic(products, attention, experts)
        backward_calls = calls
        if layout.recompute == "full":
            backward, backward_calls = backward + forward, 2 * calls
            back = Traffic(back.blocking + ahead.blocking, back.overlaps + ahead.overlaps)
        elif layout.recompute == "selective":
            backward, backward_calls = backward + cheap, calls + _ATTENTION_CALLS
        gathers, reductions = self._sharded_traffic(weights)
        ahead.overlaps.append(gathers)
        back.overlaps.append(reductions)
        return BlockCost(
            self._pass(forward, calls, ahead), self._pass(backward, backward_calls, back)
        )

    def _layer_traffic(
        self, products: Kernels, attention: Kernels, experts: Experts | None
    ) -> tuple[Traffic, Traffic]:
        model, layout = self._model, self._layout
        ahead, back = Traffic([], []), Traffic([], [])
        halves = 2 if model.shared_inner_size(sparse=bool(experts)) else 1
        reductions = self._reduce_states() * halves
        # Split along the sequence, the inputs are gathered again for the weights' gradients.
        gathers = self._reduce_states()[:1] * halves if layout.sequence_parallel else []
        if model.overlap_communication and layout.sequence_parallel:
            # A multiply goes piece by piece, and so hides all but one rank's piece of its input.
            share = 1 - 1 / layout.tensor_parallel
            ahead.overlaps.append(Overlap(reductions, share * products.forward))
            back.overlaps.append(Overlap(reductions + gathers, share * products.backward))
        else:
            ahead.blocking.extend(reductions)
            back.blocking.extend(reductions + gathers)

        # Keys and values go round a ring during attention, and their gradients follow them.
        ring = Group("cp", layout.context_parallel, layout.tensor_parallel)
        size = 2 * self._tokens * ring.size * model.key_value_width / layout.tensor_parallel
        keys, gradients = (
            collective(kind, size, ring) for kind in ("all_gather", "reduce_scatter")
        )
        ahead.overlaps.append(Overlap(keys, attention.forward))
        back.overlaps.append(Overlap(keys + gradients, attention.backward))

        for traffic in (ahead, back) if experts else ():
            if layout.overlaps_experts(model):
                traffic.overlaps.append(Overlap(2 * self._dispatch()))
            else:
                traffic.blocking.extend(2 * self._dispatch())
        return ahead, back

    def _dispatch(self) -> list[Collective]:
        """Send tokens to their experts. Between nodes, DeepEP sends a token once to each node
        that has any of its experts, and NVLink takes it on from there."""
        assert self._model.experts
        ranks, per_node = self._layout.expert_parallel, self._links.ranks_per_node
        size = 2 * self._states / self._layout.tensor_parallel
        copies = self._model.experts.per_token
        within = collective("all_to_all", size * copies, Group("ep", min(ranks, per_node)))
        nodes = math.ceil(ranks / per_node)
        reached = nodes * (1 - (1 - 1 / nodes) ** copies)
        return within + collective("all_to_all", size * reached, Group("ep", nodes, per_node))

    def _sharded_traffic(self, weights: Sequence[Weights]) -> tuple[Overlap, Overlap]:
        """FSDP gathers the next block's weights during each pass, and in a backward pass also
        reduces the gradients of the block before."""
        layout, gathers, reductions = self._layout, [], []
        for each in weights if layout.sharding != "none" else ():
            shards = each.shards(layout, self._links.ranks_per_node)
            gathers += collective("all_gather", 2 * each.parameters, shards)
            reductions += collective("reduce_scatter", 2 * each.parameters, shards)
        again = [] if layout.sharding == "grad_op" else gathers
        return Overlap(gathers), Overlap(again + reductions)

    def _experts(self, experts: Experts) -> list[Kernels]:
        """Tokens are taken to spread evenly over the experts."""
        model, layout = self._model, self._layout
        tokens, local = (
            self._tokens / layout.tensor_parallel,
            experts.total // layout.expert_parallel,
        )
        copies = tokens * experts.per_token
        one = self._linear(copies / local, model.mlp_matrices(experts.inner_size))
        # The copies are sorted by rank and then by expert, and both sorts are undone afterwards.
        sorting = 16 * copies * model.hidden_size
        # The host must read how many tokens each expert got, so it cannot run ahead of the GPU.
        waiting = (_ROUTING_CALLS + 2 * local) * self._rates.call_seconds
        return [
            Kernels(waiting, waiting),
            Kernels(local * one.forward, local * one.backward),
            self._elementwise(sorting + self._activation(copies, experts.inner_size)),
            self._linear(tokens, [(model.hidden_size, experts.total)]),
        ]

    def _attention(self) -> Kernels:
        model, layout = self._model, self._layout
        queries = self._tokens * model.heads / layout.tensor_parallel
        size = (model.key_size + model.value_size) / 2
        if not model.flash_attention:
            scores = queries * model.length
            products = 2 * queries / model.length * self._matmul(model.length, size, model.length)
            return Kernels(
                products + self._stream(9 * scores), 2 * products + self._stream(11 * scores)
            )
        # Masked tiles are skipped, but those on the diagonal are computed whole.
        scores = queries * (model.keys_per_query + _ATTENTION_TILE / 2)
        forward = 4 * scores * size / self._rates.flops_per_second
        if not self._is_eager:
            return Kernels(forward, 2.5 * forward)
        # The first FlashAttention kernels do not load one tile while they multiply another.
        # Forward they stream keys and values; backward, queries and two gradients, one in fp32.
        streamed = scores * size / _ATTENTION_TILE
        return Kernels(
            forward + self._stream(4 * streamed), 2.5 * forward + self._stream(12 * streamed)
        )

    def _embedding(self, weights: Sequence[Weights]) -> BlockCost:
        forward = self._stream(16 * self._states)
        backward = forward + self._stream(12 * weights[0].parameters)
        gathers, reductions = self._sharded_traffic(weights)
        return BlockCost(
            self._pass(forward, _EMBEDDING_CALLS, Traffic(self._reduce_states(), [gathers])),
            self._pass(backward, _EMBEDDING_CALLS, Traffic([], [reductions])),
        )

    def _head(self, weights: Sequence[Weights]) -> BlockCost:
        """The head computes the logits and their cross-entropy, which unfused is done in fp32."""
        vocab_size = self._model.vocab_size / self._layout.tensor_parallel
        product = self._matmul(self._tokens, self._model.hidden_size, vocab_size)
        logits = self._stream(self._tokens * vocab_size)
        forward_bytes, backward_bytes = (12, 8) if self._model.flash_attention else (38, 14)
        if self._is_eager:
            # A cast to fp32 and the log-softmax; then a zeroed gradient, the softmax's and a cast.
            forward_bytes, backward_bytes = 6 + 8, 4 + 12 + 6
        statistics = collective("all_reduce", 4 * self._tokens, self._tensor_group) * 3
        gathers, reductions = self._sharded_traffic(weights)
        ahead, back = Traffic(statistics, [gathers]), Traffic(self._reduce_states(), [reductions])
        return BlockCost(
            self._pass(product + forward_bytes * logits, _HEAD_CALLS, ahead),
            self._pass(2 * product + backward_bytes * logits, _HEAD_CALLS, back),
        )

    def _pass(self, seconds: float, calls: float, traffic: Traffic) -> PassCost:
        """The host runs ahead of the GPU, so whichever is slower sets the pace. Kernels differ in
        length, so where the two are about level each waits for the other at times."""
        seconds *= self._lag
        overlapped = [each for overlap in traffic.overlaps for each in overlap.collectives]
        stall = sum(
            self._transfer(collectives).exposed_seconds(min(window, seconds))
            for collectives, window in traffic.overlaps
            if collectives
        )
        comm_seconds = stall + self._seconds(traffic.blocking)
        # A tensor-parallel collective costs the host a call for each other rank.
        groups = (each.group for each in (*traffic.blocking, *overlapped))
        peers = sum(group.size - 1 for group in groups if group == self._tensor_group)
        host = (calls + peers) * self._rates.call_seconds
        total = ((seconds + comm_seconds) ** _SHARPNESS + host**_SHARPNESS) ** (1 / _SHARPNESS)
        return PassCost(total - comm_seconds, traffic.blocking, overlapped, stall, comm_seconds)

    def _seconds(self, collectives: Sequence[Collective]) -> float:
        return sum(self._links.cost(each).seconds for each in collectives)

    def _transfer(self, collectives: Sequence[Collective]) -> Transfer:
        return transfer(((1, each) for each in collectives), self._links, self._constants)

    def _reduce_states(self) -> list[Collective]:
        size, group = 2 * self._states, self._tensor_group
        if not self._layout.sequence_parallel:
            return collective("all_reduce", size, group)
        return collective("all_gather", size, group) + collective("reduce_scatter", size, group)

    def _linear(self, rows: float, matrices: Sequence[Matrix]) -> Kernels:
        if not self._model.fp8:
            seconds = sum(self._matmul(rows, *matrix) for matrix in matrices)
            return Kernels(seconds, 2 * seconds)
        seconds = sum(self._matmul(rows, *matrix, width=1) for matrix in matrices)
        # Inputs and output gradients are read for their scale, and then cast and transposed.
        # Transformer Engine's own layers do half of that in the kernel before.
        casting = self._stream(rows * (6 if self._is_eager else 3))
        inputs, outputs = (casting * sum(matrix[side] for matrix in matrices) for side in (0, 1))
        return Kernels(seconds + inputs, 2 * seconds + outputs)

    def _activation(self, rows: float, inner_size: float) -> float:
        return rows * inner_size * (6 if self._model.gated_mlp else 4)

    def _elementwise(self, size_bytes: float) -> Kernels:
        """`size_bytes` is the forward traffic of fused kernels. Eager PyTorch makes about as many
        passes again, for casts, copies, biases and the sums of gradients."""
        seconds = self._stream(size_bytes * (2 if self._is_eager else 1))
        return Kernels(seconds, 1.5 * seconds)

    def _matmul(self, rows: float, inner: float, columns: float, width: int = 2) -> float:
        """`width` is the bytes of an input number. Tensor cores do twice as much at half of it."""
        traffic = self._stream(width * (rows * inner + inner * columns) + 2 * rows * columns)
        return max(width * rows * inner * columns / self._rates.flops_per_second, traffic)

    def _stream(self, size_bytes: float) -> float:
        return size_bytes / self._rates.bytes_per_second
