"""`WorkerPool`: runs jobs (function calls) in worker processes or threads that share arrays."""

import collections
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from mivolo_jax.data.loading import shared_memory
from mivolo_jax.data.loading.busy_timer import BusyTimer
from mivolo_jax.data.loading.workers import JobContext, Worker


class _QueuedJob(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    on_success: Callable[[int], None]
    future: Future[Any]


class WorkerPool:
    """Runs job functions, whose first argument is a `JobContext`. Call `close` when finished.

    A worker process starts when it receives its first job.

    Args:
        state: A picklable value, which jobs receive as `JobContext.state`.
        layout: The shape and dtype of each of `arrays`.
        process_count: The number of worker processes. Can be 0.
        thread_count: The number of threads for the jobs that run in this process.
        busy_timer: Measures the time during which a job runs.
        worker_count_option: The option that sets `process_count`, for error messages.

    Attributes:
        arrays: The uninitialized arrays that jobs receive as `JobContext.arrays`.
        process_count: The number of worker processes, including those not yet started.
        workers: The processes that have been started, by index.
    """

    def __init__(
        self,
        state: Any,
        layout: shared_memory.ArrayLayout,
        process_count: int,
        thread_count: int,
        busy_timer: BusyTimer,
        worker_count_option: str,
    ) -> None:
        self.process_count = process_count
        self.workers: dict[int, Worker] = {}
        if process_count:
            self._shared_file = shared_memory.create_shared_file(layout)
            self.arrays = shared_memory.map_arrays(self._shared_file.fileno(), layout)
        else:
            self.arrays = shared_memory.allocate_arrays(layout)
        self._state = state
        self._layout = layout
        self._busy_timer = busy_timer
        self._worker_count_option = worker_count_option
        self._closed_event = threading.Event()
        self._lock = threading.Lock()
        self._thread_executor = ThreadPoolExecutor(thread_count)
        # Each busy worker has one thread, which sends its jobs and waits for the responses.
        self._worker_executor = ThreadPoolExecutor(process_count or 1)
        self._is_worker_busy = [False] * process_count
        self._jobs_by_worker = [collections.deque[_QueuedJob]() for _ in range(process_count)]
        self._jobs_for_any_worker = collections.deque[_QueuedJob]()

    def start_workers(self) -> None:
        """Start all worker processes now, so that they are ready for their first jobs."""
        for worker_index in range(self.process_count):
            self._get_or_start_worker(worker_index)

    def select_worker(self) -> int:
        """Return the index of the first worker process with the fewest pending jobs."""
        return min(range(self.process_count), key=self._count_pending_jobs)

    def submit_to_thread[R](self, function: Callable[..., R], *arguments: Any) -> Future[R]:
        """Schedule `function(context, *arguments)` in a thread of this process."""

        def run_job() -> R:
            context = JobContext(self._state, self.arrays, self._closed_event.is_set)
            with self._busy_timer.measure_job():
                return function(context, *arguments)

        return self._thread_executor.submit(run_job)

    def submit_to_worker[R](
        self,
        worker_index: int | None,
        function: Callable[..., R],
        *arguments: Any,
        on_success: Callable[[int], None] = lambda worker_index: None,
    ) -> Future[R]:
        """Schedule `function(context, *arguments)` in a worker process.

        Args:
            worker_index: The worker to use. Each worker runs its jobs in submission order. If None,
                the job runs in the first worker to become idle, so it never waits behind one slow
                job.
            function: A module-level function.
            *arguments: Picklable values.
            on_success: Called in this process with the worker's index after `function` returns, and
                before that worker starts its next job.

        Returns:
            The future of the function's result.
        """
        job = _QueuedJob(function, arguments, on_success, Future())
        with self._lock:
            if self._closed_event.is_set():
                raise RuntimeError("The worker pool is closed.")
            if worker_index is None:
                self._jobs_for_any_worker.append(job)
                if all(self._is_worker_busy):
                    return job.future
                worker_index = self._is_worker_busy.index(False)
            else:
                self._jobs_by_worker[worker_index].append(job)
            if not self._is_worker_busy[worker_index]:
                self._worker_executor.submit(self._run_queued_jobs, worker_index)
                self._is_worker_busy[worker_index] = True
        return job.future

    def close(self) -> None:
        """Cancel the pending jobs and terminate the workers."""
        with self._lock:
            self._closed_event.set()
            for jobs in (self._jobs_for_any_worker, *self._jobs_by_worker):
                while jobs:
                    jobs.popleft().future.cancel()
        for worker in self.workers.values():
            worker.kill()  # unblocks the thread that is waiting for this worker
        for executor in (self._thread_executor, self._worker_executor):
            executor.shutdown(cancel_futures=True)
        for worker in self.workers.values():
            worker.close()
        if self.process_count:
            self._shared_file.close()

    def _count_pending_jobs(self, worker_index: int) -> int:
        running_job_count = 1 if self._is_worker_busy[worker_index] else 0
        return running_job_count + len(self._jobs_by_worker[worker_index])

    def _run_queued_jobs(self, worker_index: int) -> None:
        while True:
            with self._lock:
                jobs = self._jobs_by_worker[worker_index] or self._jobs_for_any_worker
                if not jobs:
                    self._is_worker_busy[worker_index] = False
                    return
                job = jobs.popleft()
            try:
                with self._busy_timer.measure_job():
                    worker = self._get_or_start_worker(worker_index)
                    result = worker.run_job(job.function, *job.arguments)
                    job.on_success(worker_index)
            except Exception as error:
                job.future.set_exception(error)
            else:
                job.future.set_result(result)

    def _get_or_start_worker(self, worker_index: int) -> Worker:
        with self._lock:
            if worker_index not in self.workers:
                if self._closed_event.is_set():
                    raise RuntimeError("The worker pool is closed.")
                self.workers[worker_index] = Worker(
                    worker_index,
                    self._state,
                    self._layout,
                    self._shared_file.fileno(),
                    self._worker_count_option,
                )
            return self.workers[worker_index]
