"""Ctrl-C. A command gets a moment to commit its work and close its cluster, and then the process ends.

A running task cannot be stopped, and closing a cluster waits for it. Stores survive a kill, so waiting is needless.
"""

import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

_GRACE_SECONDS = 2.0
INTERRUPTED = 130
FAREWELL = "Interrupted. Run the command again to go on from here."
_TRACKER_REMARK = "ignore:resource_tracker"  # it says so when it frees what killed workers held


@contextmanager
def interruptible() -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    interrupted, ending = threading.Event(), threading.Lock()

    def end() -> NoReturn:
        ending.acquire()
        for worker in multiprocessing.active_children():
            worker.kill()
        os.write(2, f"{FAREWELL}\n".encode())
        os._exit(INTERRUPTED)

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        interrupted.set()
        logging.disable()  # whatever is cut off halfway complains
        sys.unraisablehook = lambda _: None
        threading.Timer(_GRACE_SECONDS, end).start()
        raise KeyboardInterrupt

    os.environ.setdefault("PYTHONWARNINGS", _TRACKER_REMARK)
    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        if interrupted.is_set():  # whichever error a library has made of it
            end()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if os.environ.get("PYTHONWARNINGS") == _TRACKER_REMARK:
            del os.environ["PYTHONWARNINGS"]
