"""The outcome of processing an input (a result or a failure), and the reporting of failures."""

import logging
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mivolo_jax.errors import UserError
from mivolo_jax.inference.io.inputs import Input, InputFailure
from mivolo_jax.inference.results import Result

log = logging.getLogger(__name__)

_MAX_LISTED_FAILURES = 10


class InputResult(NamedTuple):
    """The `result` for an image or a video frame, with the `input` that it was computed from."""

    input: Input
    result: Result


Outcome = InputResult | InputFailure


def unwrap_results(outcomes: Iterable[Outcome], allow_unreadable: bool) -> Iterator[Result]:
    """Yield the results in `outcomes`, and report the failures to a Python caller.

    Args:
        outcomes: The output of `predict_inputs`.
        allow_unreadable: Whether to log each failure as a warning instead of raising an error.

    Raises:
        UserError: After the last result, if an input failed and `allow_unreadable` is False.
    """
    messages: list[str] = []
    unlisted_count = 0
    for outcome in outcomes:
        if isinstance(outcome, InputResult):
            yield outcome.result
        elif allow_unreadable:
            log.warning("%s", outcome.message)
        elif len(messages) < _MAX_LISTED_FAILURES:
            messages.append(outcome.message)
        else:
            unlisted_count += 1
        del outcome  # Release a large image before the next one is decoded.
    if unlisted_count:
        messages.append(f"{unlisted_count:,} more inputs failed.")
    if messages:
        raise UserError(f"{' '.join(messages)} To skip such inputs, pass allow_unreadable=True.")


class FailureLog:
    """Logs and counts the failed inputs of a command, which continues with the other inputs.

    Attributes:
        failure_count: The number of failures so far.
    """

    def __init__(self) -> None:
        self.failure_count = 0

    def add_failure(self, failure: InputFailure) -> None:
        """Log `failure` as an error, and count it."""
        log.error("%s", failure.message)
        self.failure_count += 1

    def filter_results(self, outcomes: Iterable[Outcome]) -> Iterator[InputResult]:
        """Yield the results in `outcomes`, and pass the failures to `add_failure`."""
        for outcome in outcomes:
            if isinstance(outcome, InputResult):
                yield outcome
            else:
                self.add_failure(outcome)
            del outcome  # Release a large image before the next one is decoded.

    def raise_if_failed(self, input_count: int, hint: str = "") -> None:
        """Raise a `UserError`, ending in `hint`, if any of `input_count` inputs failed."""
        if not self.failure_count:
            return
        message = f"{self.failure_count:,} of {input_count:,} inputs failed, as listed above."
        if self.failure_count < input_count:
            message += " The other inputs were processed."
        raise UserError(f"{message} {hint}".rstrip())
