"""Putting off Ctrl-C until the step is over."""

import os
import signal
import threading
from typing import Any, Self


class HeldSignals:
    """While active, a first SIGINT or SIGTERM only becomes `pending`. A second one acts at once."""

    def __init__(self) -> None:
        self.pending: int | None = None
        self._handlers: dict[int, Any] = {}
        self._process = os.getpid()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other thread gets signals
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._handlers[number] = signal.signal(number, self._hold)
        return self

    def __exit__(self, *_: object) -> None:
        """Put the handlers back, and let the pending signal act."""
        self._let_go()
        number, self.pending = self.pending, None
        if number is not None:
            signal.raise_signal(number)

    def deliver(self) -> None:
        """Let the pending signal act now, and hold the next one if its handler lets the program go on."""
        self.__exit__()
        self.__enter__()

    def _hold(self, number: int, _: object) -> None:
        self.pending = number
        self._let_go()
        if os.getpid() != self._process:  # a forked worker inherits this handler, and has no step to finish
            self.__exit__()

    def _let_go(self) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())
