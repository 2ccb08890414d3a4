"""The worker processes of training and inference, which return pixels through shared memory.

A worker receives only the data of each job (one function call), so its start-up time does not
depend on the size of the data set. It imports neither JAX nor the user's main module.
"""

import contextlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cv2

from mivolo_jax.data.loading.shared_memory import ArrayLayout, Arrays, ProcessLock, map_arrays
from mivolo_jax.errors import UserError
from mivolo_jax.vision.rgb_conversion import set_large_image_lock


class JobContext[S](NamedTuple):
    """The first argument of every job function.

    Attributes:
        state: The pool's state. Each worker process has its own copy, which persists between jobs.
        arrays: The pool's arrays, which all workers share.
        is_cancelled: Returns whether the job's result is no longer needed.
        worker_index: The index of the worker process, or None in a thread.
    """

    state: S
    arrays: Arrays
    is_cancelled: Callable[[], bool]
    worker_index: int | None = None


@contextlib.contextmanager
def _block_stop_signals() -> Iterator[None]:
    """Block SIGTERM and SIGINT in this thread, and permanently in any child that it starts.

    A cluster scheduler such as Slurm signals all processes at once, but the parent needs its
    workers until it has saved its progress. Unlike a signal handler, the inherited signal mask also
    protects a child while it starts.
    """
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGINT))
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _send_message(connection: Connection, message: Any) -> None:
    """Pickle `message` and send it over `connection`.

    `connection.send` is not used, because it prints a `BufferError` warning if the write fails.
    """
    connection.send_bytes(pickle.dumps(message))


class Worker:
    """A handle to one worker process, which exits with its parent. Not thread-safe.

    Args:
        index: The value of `JobContext.worker_index`.
        state: A picklable value, which jobs receive as `JobContext.state`.
        layout: The shape and dtype of each shared array.
        file_descriptor: The file that holds the shared arrays.
        worker_count_option: The option that sets the number of workers, for error messages.
    """

    def __init__(
        self,
        index: int,
        state: Any,
        layout: ArrayLayout,
        file_descriptor: int,
        worker_count_option: str,
    ) -> None:
        self._connection, child_connection = multiprocessing.Pipe()
        # `run_job` sends this message, because sending it now could block during start-up.
        self._setup_message: Any = (index, state, layout)
        self._worker_count_option = worker_count_option
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "OPENBLAS_NUM_THREADS": "1",
            "JAX_PLATFORMS": "cpu",  # in case a data source imports JAX
            # By default glibc returns the memory of each freed image to the kernel, and the page
            # faults for the next image cost as much as decoding it.
            "MALLOC_MMAP_THRESHOLD_": str(2**25),
            "MALLOC_TRIM_THRESHOLD_": str(2**27),
        }
        with child_connection, _block_stop_signals():
            file_descriptors = (child_connection.fileno(), file_descriptor)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *map(str, file_descriptors)],
                stdin=subprocess.DEVNULL,
                pass_fds=file_descriptors,
                env=environment,
            )

    @property
    def pid(self) -> int:
        """The process id."""
        return self._process.pid

    def run_job[R](self, function: Callable[..., R], *arguments: Any) -> R:
        """Return `function(context, *arguments)`, computed in the worker process.

        If `function` raises an exception, this method re-raises it.
        """
        try:
            if self._setup_message is not None:
                _send_message(self._connection, self._setup_message)
                self._setup_message = None
            _send_message(self._connection, (function, arguments))
            response = self._connection.recv()
        except (EOFError, OSError) as error:
            raise UserError(
                f"A loader process ended with status {self._process.wait()}. Status -9 usually "
                "means that it ran out of memory: allocate more, or lower "
                f"{self._worker_count_option}."
            ) from error
        if isinstance(response, Exception):
            raise response
        return response

    def kill(self) -> None:
        """Send SIGKILL to the process. Can be called while another thread is in `run_job`."""
        self._process.kill()

    def close(self) -> None:
        """Release the resources. Call this after `kill`, when no thread is in `run_job`."""
        self._process.wait()
        self._connection.close()


def _serve_jobs(connection: Connection, file_descriptor: int) -> None:
    """Run the jobs that arrive on `connection` until it is closed."""
    cv2.setNumThreads(0)
    set_large_image_lock(ProcessLock(file_descriptor))
    worker_index, state, layout = connection.recv()
    # During a job, the connection becomes readable only if the parent has exited.
    is_cancelled = connection.poll
    context = JobContext(state, map_arrays(file_descriptor, layout), is_cancelled, worker_index)
    while True:
        function, arguments = connection.recv()
        try:
            response = function(context, *arguments)
        except Exception as error:
            error.add_note(f"In a loader process:\n{traceback.format_exc()}")
            response = error
        _send_message(connection, response)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        _serve_jobs(connection=Connection(int(sys.argv[1])), file_descriptor=int(sys.argv[2]))
