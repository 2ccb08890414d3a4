"""Running all device checks on every host, and merging their results into one report."""

import contextlib
import json
import socket
import tempfile
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed

import jax
from etils import epath
from tqdm import tqdm

from mivolo_jax import runtime
from mivolo_jax.checkpoint.paths import resolve_path
from mivolo_jax.device_check import cases, sharded
from mivolo_jax.device_check.numerics import (
    ComputeConfig,
    check_model,
    compute_expected_values,
    list_compute_configs,
)
from mivolo_jax.device_check.report import Report
from mivolo_jax.device_check.results import CheckResult, select_worst_results
from mivolo_jax.errors import UserError
from mivolo_jax.inference.model import Model
from mivolo_jax.spec import Spec
from mivolo_jax.training.distributed import collectives


def check_devices(quick: bool = False, workdir: str | None = None) -> Report:
    """Check outputs, gradients, train steps and checkpoints on all devices, and time inference.

    In a multi-host job, all processes must call this, after `collectives.initialize_distributed`.

    Args:
        quick: Whether to use tiny models, which compile faster but do not run the kernels at the
            shapes of the real models.
        workdir: A directory or bucket that all hosts can access, for temporary checkpoints. The
            default is the system's temporary directory, or with several hosts the current one.

    Returns:
        The report, with the same results on every process.
    """
    start_time = time.perf_counter()
    specs = cases.make_numerics_specs(quick)
    model_checks = [
        (model_name, config)
        for model_name, spec in specs.items()
        for config in list_compute_configs(spec)
    ]
    progress_bar = tqdm(
        desc="Checking",
        total=len(model_checks) + len(sharded.PARALLEL_MODES),
        unit="check",
        disable=jax.process_index() > 0,
    )
    with _create_shared_directory(workdir) as directory, progress_bar:
        results = _run_model_checks(specs, model_checks, progress_bar)
        # Wait for all hosts, because the collectives of the train step would time out if one host
        # reached them minutes after the others. The all-gather serves as a barrier.
        collectives.all_gather_strings("")
        training_spec = cases.make_training_spec(quick)
        for mode_results in sharded.check_parallel_modes(training_spec, directory):
            results += mode_results
            progress_bar.update()

    timed_model_name, timed_spec = cases.make_throughput_spec(quick)
    try:
        throughput = _measure_throughput(timed_spec, duration_seconds=0.2 if quick else 3.0)
    except Exception as error:  # any device error is reported as a failed check
        throughput = 0.0
        results.append(CheckResult.from_exception(f"Inference, {timed_model_name}", error))

    all_results, throughputs = _gather_results(results, throughput)
    elapsed_seconds = time.perf_counter() - start_time
    return Report(select_worst_results(all_results), timed_model_name, throughputs, elapsed_seconds)


def _run_model_checks(
    specs: dict[str, Spec], model_checks: list[tuple[str, ComputeConfig]], progress_bar: tqdm
) -> list[CheckResult]:
    """Run `check_model` in a thread pool, because compilation dominates and releases the GIL."""
    with ThreadPoolExecutor(min(runtime.get_core_count(), len(model_checks))) as pool:
        # Submit the reference computations first to avoid a deadlock: each check waits for one.
        expected_futures = {
            name: pool.submit(compute_expected_values, spec) for name, spec in specs.items()
        }
        futures = [
            pool.submit(check_model, name, specs[name], config, expected_futures[name])
            for name, config in model_checks
        ]
        for _ in as_completed(futures):
            progress_bar.update()
    return [result for future in futures for result in future.result()]


def _gather_results(
    local_results: list[CheckResult], local_throughput: float
) -> tuple[list[CheckResult], list[float]]:
    """Return the results and the throughputs of all processes. All processes must call this."""
    if jax.process_count() > 1:
        process_description = f"process {jax.process_index()} on {socket.gethostname()}"
        local_results = [
            result._replace(detail=f"{result.detail}, {process_description}")
            for result in local_results
        ]
    all_results, throughputs = [], []
    for message in collectives.all_gather_strings(json.dumps([local_throughput, local_results])):
        throughput, serialized_results = json.loads(message)
        throughputs.append(throughput)
        all_results += [CheckResult(*fields) for fields in serialized_results]
    return all_results, throughputs


@contextlib.contextmanager
def _create_shared_directory(workdir: str | None) -> Iterator[epath.Path]:
    """Yield a new subdirectory of `workdir` that all hosts can access, and delete it on exit."""
    parent_directory = workdir or ("." if jax.process_count() > 1 else tempfile.gettempdir())
    # All processes use the name that process 0 generated.
    name = collectives.all_gather_strings(f"mivolo-check-{uuid.uuid4().hex[:8]}")[0]
    directory = resolve_path(parent_directory) / name
    # Process 0 writes a marker file, which the other hosts can read only if `directory` is shared.
    with collectives.propagate_errors():
        if jax.process_index() == 0:
            directory.mkdir(parents=True)
            (directory / "marker").write_text("")
    try:
        with collectives.propagate_errors():
            if not (directory / "marker").exists():
                raise UserError(
                    f"The directory {parent_directory!r} is not shared by all hosts. Set --workdir "
                    "(in Python, workdir=) to a directory on a shared file system or in a bucket."
                )
        yield directory
        collectives.all_gather_strings("")  # a barrier: all hosts must finish before the deletion
    finally:
        if jax.process_index() == 0:
            directory.rmtree()


def _measure_throughput(spec: Spec, duration_seconds: float) -> float:
    """Return this host's samples per second through `Model`, from uint8 images to NumPy outputs."""
    model = Model(cases.make_random_weights(spec))
    inputs = cases.make_random_views(spec, model.batch_size).values()
    model(*inputs)  # a warm-up call, which excludes compilation from the measurement
    call_count = 0
    start_time = time.perf_counter()
    while (elapsed_seconds := time.perf_counter() - start_time) < duration_seconds:
        model(*inputs)
        call_count += 1
    return call_count * model.batch_size / elapsed_seconds
