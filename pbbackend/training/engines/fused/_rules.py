"""Which calls of torch the fused engine knows, and the operation that each becomes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from pbbackend.training.engines.fused._operations import Dropout, Linear, Relu, Replay, Reshape
from pbbackend.training.engines.fused._program import Operation, Own, Unsupported, Value


@dataclass(frozen=True)
class Transposed:
    """A client's matrix, after `.T` or `.t()`."""

    matrix: Own


@dataclass(frozen=True, kw_only=True)
class Call:
    """One call that a model made. In `args` and `kwargs`, each tensor is replaced by what it stands for."""

    name: str  # Without underscores, and for an operator without the `r` or `i` of its other forms.
    function: Callable[..., Tensor]  # Changes no value in place.
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    tensors: Mapping[Any, Tensor]  # By what they stand for.
    result: Tensor

    def argument(self, position: int, keyword: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(keyword, default)

    @property
    def source(self) -> Value:
        """The first argument, which must have a row a sample."""
        if not isinstance(first := self.argument(0, "input"), Value):
            raise self.refusal("on something other than the batch")
        return first

    @property
    def rank(self) -> int:
        return self.tensors[self.source].ndim

    def refusal(self, how: str) -> Unsupported:
        return Unsupported(f"the model calls {self.name} {how}")

    def replay(self, how: Literal["once", "broadcast", "each"], function: Any = None) -> Replay:
        if any(isinstance(each, Transposed) for each in self.tensors):
            raise self.refusal("on a transposed parameter")
        sources = tuple(each for each in self.tensors if isinstance(each, Value | Own))
        return Replay(function or self.function, self.args, self.kwargs, sources, how)


def _of_one_value(call: Call) -> Operation:
    """A function that keeps the rows of its one tensor apart."""
    if list(call.tensors) != [call.source]:
        raise call.refusal("with a further tensor")
    return call.replay("once")


def _arithmetic(call: Call) -> Operation:
    for source, tensor in call.tensors.items():
        has_rows = tensor.ndim == call.result.ndim
        if not has_rows if isinstance(source, Value) else has_rows and len(tensor) > 1:
            raise call.refusal("on shapes that mix the samples of a batch")
    # torch gives the type of a tensor with no dimensions less weight, which it would lose in a stack.
    owns = [tensor for source, tensor in call.tensors.items() if isinstance(source, Own)]
    if any(tensor.dtype != call.result.dtype for tensor in owns):
        return call.replay("each")
    return call.replay("broadcast" if owns else "once")


def _expanded_copy(tensor: Tensor, other: Tensor) -> Tensor:
    return tensor.expand_as(other).clone()


def _expand(call: Call) -> Operation:
    """A view of a client's tensor would change in the step, while another's gradient is still to be taken from it."""
    return _arithmetic(replace(call, function=_expanded_copy) if isinstance(call.args[0], Own) else call)


def _check_dimensions(call: Call, dimensions: Any, rank: int) -> None:
    listed = dimensions if isinstance(dimensions, tuple | list) else [dimensions]
    if not listed or any(type(each) is not int or each % rank == 0 for each in listed):
        raise call.refusal("across the samples of a batch")


def _along_dimensions(call: Call) -> Operation:
    implied = 1 if call.name.endswith("softmax") and call.rank in (2, 4) else None
    dimensions = call.argument(1, "dim", call.kwargs.get("axis"))
    _check_dimensions(call, implied if dimensions is None else dimensions, call.rank)
    return _of_one_value(call)


def _transpose(call: Call) -> Operation:
    _check_dimensions(call, [call.argument(1, "dim0"), call.argument(2, "dim1")], call.rank)
    return _of_one_value(call)


def _permute(call: Call) -> Operation:
    order = call.args[1:] if len(call.args) > 2 else call.argument(1, "dims")
    _check_dimensions(call, order[1:] if isinstance(order, tuple | list) else None, call.rank)
    return _of_one_value(call)


def _join(call: Call) -> Operation:
    _check_dimensions(call, call.argument(1, "dim", call.kwargs.get("axis")), call.result.ndim)
    if not all(isinstance(each, Value) for each in call.tensors):
        raise call.refusal("on something other than the batch")
    return call.replay("once")


def _index(call: Call) -> Operation:
    index = call.args[1] if type(call.args[1]) is tuple else (call.args[1],)
    keeps_rows = index[0] == slice(None) or (index[0] is ... and sum(each is not None for each in index) <= call.rank)
    if not keeps_rows or not all(each is None or each is ... or type(each) in (int, slice) for each in index):
        raise Unsupported("the model picks samples out of a batch, or indexes with a list or a tensor")
    return _of_one_value(call)


def _pad(call: Call) -> Operation:
    if len(call.argument(1, "pad")) >= 2 * call.rank:
        raise call.refusal("across the samples of a batch")
    return _of_one_value(call)


def _reshape(call: Call) -> Operation:
    if call.result.dtype != call.tensors[call.source].dtype:
        raise call.refusal("with another dtype")
    return Reshape(call.source, tuple(call.result.shape[1:]))


def drops_values(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    """For the arguments of a dropout function."""
    given = {**dict(zip(("input", "p", "train"), args, strict=False)), **kwargs}
    return bool(given.get("p", 0.5) and given.get("training", given.get("train", True)))


def _dropout(call: Call) -> Operation:
    source, share = call.tensors[call.source], call.argument(1, "p", 0.5)
    if not drops_values(call.args, call.kwargs):
        return _reshape(call)
    rank = {"dropout": source.ndim, "dropout1d": 3, "dropout2d": 4, "dropout3d": 5}[call.name]
    if not 0 < share < 1 or source.ndim != rank or (call.name == "dropout" and not source.is_contiguous()):
        raise call.refusal("in an unusual way")
    shape = source.shape[1:] if call.name == "dropout" else (source.shape[1], *[1] * (rank - 2))
    return Dropout(call.source, share, tuple(shape))


def _linear(call: Call) -> Operation:
    weight, bias = call.argument(1, "weight", call.kwargs.get("other")), call.argument(2, "bias")
    if call.rank < 2 or isinstance(weight, Value) or isinstance(bias, Value):
        raise call.refusal("on two parts of a batch")
    if call.tensors[weight].ndim != 2 or (bias is not None and call.tensors[bias].ndim != 1):
        raise call.refusal("with something other than a matrix")
    matrix = weight.matrix if isinstance(weight, Transposed) else weight
    if isinstance(matrix, Own) and (bias is None or isinstance(bias, Own)):
        return Linear(
            call.source, matrix, bias, is_transposed=isinstance(weight, Transposed) == (call.name == "linear")
        )
    return call.replay("each" if any(isinstance(each, Own) for each in call.tensors) else "once")


def _layer(call: Call) -> Operation:
    """Called for one client at a time, it may also mix that client's samples."""
    return call.replay("each")


def _convolve_channels_last(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """In this layout, convolutions and the pooling after them need not reorder their values."""
    return functional.conv2d(input, weight.to(memory_format=torch.channels_last), *args, **kwargs)


def _convolve(call: Call) -> Operation:
    return call.replay("each", _convolve_channels_last if call.rank == 4 else None)


def _batch_norm(call: Call) -> Operation:
    statistics = call.argument(1, "running_mean"), call.argument(2, "running_var")
    is_training = call.argument(5, "training")
    if call.function is not functional.batch_norm or (
        is_training and not all(each is None or isinstance(each, Own) for each in statistics)
    ):
        raise call.refusal("on statistics that are not the model's own buffers")
    return _layer(call)


def _embedding(call: Call) -> Operation:
    if call.function is not functional.embedding or call.argument(3, "max_norm") or call.argument(6, "sparse"):
        raise call.refusal("with max_norm or sparse")
    return _layer(call)


def _relu(call: Call) -> Operation:
    return Relu(call.source)


def _named(rule: Callable[[Call], Operation], names: str) -> Iterator[tuple[str, Callable[[Call], Operation]]]:
    return ((name, rule) for name in names.split())


_POOLS = " ".join(
    f"{fit}{kind}_pool{rank}d" for fit in ("", "adaptive_") for kind in ("max", "avg") for rank in (1, 2, 3)
)

RULES: Mapping[str, Callable[[Call], Operation]] = dict(
    [
        *_named(_linear, "linear matmul mm"),
        *_named(_relu, "relu"),
        *_named(_reshape, "view view_as reshape reshape_as flatten unflatten squeeze unsqueeze"),
        *_named(_dropout, "dropout dropout1d dropout2d dropout3d"),
        *_named(_arithmetic, "add sub mul div truediv maximum minimum"),
        *_named(_expand, "expand_as"),
        *_named(_of_one_value, "leaky_relu elu selu celu gelu silu mish relu6 hardtanh hardswish hardsigmoid softplus"),
        *_named(_of_one_value, "tanh sigmoid log_sigmoid abs neg exp log log1p sqrt square pow sin cos clamp clip"),
        *_named(_of_one_value, "softsign tanhshrink hardshrink softshrink threshold rsqrt erf interpolate"),
        *_named(_of_one_value, "contiguous clone detach float double long int to type"),
        *_named(_of_one_value, _POOLS),
        *_named(_along_dimensions, "softmax log_softmax mean sum std var amax amin logsumexp cumsum normalize"),
        *_named(_transpose, "transpose"),
        *_named(_permute, "permute"),
        *_named(_join, "cat concat stack"),
        *_named(_index, "getitem"),
        *_named(_pad, "pad"),
        *_named(_layer, "conv1d conv3d conv_transpose1d conv_transpose2d layer_norm rms_norm group_norm prelu"),
        *_named(_convolve, "conv2d"),
        *_named(_batch_norm, "batch_norm"),
        *_named(_embedding, "embedding"),
    ]
)
