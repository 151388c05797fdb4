"""A password in an address is kept for its server, and shown to nobody."""

import pytest

from pbbackend.config import Config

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
    "postgresql://host/db?password={}&user=me": "postgresql://host/db?user=me",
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
