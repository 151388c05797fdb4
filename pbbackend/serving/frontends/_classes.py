"""The classification extension: an output's best classes, in place of its scores."""

from collections.abc import Mapping, Sequence

import numpy as np

from pbbackend.serving._errors import RequestError, brief
from pbbackend.serving._messages import InferResponse, Tensor
from pbbackend.serving._models import Model
from pbbackend.serving._tensors import DTYPES, join_strings


def check_classes(model: Model, counts: Mapping[str, int]) -> None:
    """`counts` says how many classes the client wants of which outputs."""
    for name, count in counts.items():
        if count < 0:
            raise RequestError(f"output {brief(name)} asks for {count} classes, but that must be from 0 up")
        spec = model.signature.outputs.get(name)
        if spec is not None and spec.datatype in ("BYTES", "BOOL"):
            raise RequestError(f"output {name!r} is {spec.datatype}, but classification needs numbers")


def with_classes(response: InferResponse, model: Model, counts: Mapping[str, int]) -> InferResponse:
    is_batched = model.signature.max_batch_size > 0
    outputs = [
        _best(tensor, counts[tensor.name], model.labels.get(tensor.name, ()), is_batched)
        if tensor.name in counts
        else tensor
        for tensor in response.outputs
    ]
    return InferResponse(outputs, response.parameters)


def _best(tensor: Tensor, count: int, labels: Sequence[str], is_batched: bool) -> Tensor:
    """Each class is "score:index", and then ":label" if it has one. Of equal scores, the lower index comes first."""
    batch = tensor.shape[:1] if is_batched else []
    scores = np.frombuffer(tensor.data, DTYPES[tensor.datatype])
    count = min(count, scores.size // max([1, *batch]))
    is_whole = scores.dtype.kind in "iu"
    classes = []
    for row in scores.reshape(*batch or [1], -1) if count else ():
        # Inverting the bits reverses the order of whole numbers, where negating could overflow.
        for index in np.argsort(~row if is_whole else -row.astype(np.float64), kind="stable")[:count].tolist():
            score = str(row[index]) if is_whole else f"{float(row[index]):f}"
            classes.append(f"{score}:{index}:{labels[index]}" if index < len(labels) else f"{score}:{index}")
    return Tensor(tensor.name, "BYTES", [*batch, count], join_strings(classes))
