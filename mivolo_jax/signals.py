"""Handling SIGTERM and SIGINT for the duration of a block."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def handle_stop_signals(on_first_signal: Callable[[int], None]) -> Iterator[None]:
    """Intercept SIGTERM and SIGINT in the `with` block, so that the caller can stop gracefully.

    After the first signal, SIGTERM is ignored and SIGINT raises `KeyboardInterrupt`. Outside the
    main thread, where Python cannot install handlers, the context manager has no effect.

    Args:
        on_first_signal: Called in the main thread with the number of the first signal.
    """
    has_received_signal = False

    def handle_signal(signal_number: int, frame: object) -> None:
        nonlocal has_received_signal
        if not has_received_signal:
            has_received_signal = True
            on_first_signal(signal_number)
        elif signal_number == signal.SIGINT:
            raise KeyboardInterrupt

    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            previous_handlers[signal_number] = signal.signal(signal_number, handle_signal)
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
