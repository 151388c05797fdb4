"""A password in an address is kept for its server, and shown to nobody."""

import json
import traceback
from functools import partial
from pathlib import Path

import pytest
from pydantic import ValidationError

from pbbackend._util.addresses import hide_in_text
from pbbackend.config import Config
from pbbackend.errors import ConfigError

PASSWORDS = [
    "zq7-jx9",
    "zq7@jx9",
    "zq7/jx9",
    "zq7#?jx9",
    "zq7:%2Fjx9",
    "zq7 = jx9",
    "zq7'\"\\jx9",
    "zq7é@ /jx9",
    "zq7" * 40,
]
PLACES = {
    "https://me:{}@host:5000/path": "https://me@host:5000/path",
    "HTTP://me@example.org:{}@[::1]:5000": "HTTP://me@example.org@[::1]:5000",
    "postgresql+psycopg2://me:{}@host/db": "postgresql+psycopg2://me@host/db",
    "mysql://:{}@host/db": "mysql://@host/db",
    "postgresql://host:5432/db?password={}&user=me": "postgresql://host:5432/db?user=me",
    "me:{}@host:5000": "me@host:5000",
}


@pytest.mark.parametrize("password", PASSWORDS)
def test_without_secrets_takes_out_the_password_alone(password):
    for place, expected in PLACES.items():
        config = Config.from_dict({"tracking": {"mlflow": place.format(password)}})
        assert config.without_secrets() == Config.from_dict({"tracking": {"mlflow": expected}})
        assert config.to_dict()["tracking"]["mlflow"] == place.format(password)


@pytest.mark.parametrize(
    "address",
    [
        "https://hub:8443/user/me@example.org/proxy",
        "http://me@host:5000",
        "http://[::1]:5000/a@b",
        "sqlite:////data/a:b@c.db",
        "file:/home/me@example.org/mlruns",
        "runs/a:b@c",
        "databricks://profile:prefix",
    ],
)
def test_an_address_with_no_password_is_unchanged(address):
    config = Config.from_dict({"tracking": {"mlflow": address}})
    assert config.without_secrets() == config


def test_addresses_in_args_lose_their_passwords_unless_they_are_kept():
    args = {"stores": [{"uri": "s3://me:zq7@host/a"}], "note": "at 12:30 @home"}
    config = Config.from_dict({"model": {"name": "package.module:Net", "args": args}})
    assert config.without_secrets().model.args == args | {"stores": [{"uri": "s3://me@host/a"}]}
    assert config.without_secrets(keep_args=True) == config


def assert_hidden(text):
    assert "zq7" not in text
    assert "jx9" not in text


@pytest.mark.parametrize("password", PASSWORDS)
def test_a_config_does_not_show_a_password(password):
    for address in (place.format(password) for place in PLACES if "://" in place):
        config = Config.from_dict({"tracking": {"mlflow": address}, "model": {"args": {"store": address}}})
        assert_hidden(f"{config!r} {config} {config.tracking} {config.model.args}")


@pytest.mark.parametrize("password", PASSWORDS)
def test_no_error_shows_a_password(password):
    address = f"postgresql://me:{password}@host/db"
    keys = "tracking.mlfow=", "tracking=", "seed=", "tracking.mlflow:", "", "data.source=", "model.name=", "log.level="
    overrides = [*(key + address for key in keys), f"runtime.address=me:{password}@host:6379"]
    files = f"mlflow = {address}", f"tracking = {json.dumps(address)}", f'{{"tracking": {json.dumps(address)},}}'
    for number, text in enumerate(files):
        Path(f"{number}.conf").write_text(text, "utf-8")
    attempts = [
        *(partial(Config.from_dict, {}, [override]) for override in overrides),
        *(partial(Config.load, f"{number}.conf") for number in range(len(files))),
        partial(Config.from_dict, {"tracking": {"mlflow": [address]}}),
        partial(Config.from_dict, {}, f"tracking.mlflow={address}"),
        partial(Config, tracking={"mlfow": address}),
    ]
    for attempt in attempts:
        with pytest.raises((ConfigError, ValidationError)) as raised:
            attempt()
        assert_hidden("".join(traceback.format_exception(raised.value)))


@pytest.mark.parametrize("password", PASSWORDS)
def test_a_message_keeps_all_but_the_password(password):
    text = "no answer from {} for acc@1\nnor from http://host:80 for me@example.org"
    assert hide_in_text(text.format(f"https://me:{password}@host/a")) == text.format("https://me:***@host/a")
