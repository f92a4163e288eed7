"""Running a fine-tuned model on many sequences, for an evaluation or for `predict`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from forerun.data.batching.labelled import TokenizedSequences
from forerun.data.batching.ragged import Ints
from forerun.distributed.host_collectives import HostCommunicator
from forerun.models.tuned import TunedModel
from forerun.tasks.execution import Execution

Floats = NDArray[np.float32]
Decode = Callable[[Floats, Ints], Sequence[Any]]
"""Given a batch's outputs and the numbers of its sequences, it returns a JSON value for each."""


@dataclass(frozen=True)
class Inference:
    model: TunedModel
    execution: Execution
    comm: HostCommunicator = field(default_factory=HostCommunicator)

    @torch.no_grad()
    def map(self, sequences: TokenizedSequences, decode: Decode) -> list[Any]:
        """Split the batches across the ranks, and give every rank all results in order."""
        collate = self.execution.collator(self.model.encoder, training=False)
        size, local = self.execution.micro_batch_size, []
        with self.execution.evaluating(self.model):
            for first in range(0, len(sequences), size)[self.comm.rank :: self.comm.size]:
                numbers = np.arange(first, min(first + size, len(sequences)))
                batch = sequences.pack(numbers)
                outputs = self.model.outputs(collate(batch, batch.offsets[:-1]))
                local.append((first, decode(outputs.cpu().numpy(), numbers)))
        if self.comm.size > 1:
            local = sorted(item for items in self.comm.gather(local) for item in items)
        return [result for _, results in local for result in results]

    def per_sequence(self, sequences: TokenizedSequences) -> Floats:
        """Return [sequences, outputs] of a model that has one row for each sequence."""
        rows = self.map(sequences, lambda outputs, numbers: outputs[: len(numbers)].tolist())
        return np.array(rows, np.float32)
