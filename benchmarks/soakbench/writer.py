"""A plain process that logs numbered records and tracks numbered points, until its standard input closes."""

import logging
import os
import select
import signal
import sys

import pbbackend as pb
from pbbackend.tracking import TBWriter
from soakbench.counters import CallCounter

BURST_SIGNAL = signal.SIGURG  # Harmless to a writer that is still starting.
POINT_TAG = "numbered"

_PAUSE_S = 0.05
_STEADY_RECORDS = 10
_BURST_RECORDS = 5000
_POINT_EVERY = 50
_THROUGH_LOGGING_EVERY = 100


def main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, [BURST_SIGNAL])
    records, points, tracker = CallCounter("writer"), CallCounter("points"), TBWriter()
    pb.attach(os.environ["PBBACKEND_HUB"], worker=points.name)
    logging.basicConfig(level=logging.INFO, handlers=[pb.Handler()])
    native, standard = pb.get_logger("soak").info, logging.getLogger("soak").info
    while not select.select([sys.stdin], [], [], 0)[0]:
        for _ in range(_BURST_RECORDS if signal.sigtimedwait([BURST_SIGNAL], _PAUSE_S) else _STEADY_RECORDS):
            records.log(native if records.returned % _THROUGH_LOGGING_EVERY else standard)
            if records.returned % _POINT_EVERY == 0:
                tracker.add_scalar(POINT_TAG, points.returned, points.returned)
                points.count()


if __name__ == "__main__":
    main()
