"""Optimizers for embedding tables. They read and write only the rows that they are given.

A row may be given several times with the same gradient, and is then updated once: every copy is
computed from the old values, and they all write the same result.
"""

from torch import Tensor

ADAGRAD_EPSILON = 1e-8


class RowSgd:
    def __init__(self, weight: Tensor, lr_factor: float = 1.0) -> None:
        self._weight, self._lr_factor = weight, lr_factor
        self.state: dict[str, Tensor] = {}
        """The optimizer's tensors by name, each with the table's rows as its first dimension."""

    def step(self, rows: Tensor, gradient: Tensor, learning_rate: float) -> None:
        """Update `rows` [n] by their `gradient` [n, embedding_dim]."""
        step_size = learning_rate * self._lr_factor
        updated = self._weight.index_select(0, rows).add_(gradient, alpha=-step_size)
        self._weight.index_copy_(0, rows, updated)


class RowAdagrad:
    """Adagrad with one sum of squares for a whole row, so the state costs a number a row."""

    def __init__(self, weight: Tensor, lr_factor: float = 1.0) -> None:
        self._weight, self._lr_factor = weight, lr_factor
        self.state = {"sum": weight.new_zeros(len(weight))}

    def step(self, rows: Tensor, gradient: Tensor, learning_rate: float) -> None:
        sums = self.state["sum"].index_select(0, rows).add_(gradient.square().mean(dim=1))
        self.state["sum"].index_copy_(0, rows, sums)
        scale = sums.sqrt_().add_(ADAGRAD_EPSILON).reciprocal_()[:, None]
        step_size = learning_rate * self._lr_factor
        updated = self._weight.index_select(0, rows).addcmul_(gradient, scale, value=-step_size)
        self._weight.index_copy_(0, rows, updated)


RowOptimizer = RowSgd | RowAdagrad
