"""An array as the counts that a histogram's line holds."""

from collections.abc import Mapping
from typing import Any

from pbbackend.errors import BadValue
from pbbackend.tracking import _checks

_DEFAULT_BINS = 64
_MAX_BINS = 512  # W&B takes no more.
_LARGEST = 1e300  # So that no span between two values overflows.


def summarize(tag: str, value: object, bins: Any, max_bins: int | None) -> dict[str, object]:
    """`bins` is what numpy.histogram takes, or "tensorflow" for the default."""
    import numpy as np

    values = _checks.array(tag, value)
    if not values.size:
        raise BadValue(f"{tag!r}: a histogram needs values, but the shape is {values.shape}")
    if max_bins is not None and not (isinstance(max_bins, int) and max_bins > 0):
        raise BadValue(f"{tag!r}: max_bins is {max_bins!r}, but must be a whole number from 1 up")
    values = values.astype(np.float64).ravel()
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    try:
        counts, edges = _count(finite.clip(-_LARGEST, _LARGEST), bins)
    except (TypeError, ValueError, MemoryError) as error:
        raise BadValue(f"{tag!r}: cannot use bins={bins!r}: {error}") from None
    with np.errstate(all="ignore"):
        total, squares = float(finite.sum()), float(np.square(finite).sum())
    return {
        **_merged(edges, counts, min(max_bins or _MAX_BINS, _MAX_BINS)),
        "min": low,
        "max": high,
        "sum": total,
        "sum_squares": squares,
        "nan": int(np.isnan(values).sum()),
        "posinf": int(np.isposinf(values).sum()),
        "neginf": int(np.isneginf(values).sum()),
    }


def of_buckets(tag: str, limits: object, counts: object, totals: Mapping[str, object]) -> dict[str, object]:
    """`limits` are the right edges, and `totals` has "min", "max", "sum" and "sum_squares"."""
    import numpy as np

    numbers = {name: _checks.number(tag, value, what=name) for name, value in totals.items()}
    edges, sizes = _checks.array(tag, limits).astype(np.float64), _checks.array(tag, counts)
    if edges.ndim != 1 or not edges.size or edges.shape != sizes.shape:
        raise BadValue(f"{tag!r}: expected a count for each limit, not the shapes {sizes.shape} and {edges.shape}")
    if not np.isfinite(sizes).all() or (sizes != sizes.astype(np.int64)).any():
        raise BadValue(f"{tag!r}: bucket_counts must be whole numbers")
    edges = np.append(np.fmin(numbers["min"], edges[0]), edges).clip(-_LARGEST, _LARGEST)
    return _merged(edges, sizes.astype(np.int64), _MAX_BINS) | numbers | {"nan": 0, "posinf": 0, "neginf": 0}


def _merged(edges: Any, counts: Any, max_bins: int) -> dict[str, object]:
    import numpy as np

    starts = np.arange(0, len(counts), -(-len(counts) // max_bins))
    return {"edges": [*map(float, edges[starts]), float(edges[-1])], "counts": np.add.reduceat(counts, starts).tolist()}


def _count(finite: Any, bins: Any) -> tuple[Any, Any]:
    import numpy as np

    if isinstance(bins, str) and bins == "tensorflow":
        bins = _DEFAULT_BINS
    if isinstance(bins, int) and finite.size:  # numpy's own edges fail for a range too narrow to divide.
        low, high = finite.min(), finite.max()
        bins = np.linspace(low, high, (bins if high > low else min(bins, 1)) + 1)
    counts, edges = np.histogram(finite, bins)
    if not len(counts):
        raise ValueError("there must be at least one")
    return counts, edges
