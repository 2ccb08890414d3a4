"""Saving the train state from all hosts, without blocking on a host whose save has failed."""

from mivolo_jax import integrity
from mivolo_jax.checkpoint import Weights
from mivolo_jax.checkpoint.lock import RunLock
from mivolo_jax.errors import UserError
from mivolo_jax.spec import Spec
from mivolo_jax.training.distributed import collectives
from mivolo_jax.training.distributed.sharding import MeshParallel
from mivolo_jax.training.run.checkpoints import RunCheckpoints
from mivolo_jax.training.steps import TrainState

_POLL_INTERVAL_SECONDS = 0.2


class StateSaver:
    """Saves the train state, after checking that it is finite.

    Each error message from this class includes the step of the latest intact checkpoint.

    Args:
        checkpoints: The run's checkpoints, to which each save is added.
        spec: The model's spec, which is stored in each checkpoint.
        strategy: Converts the state to global arrays.
        lock: The run directory's lock on host 0, and None on the other hosts.

    Attributes:
        last_requested_step: The step of the latest save, which may still be in progress.
    """

    def __init__(
        self, checkpoints: RunCheckpoints, spec: Spec, strategy: MeshParallel, lock: RunLock | None
    ) -> None:
        self._checkpoints = checkpoints
        self._spec = spec
        self._strategy = strategy
        self._lock = lock
        self.last_requested_step = checkpoints.latest_step or 0

    def start_save(self, step: int, state: TrainState) -> None:
        """Wait for the previous save, then start saving `state` as the checkpoint of `step`.

        All hosts must call this.

        Raises:
            UserError: If `state` is not finite, or the previous save failed.
        """
        self.wait_for_save()
        global_state = self._strategy.to_global_arrays(state)
        if integrity.find_non_finite_leaf(global_state):
            raise self.make_divergence_error("A weight or an optimizer value", step)
        variables, training_state = global_state.to_checkpoint_items()
        self._checkpoints.start_save(step, Weights(self._spec, variables), training_state)
        self.last_requested_step = step

    def poll_save(self, timeout_seconds: float = 0) -> bool:
        """Check the lock, and return whether this host's save ends within `timeout_seconds`."""
        if self._lock:
            self._lock.check_ownership()
        return self._checkpoints.poll_save(timeout_seconds)

    def wait_for_save(self) -> None:
        """Block until the pending save is complete on all hosts. All hosts must call this.

        Raises:
            UserError: If the save failed on any host.
        """
        try:
            # Poll, because Orbax would wait indefinitely for a host whose save has failed.
            while True:
                with collectives.propagate_errors():
                    is_done = self.poll_save(_POLL_INTERVAL_SECONDS)
                # `all_gather_strings` omits empty strings.
                unfinished_hosts = collectives.all_gather_strings("" if is_done else "writing")
                if not unfinished_hosts:
                    return
        except (UserError, OSError) as error:
            raise self.make_error(str(error)) from error

    def has_failed_on_any_host(self) -> bool:
        """Return whether the pending save has failed on any host. All hosts must call this."""
        local_status = "failed" if self._checkpoints.has_failed_save else ""
        return bool(collectives.all_gather_strings(local_status))

    def make_error(self, message: str) -> UserError:
        """Return an error with `message`, followed by the step of the latest intact checkpoint."""
        if step := self._checkpoints.latest_step:
            return UserError(f"{message} The checkpoint of step {step} is intact.")
        return UserError(f"{message} No checkpoint was saved.")

    def make_divergence_error(self, value_name: str, step: int) -> UserError:
        """Return the error for a non-finite `value_name` at `step`. All hosts must call this."""
        self.wait_for_save()
        error = self.make_error(f"{value_name} is not finite at step {step}.")
        return UserError(
            f"{error} In a new run directory, lower config.optimizer.learning_rate or set "
            "config.optimizer.clip_norm."
        )
