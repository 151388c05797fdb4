"""What dynamic batching and sequence batching read from a config in the same way."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from pbbackend.errors import ConfigError
from pbbackend.pool.batcher import Batcher
from pbbackend.serving._messages import InferRequest
from pbbackend.serving._signature import ANY, Signature
from pbbackend.serving.scheduler.job import Job


def make_batcher(section: Mapping[str, Any], signature: Signature) -> Batcher[Job]:
    """`section` is a config's `dynamic_batching`, or the `oldest` of its `sequence_batching`."""
    max_size = max(signature.max_batch_size, 1)
    preferred = section.get("preferred_batch_size", ())
    for size in preferred:
        if not 1 <= size <= max_size:
            raise ConfigError(f"preferred_batch_size has {size}, but each must be from 1 to max_batch_size, {max_size}")
    max_wait_s = section.get("max_queue_delay_microseconds", 0) / 1e6
    return Batcher(max_size=max_size, preferred_sizes=preferred, max_wait_s=max_wait_s)


def batch_key(signature: Signature) -> Callable[[InferRequest], Hashable]:
    """Requests share a batch only if they have the same inputs, with the same shapes unless those may be ragged."""
    specs = signature.inputs
    varying = {name for name, spec in specs.items() if ANY in spec.shape[1:] and not spec.is_ragged}
    if signature.max_batch_size < 2 or not (varying or any(spec.is_optional for spec in specs.values())):
        return lambda request: None
    return lambda request: frozenset(
        (tensor.name, *(tensor.shape[1:] if tensor.name in varying else ())) for tensor in request.inputs
    )
