"""Time several functions in interleaved rounds, so that load changes affect them equally."""

import math
import time
from collections.abc import Callable, Mapping

import jax

_ROUND_COUNT = 7
_ROUND_SECONDS = 0.003
_MAX_SECONDS = 5.0  # slow functions get fewer rounds


def _measure_round(function: Callable[[], object], call_count: int) -> float:
    start_time = time.perf_counter()
    for _ in range(call_count):
        result = function()
    jax.block_until_ready(result)
    return (time.perf_counter() - start_time) / call_count


def measure_seconds(functions: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Return each function's seconds per call in its fastest round: noise only ever adds time."""
    first_seconds = {}
    for name, function in functions.items():
        jax.block_until_ready(function())
        first_seconds[name] = _measure_round(function, 1)
    call_counts = {name: math.ceil(_ROUND_SECONDS / x) for name, x in first_seconds.items()}
    rounds = [first_seconds]
    for _ in range(min(_ROUND_COUNT, int(_MAX_SECONDS / sum(first_seconds.values())))):
        rounds.append({name: _measure_round(f, call_counts[name]) for name, f in functions.items()})
    return {name: min(seconds[name] for seconds in rounds) for name in functions}
