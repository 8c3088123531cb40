"""Ctrl-C and SIGTERM. A command gets a moment to commit its work and close its cluster, and then the process ends.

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
from typing import Any, NoReturn

_GRACE_SECONDS = 2.0
INTERRUPTED = 128 + signal.SIGINT
FAREWELL = "Interrupted. Run the command again to go on from here."
_TRACKER_REMARK = "ignore:resource_tracker"  # it says so when it frees what killed workers held
_DEFAULT_HANDLERS: dict[int, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
_received: list[int] = []


@contextmanager
def interruptible(grace: float = _GRACE_SECONDS) -> Iterator[None]:
    """On either signal, raise KeyboardInterrupt, and end the process with the block or after `grace` seconds.

    The exit status is 128 plus the signal's number. A signal that is ignored, or has another handler, is left so.
    """
    is_main = threading.current_thread() is threading.main_thread()
    ours = [number for number, handler in _DEFAULT_HANDLERS.items() if is_main and signal.getsignal(number) is handler]
    ending = threading.Lock()

    def end() -> NoReturn:
        ending.acquire()
        for worker in multiprocessing.active_children():
            worker.kill()
        os.write(2, f"{FAREWELL}\n".encode())
        os._exit(128 + _received[0])

    def interrupt(received: int, _: object) -> None:
        for number in ours:
            signal.signal(number, signal.SIG_IGN)
        _received.append(received)
        logging.disable()  # whatever is cut off halfway complains
        sys.unraisablehook = lambda _: None
        threading.Timer(grace, end).start()
        raise KeyboardInterrupt

    if ours:
        os.environ.setdefault("PYTHONWARNINGS", _TRACKER_REMARK)
    for number in ours:
        signal.signal(number, interrupt)
    try:
        yield
    finally:
        if _received:  # whichever error a library has made of it
            if ours:
                end()
            raise SystemExit(128 + _received[0])  # an enclosing block has more to close, and ends the process
        for number in ours:
            signal.signal(number, _DEFAULT_HANDLERS[number])
        if ours and os.environ.get("PYTHONWARNINGS") == _TRACKER_REMARK:
            del os.environ["PYTHONWARNINGS"]
