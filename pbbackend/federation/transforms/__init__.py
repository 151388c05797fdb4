"""What happens to each update on its way to the strategy. Each transform is a module here."""

from pbbackend.config import Config
from pbbackend.federation.transforms._clip import Clip
from pbbackend.federation.transforms._quantize import Quantize
from pbbackend.federation.transforms._top_k import TopK
from pbbackend.training.transform import UpdateTransform

__all__ = ["Clip", "transforms_for"]


def transforms_for(config: Config) -> list[UpdateTransform]:
    """In the order in which they apply on the client."""
    return _compression(config)


def _compression(config: Config) -> list[UpdateTransform]:
    share, bits = config.compression.share, config.compression.bits
    return [TopK(share)] if share else [Quantize(bits)] if bits else []
