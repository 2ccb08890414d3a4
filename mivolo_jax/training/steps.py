"""The train and evaluation steps, as pure functions. `distributed.sharding` compiles them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array, lax

from mivolo_jax.convert.modules import Variables, is_in_subtree
from mivolo_jax.models import ops
from mivolo_jax.models.layers import ConvNorm
from mivolo_jax.training.distillation.losses import EMBEDDING_KEY, compute_embedding_loss
from mivolo_jax.training.tasks import DeviceBatch, Loss


@struct.dataclass
class TrainState:
    """The train state: everything that changes from step to step.

    Attributes:
        step: The number of completed steps, an int32 scalar.
        variables: The Flax collections that are being trained.
        optimizer_state: The Optax state.
        ema_variables: The exponential moving average (EMA) of `variables`, or None if disabled.
    """

    step: Array
    variables: Variables
    optimizer_state: Any
    ema_variables: Variables | None

    @property
    def inference_variables(self) -> Variables:
        """The variables that are validated and loaded: the EMA if it is enabled."""
        return self.variables if self.ema_variables is None else self.ema_variables

    def to_checkpoint_items(self) -> tuple[Variables, dict[str, Any]]:
        """Return the checkpoint items `variables`, for inference, and `training`, for resuming."""
        training_state = {"step": self.step, "optimizer": self.optimizer_state}
        if self.ema_variables is not None:
            training_state["variables"] = self.variables
        return self.inference_variables, training_state

    @classmethod
    def from_checkpoint_items(
        cls, inference_variables: Variables, training_state: Mapping[str, Any]
    ) -> "TrainState":
        """Rebuild a state from its checkpoint items `inference_variables` and `training_state`."""
        step, optimizer_state = training_state["step"], training_state["optimizer"]
        has_ema = "variables" in training_state
        if has_ema:
            return cls(step, training_state["variables"], optimizer_state, inference_variables)
        return cls(step, inference_variables, optimizer_state, ema_variables=None)


@dataclass(frozen=True)
class StepFunctions:
    """A model's train and evaluation steps.

    Attributes:
        module: The Flax module.
        views: The batch keys of the module's inputs, such as "face" and "body", in argument order.
        loss: Maps logits [n, outputs] and the batch to one loss per sample, [n].
        optimizer: Updates the "params" collection.
        seed: Determines the dropout keys, together with the step.
        microbatch_count: The number of microbatches over which gradients are accumulated.
        ema_decay: The decay of the weight EMA, or 0 to disable it.
        frozen_paths: Patterns of module paths whose parameters and statistics do not change.
        embedding_weight: The weight of the distance to the teacher's embedding in the loss.
        axis_name: Under `pmap`, the axis over which to average gradients; otherwise None.
        gather_sharding: Under FSDP, the sharding of the gathered weights; otherwise None.
    """

    module: nn.Module
    views: tuple[str, ...]
    loss: Loss
    optimizer: optax.GradientTransformation
    seed: int = 0
    microbatch_count: int = 1
    ema_decay: float = 0.0
    frozen_paths: tuple[str, ...] = ()
    embedding_weight: float = 0.0
    axis_name: str | None = None
    gather_sharding: Any = None

    def make_initial_state(self, variables: Variables) -> TrainState:
        """Return the train state at step 0 for the Flax collections `variables`."""
        optimizer_state = self.optimizer.init(variables["params"])
        ema_variables = jax.tree.map(jnp.copy, variables) if self.ema_decay else None
        return TrainState(jnp.zeros((), jnp.int32), variables, optimizer_state, ema_variables)

    def train_step(
        self, state: TrainState, batch: DeviceBatch
    ) -> tuple[TrainState, dict[str, Array]]:
        """Apply one optimizer update.

        Args:
            state: The current train state.
            batch: uint8 crops [n, size, size, 3] for each view, and the labels that `loss` reads.

        Returns:
            The next state, and the scalars "loss" and "gradient_norm" (before clipping).
        """
        key = jax.random.fold_in(jax.random.key(self.seed), state.step)
        if self.axis_name:
            key = jax.random.fold_in(key, lax.axis_index(self.axis_name))
        statistics, (loss, gradients) = self._accumulate_gradients(state.variables, batch, key)
        if self.axis_name:
            loss, gradients = lax.pmean((loss, gradients), self.axis_name)

        params = state.variables["params"]
        updates, optimizer_state = self.optimizer.update(gradients, state.optimizer_state, params)
        variables = {**statistics, "params": optax.apply_updates(params, updates)}
        variables = self._revert_frozen_variables(variables, state.variables)
        ema_variables = None
        if state.ema_variables is not None:
            ema_variables = self._update_ema(state.ema_variables, variables, state.step)
        metrics = {"loss": loss, "gradient_norm": optax.tree.norm(gradients)}
        return TrainState(state.step + 1, variables, optimizer_state, ema_variables), metrics

    def evaluation_step(self, variables: Variables, batch: DeviceBatch) -> Array:
        """Return the logits [n, outputs] of `variables` on `batch`, in inference mode."""
        inputs = [batch[view] for view in self.views]
        output: Any = self.module.apply(self._gather_weights(variables), *inputs)
        return output.logits

    def _update_ema(self, ema_variables: Variables, variables: Variables, step: Array) -> Variables:
        # Without this warm-up of the decay, a short run's EMA would stay near the initial weights.
        step = step.astype(jnp.float32)
        decay = jnp.minimum(self.ema_decay, (1 + step) / (10 + step))
        new_ema_variables: Any = optax.incremental_update(variables, ema_variables, 1 - decay)
        # The weighted mean of two equal floats can round to another value, so frozen variables
        # would drift.
        return self._revert_frozen_variables(new_ema_variables, ema_variables)

    def _revert_frozen_variables(
        self, new_variables: Variables, old_variables: Variables
    ) -> Variables:
        return {
            collection: self._replace_frozen_leaves(tree, old_variables[collection])
            for collection, tree in new_variables.items()
        }

    def _replace_frozen_leaves(self, tree: Any, replacements: Any) -> Any:
        def select_leaf(path: Any, leaf: Array, replacement: Array) -> Array:
            return replacement if is_in_subtree(path, self.frozen_paths) else leaf

        return jax.tree.map_with_path(select_leaf, tree, replacements)

    def _intercept_frozen_norm(self, method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        """Make a frozen BatchNorm use its running statistics, as it does at inference."""
        is_norm = isinstance(context.module, ConvNorm) and context.method_name == "__call__"
        if is_norm and is_in_subtree(context.module.path, self.frozen_paths):
            return method(args[0], train=False)
        return method(*args, **kwargs)

    def _gather_weights(self, tree: Any) -> Any:
        """Under FSDP, all-gather the sharded weights in `tree`."""
        if not self.gather_sharding:
            return tree
        return lax.with_sharding_constraint(tree, self.gather_sharding)

    def _accumulate_gradients(
        self, variables: Variables, batch: DeviceBatch, key: Array
    ) -> tuple[Any, Any]:
        """Return the new BatchNorm statistics, and (loss, gradients) as means over the batch."""
        params = variables["params"]
        statistics = {name: tree for name, tree in variables.items() if name != "params"}
        microbatch_count = self.microbatch_count
        if microbatch_count == 1:
            return self._compute_gradients(params, statistics, batch, key)

        def add_microbatch(carry: Any, inputs: Any) -> tuple[Any, None]:
            statistics, running_means = carry
            microbatch, key = inputs
            statistics, loss_and_gradients = self._compute_gradients(
                params, statistics, microbatch, key
            )
            running_means = jax.tree.map(
                lambda mean, value: mean + value / microbatch_count,
                running_means,
                loss_and_gradients,
            )
            return (statistics, running_means), None

        # The microbatches take interleaved rows, so that each stays sharded across all devices.
        microbatches = {
            name: x.reshape(-1, microbatch_count, *x.shape[1:]).swapaxes(0, 1)
            for name, x in batch.items()
        }
        zero_loss = jnp.zeros((), jax.tree.leaves(params)[0].dtype)
        carry = (statistics, (zero_loss, optax.tree.zeros_like(params)))
        keys = jax.random.split(key, microbatch_count)
        carry, _ = lax.scan(add_microbatch, carry, (microbatches, keys))
        return carry

    def _compute_gradients(
        self, params: Any, statistics: Any, batch: DeviceBatch, key: Array
    ) -> tuple[Any, Any]:
        """Return the new BatchNorm statistics, and (loss, gradients), for one microbatch."""

        def compute_loss(params: Any) -> tuple[Array, Any]:
            params = self._replace_frozen_leaves(params, lax.stop_gradient(params))
            with nn.intercept_methods(self._intercept_frozen_norm):
                output, new_statistics = self.module.apply(
                    {**statistics, "params": self._gather_weights(params)},
                    *(batch[view] for view in self.views),
                    train=True,
                    mutable=list(statistics),
                    rngs={"dropout": key},
                )
            loss = self.loss(output.logits, batch)
            if self.embedding_weight:
                distance = compute_embedding_loss(output.embedding, batch[EMBEDDING_KEY])
                loss += self.embedding_weight * distance
            return loss.mean(), new_statistics

        compute_loss_and_gradients = jax.value_and_grad(compute_loss, has_aux=True)
        # The target "portable" selects the reference implementations, and JAX differentiates those.
        use_custom_vjps = ops.target.value != "portable"
        with ops.own_gradients(use_custom_vjps):
            (loss, new_statistics), gradients = compute_loss_and_gradients(params)
        return dict(new_statistics), (loss, gradients)
