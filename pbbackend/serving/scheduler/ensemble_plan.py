"""An ensemble's steps, checked against the models that they name."""

import graphlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from pbbackend.errors import ConfigError
from pbbackend.serving._errors import RequestError
from pbbackend.serving._messages import InferRequest, Reply
from pbbackend.serving._signature import ANY, Signature, TensorSpec
from pbbackend.serving.scheduler.job import Job


class StepModel(Protocol):
    signature: Signature
    is_decoupled: bool
    labels: dict[str, list[str]]
    capacity: int

    def submit(self, request: InferRequest, reply: Reply) -> Job: ...

    async def why_unready(self) -> str | None: ...


FindModel = Callable[[str, str | None], StepModel]


@dataclass(frozen=True, eq=False)
class Step:
    """The maps go from the model's names for its tensors to the ensemble's."""

    model_name: str
    model_version: str | None
    input_map: Mapping[str, str]
    output_map: Mapping[str, str]


def read_steps(config: Mapping[str, Any]) -> list[Step]:
    steps = []
    for entry in config["ensemble_scheduling"]["step"]:
        version = None if entry["model_version"] == -1 else str(entry["model_version"])
        steps.append(Step(entry["model_name"], version, entry["input_map"], entry["output_map"]))
    return steps


class Plan:
    """Raises ConfigError if the steps cannot be joined as the config says."""

    def __init__(self, config: Mapping[str, Any], signature: Signature, find: FindModel) -> None:
        self.steps = read_steps(config)
        self.is_decoupled = False
        self.labels: dict[str, list[str]] = {}
        self._makers: dict[str, Step] = {}
        self._specs: dict[str, tuple[str, TensorSpec]] = {}  # For each tensor, where it was first seen and as what.
        for specs in signature.inputs, signature.outputs:
            for name, spec in specs.items():
                self._join(name, "the ensemble", spec)
        for step in self.steps:
            try:
                model = find(step.model_name, step.model_version)
            except RequestError as error:
                raise ConfigError(f"a step cannot run: {error}") from None
            self._add(step, model, signature)
        taken = {name for step in self.steps for name in step.input_map.values()}
        for name in sorted(taken - signature.inputs.keys()) + list(signature.outputs):
            if name not in self._makers:
                raise ConfigError(f"no step gives the tensor {name!r}")
        if unused := [name for name in signature.inputs if name not in taken]:
            raise ConfigError(f"no step takes the input {unused[0]!r}")
        try:
            graphlib.TopologicalSorter({step: self._before(step) for step in self.steps}).prepare()
        except graphlib.CycleError as error:
            raise ConfigError(
                f"its steps form a loop: {', '.join(step.model_name for step in error.args[1])}"
            ) from None

    def _add(self, step: Step, model: StepModel, signature: Signature) -> None:
        title, theirs = f"model {step.model_name!r}", model.signature
        if 0 < theirs.max_batch_size < signature.max_batch_size:
            raise ConfigError(
                f"max_batch_size is {signature.max_batch_size}, but {title} takes {theirs.max_batch_size}"
            )
        for kind, mapping, specs in (
            ("input", step.input_map, theirs.inputs),
            ("output", step.output_map, theirs.outputs),
        ):
            if not mapping:
                raise ConfigError(f"the step of {title} has no {kind}_map")
            for own_name, name in mapping.items():
                if own_name not in specs:
                    raise ConfigError(f"{title} has no {kind} {own_name!r}")
                self._join(name, title, specs[own_name])
        for own_name, spec in theirs.inputs.items():
            if not spec.is_optional and own_name not in step.input_map:
                raise ConfigError(f"the input_map of {title} lacks its input {own_name!r}")
        for own_name, name in step.output_map.items():
            if name in self._makers or name in signature.inputs:
                raise ConfigError(f"the tensor {name!r} has more than one source")
            self._makers[name] = step
            if own_name in model.labels and name in signature.outputs:
                self.labels[name] = model.labels[own_name]
        self.is_decoupled |= model.is_decoupled

    def _join(self, name: str, title: str, spec: TensorSpec) -> None:
        first_title, first = self._specs.setdefault(name, (title, spec))
        pairs = (first.shape, spec.shape), (first.dims, spec.dims)
        if first.datatype != spec.datatype or not any(_can_match(*pair) for pair in pairs):
            raise ConfigError(
                f"the tensor {name!r} is {first.datatype} {first.shape} in {first_title}, "
                f"but {spec.datatype} {spec.shape} in {title}"
            )

    def _before(self, step: Step) -> list[Step]:
        return [self._makers[name] for name in step.input_map.values() if name in self._makers]

    def steps_for(self, outputs: Collection[str]) -> list[Step]:
        """Leaves out the steps that lead only to outputs which were not asked for."""
        needed = [self._makers[name] for name in outputs]
        for step in needed:
            needed += [earlier for earlier in self._before(step) if earlier not in needed]
        return [step for step in self.steps if step in needed]


def _can_match(one: list[int], other: list[int]) -> bool:
    return len(one) == len(other) and all(a == b or ANY in (a, b) for a, b in zip(one, other, strict=True))
