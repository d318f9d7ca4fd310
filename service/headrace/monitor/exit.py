"""Tells the pages that are open why the service exits.

They wait on a connection for it. Polling would miss it, above all in a background tab, whose timers are slow.
"""

import json
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

# A browser opens six connections to a server, and its tabs need some of them for the status.
_MOST_LISTENERS_PER_CLIENT = 4
_KEEP_ALIVE_SECONDS = 5
_DELIVERY_SECONDS = 0.2


class ExitNotice:
    """Safe from any thread."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._listeners = Counter[str]()
        self._event: bytes | None = None

    def listen(self, client: str, write: Callable[[bytes], object]) -> None:
        """Write a stream of server-sent events, whose only event is the notice. It blocks until then.

        A client that has too many streams gets an empty one, after which a browser asks again.
        """
        with self._changed:
            if self._listeners[client] >= _MOST_LISTENERS_PER_CLIENT:
                return
            self._listeners[client] += 1
        try:
            while not (event := self._event):
                write(b":\n\n")  # A comment. It fails once the page has been closed.
                with self._changed:
                    self._changed.wait_for(lambda: self._event, _KEEP_ALIVE_SECONDS)
            write(event)
        finally:
            with self._changed:
                self._listeners -= Counter([client])
                self._changed.notify_all()

    def send(self, notice: dict[str, Any]) -> None:
        """It waits a moment for the listeners, since their threads end with the process."""
        with self._changed:
            self._event = f"data: {json.dumps(notice)}\n\n".encode()
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._listeners, _DELIVERY_SECONDS)
