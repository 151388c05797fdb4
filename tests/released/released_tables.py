"""Data that the first release read otherwise than a new run does, or by a way of its own.

python released_tables.py     with that release installed: prints released_tables.json
"""

import dataclasses
import hashlib
import json
import random
import tempfile
from pathlib import Path

import numpy as np


def table(header, row, rows=300):
    rng = random.Random(0)
    return "\n".join([header, *(row(at, rng) for at in range(rows))]) + "\n"


def fraction(rng):
    return f"{rng.random() * 1000 - 300:.11f}"


def german(at, rng):
    return f"{rng.random() * 9000:_.2f};{at % 7},5;{['grün', 'Weiß'][at % 2]}".replace(".", ",").replace("_", ".")


def pixels(at, rng):
    return ",".join(str(int(rng.random() * 17) + (at == 8) * 99) for _ in range(64)) + f",{at % 3}"


CHOSEN = {"label": "y", "client": 2, "ignore": [4]}
# The content, the keys of `data`, and the loss.
TABLES = {
    "fractions": (table("a,b,label", lambda at, rng: f"{fraction(rng)},{fraction(rng)},{at % 3}", 9000), {}, None),
    "one feature": (table("a,y", lambda at, rng: f"{fraction(rng)},{fraction(rng)}", 11000), {}, "mse"),
    "ids": (table("CustomerId,t,on,label", lambda at, _: f"{at * 7},{at},{at % 3 > 0},{at // 150}"), {}, None),
    "named pixels": (table(",".join(f"q{at}" for at in range(65)), pixels, 40), {}, None),
    "totals": (table("a,b,c", lambda at, _: f"{at % 5},{at % 3},{at % 2}") + "600,300,150\n", {}, None),
    "target not last": (table("target,a,b", lambda at, _: f"{at % 2},{at % 5},{at % 3}"), {}, None),
    "labels like gaps": (table("a,label", lambda at, _: f"{at % 5},{['NA', 'yes', '?'][at % 3]}"), {}, None),
    "clients": (table(",client,a,y", lambda at, _: f"{at},{at % 12}.0,{at % 7},{at % 2 * 2 - 1}"), {}, None),
    "chosen": (table("y,site,x,note", lambda at, _: f"{at % 2},0{at % 11},{at % 7},n{at}"), CHOSEN, None),
    "german": (table("Bericht;;\n;;\nMaß;Höhe;Farbe", german), {"encoding": "cp1252"}, None),
    "arrays.npz": (None, {}, "mse"),
}


def pairs():
    return [(np.uint8([at, at % 7]), at % 2) for at in range(50)]


def digest(data):
    arrays = data.train_x, data.train_y, data.test_x, data.test_y, data.owners, data.x_scaling, data.y_scaling
    content = [None if each is None else (np.shape(each), np.asarray(each).tobytes()) for each in arrays]
    names = data.scale, data.classes, data.class_names, data.feature_names, data.owner_names
    assert getattr(data, "columns", None) is None  # They would be in the model's file, and so change its hash.
    return hashlib.sha256(repr((content, names)).encode()).hexdigest()[:16]


def passed_in_python(folder):
    from pbbackend.data import load

    x, y = np.arange(200.0).reshape(100, 2), np.arange(100) % 2
    np.savez(folder / "more.npz", x=x, y=y, test_images=x[:9], test_labels=y[:9], x_val=x[:5])
    (folder / "pixels").write_text(table(",".join(f"pixel{at}" for at in range(64)) + ",label", pixels, 40))
    return {
        "arrays of other names": folder / "more.npz",
        "loaded bytes": load(pairs),
        "loaded bytes with a scale": dataclasses.replace(load(pairs), scale=49.0),
        "loaded table": load(folder / "fractions"),
        "loaded pixels": load(folder / "pixels", test_share=0.8),
    }


def digests(folder, load_for, *, has_encoding):
    from pbbackend.config import Config

    found = {}
    for name, (text, keys, loss) in TABLES.items():
        if text is None:
            np.savez(folder / name, x=np.arange(19200).reshape(100, 8, 8, 3) % 256, y=np.arange(100.0) % 2)
        else:
            (folder / name).write_text(text, keys.get("encoding", "utf-8"))
        keys = {key: value for key, value in keys.items() if has_encoding or key != "encoding"}
        config = {"data": {"source": str(folder / name), **keys}, "train": {"loss": loss or "cross_entropy"}}
        found[name] = digest(load_for(Config.from_dict(config)))
    found |= {name: digest(load_for(Config(), given)) for name, given in passed_in_python(folder).items()}
    return found | {"code with a label": digest(load_for(Config.from_dict({"data": {"label": "y"}}), pairs))}


if __name__ == "__main__":
    from pbbackend.data._sources import load_for

    with tempfile.TemporaryDirectory() as temporary:
        print(json.dumps(digests(Path(temporary), load_for, has_encoding=False), indent=2))
