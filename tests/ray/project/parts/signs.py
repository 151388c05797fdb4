import os
import signal
import time
from pathlib import Path

import pbbackend as pb

log = pb.get_logger("app")


def is_first_to(path):
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def follow_signs(round):
    """Files in the folder SIGNS tell a client to kill its stub, or to wait in a round."""
    signs, machine = Path(os.environ["SIGNS"]), os.environ["MACHINE"]
    (signs / f"worked-{machine}").touch()
    if round == 3 and (signs / "die").exists() and is_first_to(signs / "died"):
        os.kill(os.getpid(), signal.SIGKILL)
    while any((signs / f"hold-{round}-{who}").exists() for who in ("all", machine)):
        if is_first_to(signs / f"held-{round}-{machine}"):
            log.info("held")
        time.sleep(0.02)
