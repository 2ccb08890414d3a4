"""Stopping all hosts at the same step after SIGTERM, SIGINT or an error on one host."""

import contextlib
from collections.abc import Iterator
from concurrent import futures

from mivolo_jax.errors import UserError
from mivolo_jax.signals import handle_stop_signals
from mivolo_jax.training.distributed import collectives

_POLL_INTERVAL_SECONDS = 0.2
# In `wait_for_result`, each host sends one of these statuses, an error message, or "" when done.
_WAITING_STATUS = "waiting"
_SIGNALLED_STATUS = "signalled"


class Interrupted(Exception):
    """A signal stopped the run, and its state is saved. Repeating the call resumes it."""


class CoordinatedStop(Exception):
    """Raised on every host at the same point, so that all can save a checkpoint together.

    Attributes:
        error_message: The error that caused the stop, or "" if a signal did.
    """

    def __init__(self, error_message: str = "") -> None:
        super().__init__(error_message)
        self.error_message = error_message


class StopRequest:
    """This host's pending stop signal and error, stored until they are sent to the other hosts.

    Attributes:
        is_signalled: Whether this host has received SIGTERM or SIGINT.
        error_message: The first error that `defer_errors` caught, or "".
    """

    def __init__(self) -> None:
        self.is_signalled = False
        self.error_message = ""

    @contextlib.contextmanager
    def defer_errors(self) -> Iterator[None]:
        """Record a `UserError` or `OSError` from the block, so the run can save before failing."""
        try:
            yield
        except (UserError, OSError) as error:
            if not self.error_message:
                self.error_message = str(error).encode(errors="replace").decode()

    def raise_deferred_errors(self) -> None:
        """Raise `CoordinatedStop` if any host has recorded an error. All hosts must call this."""
        if error_messages := collectives.all_gather_strings(self.error_message):
            raise CoordinatedStop(error_messages[0])

    def wait_for_result[T](self, future: futures.Future[T]) -> T:
        """Return the result of `future` once it is done on every host. All hosts must call this.

        Raises:
            CoordinatedStop: As soon as any host has received a signal or recorded an error.
        """
        while True:
            if not (self.is_signalled or self.error_message):
                futures.wait([future], _POLL_INTERVAL_SECONDS)
            is_done = future.done()
            if is_done:
                with self.defer_errors():
                    future.result()
            if self.error_message:
                local_status = self.error_message
            elif self.is_signalled:
                local_status = _SIGNALLED_STATUS
            else:
                local_status = "" if is_done else _WAITING_STATUS
            statuses = collectives.all_gather_strings(local_status)
            error_messages = [
                status for status in statuses if status not in (_WAITING_STATUS, _SIGNALLED_STATUS)
            ]
            if error_messages:
                raise CoordinatedStop(error_messages[0])
            if _SIGNALLED_STATUS in statuses:
                raise CoordinatedStop
            if not statuses:  # every host is done
                return future.result()


@contextlib.contextmanager
def catch_signals() -> Iterator[StopRequest]:
    """Yield a `StopRequest` that records SIGTERM and SIGINT for the duration of the block.

    SIGINT after an earlier signal raises `KeyboardInterrupt`. Outside the main thread, where
    Python cannot install handlers, no signal is recorded.
    """
    stop_request = StopRequest()

    def record_signal(signal_number: int) -> None:
        stop_request.is_signalled = True

    with handle_stop_signals(record_signal):
        yield stop_request
