"""One model that serves client after client, with nothing left over from the last.

Building or deep-copying a model for each task costs as much as a short task, and a copy breaks closures over `self`.
"""

import contextlib
import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pbbackend.ipc import Arena
from pbbackend.training import _extra_state
from pbbackend.training._devices import CPU
from pbbackend.training._frozen import PrivateView
from pbbackend.training._snapshot import Snapshot, same_bits
from pbbackend.training._sorting import tensors_of
from pbbackend.training.exchange import Exchange, Initial, Role, Weights
from pbbackend.training.task import Rejected


class ReusableModel:
    """`beside` is what else clients use in turn, such as a loss object. It is reset with the model."""

    def __init__(
        self,
        model: nn.Module,
        *,
        local: Sequence[str] = (),
        unfrozen: Sequence[str] = (),
        beside: Iterable[object] = (),
        device: torch.device = CPU,
    ) -> None:
        self._device = device
        self._model, self._local, self._unfrozen = model, local, unfrozen
        self.exchange = Exchange.of(model, local=local, unfrozen=unfrozen)
        saved, hidden = tensors_of(model)
        self.tensors: dict[str, Any] = saved | hidden
        self._owners = _extra_state.owners(model)
        managed = (self.exchange.entries.keys() | self.exchange.staying.keys()) - self.exchange.extra_states.keys()
        roots = [*model.modules(), *self.tensors.values(), *beside]  # A scripted model's attributes show neither.
        self._snapshot = Snapshot(roots, managed=[self.tensors[name] for name in managed])
        self._initial: Arena | None = None
        self._view: PrivateView | None = None

    def publish(self, slot: Arena, try_forward: Callable[[nn.Module], object]) -> Weights:
        """Puts the Initial into the slot, and returns its weights.

        A frozen parameter that changes in `try_forward`, such as a moving average, is made to travel.
        """
        initial = self._put(slot, [])
        if self.exchange.frozen_names:
            with contextlib.suppress(Exception), torch.no_grad():  # Scoring and training report their own failures.
                try_forward(self.reset_to(initial.weights).train())
            found = tensors_of(self._model)[0]
            names = [name for name in self.exchange.frozen_names if name in found]
            changed = [name for name in names if not same_bits(found[name], initial.fixed[name])]
            self.reset_to(initial.weights)
            for name, values in initial.fixed.items():
                if not same_bits(self.tensors[name], values):
                    self.tensors[name].data.copy_(values)
            if changed:
                self._thaw(changed)
                initial = self._put(slot, changed)
        return initial.weights

    def find_changing_buffers(self, weights: Weights, try_forward: Callable[[nn.Module], object]) -> None:
        """Notes in the Exchange those that `try_forward` changes, running statistics, and those named as unfrozen."""
        buffers = {name: entry for name, entry in self.exchange.untied() if entry.role is Role.BUFFER}
        model, changing = self.reset_to(weights).train(), set(self._unfrozen)
        for path, module in model.named_modules():  # The trial may skip a layer.
            if module.training and getattr(module, "track_running_stats", False):
                changing |= {f"{path}.running_{name}".removeprefix(".") for name in ("mean", "var")}
        with contextlib.suppress(Exception), torch.no_grad():  # Scoring and training report their own failures.
            try_forward(model)
            self.exchange.gather(model.state_dict(), after := self.exchange.empty())
            changing |= {
                name for name, each in buffers.items() if not torch.equal(each.view(after), each.view(weights))
            }
        self.exchange.changing_buffers[:] = [name for name in buffers if name in changing]

    def _put(self, slot: Arena, thawed: list[str]) -> Initial:
        fixed = {name: self.tensors[name].detach() for name in self.exchange.fixed_names}
        slot.reserve(Initial(self.exchange.empty(), fixed, thawed))
        initial = Initial.from_message(slot.view())
        self.exchange.gather(self.tensors, initial.weights)
        for name, values in fixed.items():
            initial.fixed[name].copy_(values)
        return initial

    def _thaw(self, names: Sequence[str]) -> None:
        self.exchange = Exchange.of(self._model, local=self._local, unfrozen=[*self._unfrozen, *names])

    def attach(self, initial: Arena) -> None:
        """From now on, the tensors that do not travel are those of the published Initial, and not this process's."""
        if self._initial is None and self.exchange.fixed_names:
            self._initial = initial
            if thawed := Initial.from_message(initial.view()).thawed:
                self._snapshot.restore()
                self._thaw(thawed)

    def reset_to(self, weights: Weights, local: Mapping[str, Any] | None = None) -> nn.Module:
        """The model as it was built, down to its attributes, hooks and mode, but with these weights.

        `local` is what `local_values` returned for this client, if it has trained before.
        """
        self._snapshot.restore()
        if self._initial is not None:
            self._reset_fixed(self._initial, local or {})
        self.exchange.scatter(weights.to(self._device), self.tensors)
        for name in self.exchange.extra_states:
            state = copy.deepcopy(local[name]) if local and name in local else self.exchange.extra_state(name, weights)
            _extra_state.load(self._owners[name], state)
        return self._model

    def _reset_fixed(self, initial: Arena, local: Mapping[str, Any]) -> None:
        if (view := self._view) is None:
            view = self._view = PrivateView(initial, self._device)
            is_new = True
        elif is_new := view.may_be_written():
            view.renew()
        for name in self.exchange.fixed_names:
            tensor, values = self.tensors[name], view.tensors[name]
            # Other strides would choose other kernels, and so give other bits.
            if self.exchange.staying[name].is_local or not tensor.is_cpu or tensor.stride() != values.stride():
                tensor.data.copy_(local.get(name, view.originals[name]), non_blocking=not tensor.is_cpu)
            elif is_new:
                self._snapshot.move(tensor, values)

    def local_values(self, reported: Mapping[str, Any], trained: object) -> dict[str, Any]:
        """What stays with the client, from its report or else from its model, which need not be this one.

        Raises Rejected if that cannot be used, or if a frozen parameter has changed.
        """
        if not (staying := self.exchange.staying):
            return {}
        found = dict(reported)
        if not found.keys() >= staying.keys():
            saved, hidden = tensors_of(trained if isinstance(trained, nn.Module) else self._model)
            found = self.tensors | hidden | saved | found
        self.check_frozen(found)
        local = {name: found[name] for name in self.exchange.local_names}
        for name in (name for name in local if name not in self.exchange.extra_states):
            tensor, built = local[name], self.tensors[name]
            if not isinstance(tensor, Tensor) or tensor.shape != staying[name].shape:
                raise Rejected(f"its {name} is not a tensor of the model's shape, {staying[name].shape}")
            tensor = tensor.cpu()
            if tensor.isnan().any() or (isinstance(built, nn.Parameter) and tensor.isinf().any()):
                raise Rejected(f"its {name} holds {'NaN' if tensor.isnan().any() else 'an infinity'}")
            local[name] = tensor.detach().to(getattr(torch, staying[name].dtype))
        return local

    def check_frozen(self, found: Mapping[str, Any] | None = None) -> None:
        """Raises Rejected if one has changed, among those tensors or else the model's own."""
        frozen = {name: (found or self.tensors)[name] for name in self.exchange.frozen_names}
        for name in self._view.changed(frozen) if self._view and frozen else ():
            key = "model.unfrozen" if self.exchange.staying[name].is_saved else "model.local"
            raise Rejected(f"it changed {name}, which is frozen in the model as built: to train it, add it to {key}")

    def has_changed_attributes(self) -> bool:
        return self._snapshot.has_changed()

    def drop_gradients(self) -> None:
        self._snapshot.drop_gradients()
