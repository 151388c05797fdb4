"""What happens to each update on its way to the strategy. Each transform is a module here."""

from pbbackend.config import Config
from pbbackend.federation.transforms._clip import Clip
from pbbackend.federation.transforms._finite import RequireFinite
from pbbackend.federation.transforms._quantize import Quantize
from pbbackend.federation.transforms._top_k import TopK
from pbbackend.training.transform import UpdateTransform

__all__ = ["Clip", "transforms_for"]


def transforms_for(config: Config, clip: Clip | None) -> list[UpdateTransform]:
    """In the order in which they apply on the client. Clipping is last, since compression can lengthen an update."""
    return [RequireFinite(), *_compression(config), *([clip] if clip else [])]


def _compression(config: Config) -> list[UpdateTransform]:
    share, bits = config.compression.share, config.compression.bits
    return [TopK(share)] if share else [Quantize(bits)] if bits else []
