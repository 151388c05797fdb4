"""Two uvicorn workers with a pool each, and one log for them, their stubs, gunicorn and uvicorn.

pip install gunicorn uvicorn-worker starlette
cd examples/serving/gunicorn_uvicorn
gunicorn app:app
"""

bind = "127.0.0.1:8000"
workers = 2
worker_class = "uvicorn_worker.UvicornWorker"

hub = {"name": "web", "sinks": [{"class": "pbbackend.JsonSink", "path": "app.jsonl"}]}
to_hub = {"level": "INFO", "handlers": ["hub"], "propagate": False}
logconfig_dict = {
    "handlers": {"hub": {"class": "pbbackend.Handler", "hub": hub, "install": True}},
    "root": {"level": "INFO", "handlers": ["hub"]},
    "loggers": {"gunicorn.error": to_hub, "gunicorn.access": to_hub},
}
