"""checkpoints/privacy-key.json: the secret from which a private run draws its clients and its noise."""

import json
import zlib
from pathlib import Path

from pbbackend._runfolder import names
from pbbackend._runfolder.formats import FORMAT, check_checksum, parsing, read_json, writing
from pbbackend._util.whole_files import replacing


def write_key(folder: Path, key: bytes) -> None:
    """Only its owner can read the file."""
    path = folder / names.PRIVACY_KEY
    with writing(path), replacing(path, durable=True) as partial:
        partial.touch(mode=0o600)
        partial.write_text(json.dumps({"format": FORMAT, "key": key.hex(), "crc32": zlib.crc32(key)}) + "\n")


def read_key(folder: Path) -> bytes:
    path = folder / names.PRIVACY_KEY
    with parsing(path):
        stored = read_json(path)
        key = bytes.fromhex(stored["key"])
        check_checksum(path, found=zlib.crc32(key), expected=stored["crc32"])
    return key
