"""Serving: a model that is still in training, and a repository of Triton-style models over HTTP and gRPC."""

from typing import TYPE_CHECKING, Any

from pbbackend.serving._versions import load_version

if TYPE_CHECKING:
    from pbbackend.serving._live import LiveModel
    from pbbackend.serving._server import ModelServer

__all__ = ["LiveModel", "ModelServer", "load_version"]

_SERVE_EXTRA = (
    "google.protobuf",
    "grpc",
    "httptools",
    "ml_dtypes",
    "msgspec",
    "packaging",
    "prometheus_client",
    "tritonclient.grpc",
    "uvloop",
)


def __getattr__(name: str) -> Any:
    # LiveModel imports torch and ModelServer the `serve` extra. A stub imports this package, and needs neither.
    if name == "LiveModel":
        from pbbackend.serving._live import LiveModel

        return LiveModel
    if name == "ModelServer":
        from pbbackend._util.extras import require

        for module in _SERVE_EXTRA:
            require(module, extra="serve")
        from pbbackend.serving._server import ModelServer

        return ModelServer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
