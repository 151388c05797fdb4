"""Clients that train side by side, each on its own row of stacked tensors."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from pbbackend.training.batch import Pair
from pbbackend.training.engines.fused._batches import layout_of
from pbbackend.training.engines.fused._losses import MeanLoss, loss_for_epoch
from pbbackend.training.engines.fused._optimizer import StackOptimizer, first_clients
from pbbackend.training.engines.fused._program import Step
from pbbackend.training.engines.fused._traced_model import TracedModel


class Stack:
    """Clients come largest first, so that those with batches left are always the first rows.

    `rows` has their samples in the training set, one client after the other. A client's generator must be as torch's
    global one is when the reference starts to train it, so that it draws the same batches and masks.
    """

    def __init__(
        self,
        model: TracedModel,
        tensors: Mapping[str, Tensor],
        *,
        rows: Tensor,
        sizes: Sequence[int],
        generators: Sequence[torch.Generator],
        lr: float,
        keeps_last_steps: bool = False,
    ) -> None:
        config, device = model.workspace.config, model.workspace.device
        self.tensors = tensors
        self.generators = generators
        self.optimizer = StackOptimizer(config, lr, tensors)
        self.layout = layout_of(tuple(sizes), config.train.batch_size, avoid_single=model.needs_two_samples)
        self.trained_names: set[str] = set()  # The parameters that the loss reaches.
        self._model = model
        self._rows = rows
        self._sizes = sizes
        self._mask_generators = generators
        if device.type != "cpu":
            self._mask_generators = [torch.Generator(device).manual_seed(each.initial_seed()) for each in generators]
        self._last_steps: dict[int, tuple[Step, Tensor]] | None = {} if keeps_last_steps else None
        for count in {count for counts in self.layout.counts for count in counts}:
            model.check_batches_of(count)

    def train_epoch(self) -> list[MeanLoss]:
        layout, samples, program = self.layout, self._model.samples, self._model.program
        orders = [torch.randperm(size, generator=each) for size, each in zip(self._sizes, self.generators, strict=True)]
        shuffled = self._rows.index_select(0, torch.cat(orders).add_(layout.offsets))
        rows = samples._as_index(shuffled.index_select(0, layout.places))
        loss = loss_for_epoch(self._model.loss, layout, samples._targets_of(rows), program.output_shape)
        needs_autograd, step = program.needs_autograd or loss.needs_autograd, Step([], {}, [])
        upcoming = iter(batches := rows.split_with_sizes(layout.rows))

        def next_inputs(out: Tensor | None = None) -> Tensor:
            return samples._inputs_of(next(upcoming), out)

        # In inference mode each call is quicker, but its results are of no use to autograd.
        with torch.no_grad() if needs_autograd else torch.inference_mode():
            for number, counts in enumerate(layout.counts):
                if counts == step.counts and not needs_autograd:
                    step.repeat()
                else:
                    own = {name: first_clients(tensor, len(counts)) for name, tensor in self.tensors.items()}
                    step = Step(counts, own, self._mask_generators)
                    output, backward = program.forward(step, step.compute(next_inputs))
                    backward(loss.gradient(number, step, output))
                    self.optimizer.step(step)
                if self._last_steps is not None and number + 1 in layout.steps:
                    self._last_steps[number + 1] = step, batches[number]
        self.trained_names = set(step.terms)
        return loss.means()

    def last_batch(self, client: int) -> Pair | None:
        """The one that this row last trained on. It needs `keeps_last_steps`, as `last_gradients` does."""
        if not self._last_steps:
            return None
        step, rows = self._last_steps[self.layout.steps[client]]
        return Pair(*self._model.samples._read(step.by_client(rows)[client]))

    def last_gradients(self, client: int) -> dict[str, Tensor]:
        if not self._last_steps:
            return {}
        step, _ = self._last_steps[self.layout.steps[client]]
        gradients = {name: torch.zeros_like(self.tensors[name][client]) for name in step.terms}
        for name, terms in step.terms.items():
            for left, right in terms:
                if step.stacked:
                    left, right = left[client], None if right is None else right[client]
                gradients[name].add_(left if right is None else left @ right)
        return gradients
