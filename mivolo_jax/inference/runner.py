"""Run a model on a batch of any size, using a few compiled batch sizes and all local devices.

A row is one person: a crop for each view (face, body). An all-black crop marks an absent view, so
the stem's output for it, the black tokens, is computed once and cached. The trunk is the layers
after the stem. Folding precomputes weights, for example by merging a BatchNorm into a kernel.
"""

import collections
import functools
import itertools
import math
import threading
from collections.abc import Callable, Collection
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict

from mivolo_jax.convert.modules import (
    build_module,
    get_abstract_inputs,
    get_head_paths,
    is_in_subtree,
)
from mivolo_jax.inference.batching import map_concurrently, pad_rows
from mivolo_jax.models import ops
from mivolo_jax.models.folding import fold_weights
from mivolo_jax.models.fused.blocks import bind_kernel_choices
from mivolo_jax.models.fused.choices import KernelChoices
from mivolo_jax.models.layers import Output
from mivolo_jax.runtime import get_devices
from mivolo_jax.spec import Spec
from mivolo_jax.vision.crops import has_nonzero_pixels

# Above 8 rows, padding to the next of these sizes adds at most a third.
_ACCELERATOR_BATCH_SIZES = (1, 4, 8, 12, 16, 20, 24, 32, 40, 48, 64, 80, 96, 128, 160, 192, 256)
# Up to this batch size, running the stem on black crops is cheaper than a separate dispatch.
_MAX_SINGLE_DISPATCH_ROWS = 64
# Below this row count, the setup and dispatch overhead of another device exceeds its benefit.
_MIN_ROWS_PER_DEVICE = 16


def list_batch_sizes(image_size: int, platform: str) -> tuple[int, ...]:
    """List the batch sizes that are compiled.

    Args:
        image_size: The side of the model's square input, in pixels.
        platform: The device's platform, such as "cpu" or "gpu".

    Returns:
        The sizes in ascending order. Larger images have a smaller maximum.
    """
    area_ratio = 224**2 / image_size**2  # how many crops have the pixels of one 224x224 crop
    if platform == "cpu":
        # Batches whose activations fit the cache are fastest; `map_concurrently` uses the cores.
        return (1, 8) if area_ratio >= 4 else (1,)
    # Limit a batch to 1.5 times the pixels of 256 crops of 224x224.
    row_limit = max(256 * area_ratio * 1.5, 16)
    max_batch_size = max(size for size in (16, 64, 128, 256) if size <= row_limit)
    return tuple(size for size in _ACCELERATOR_BATCH_SIZES if size <= max_batch_size)


def split_rows(row_count: int, chunk_size: int, device_count: int) -> list[tuple[slice, int]]:
    """Divide rows evenly among devices, and each device's rows into chunks.

    Args:
        row_count: The number of rows, at least 1.
        chunk_size: The maximum number of rows in a chunk.
        device_count: The number of devices. A small `row_count` uses only the first ones.

    Returns:
        (rows, device index) pairs, in the order of the rows. Assignment is round-robin, and only a
        device's last chunk can be partial.
    """
    min_device_row_count = min(_MIN_ROWS_PER_DEVICE, chunk_size)
    device_count = min(device_count, math.ceil(row_count / min_device_row_count))
    device_row_counts = [
        len(range(index, row_count, device_count)) for index in range(device_count)
    ]
    chunks = []
    start = 0
    for offset, device_index in itertools.product(
        range(0, device_row_counts[0], chunk_size), range(device_count)
    ):
        if size := min(device_row_counts[device_index] - offset, chunk_size):
            chunks.append((slice(start, start + size), device_index))
            start += size
    return chunks


def cast_weights(spec: Spec, variables: Any, dtype: Any) -> Any:
    """Cast weights to the compute dtype in advance, so that each call does not repeat the cast.

    Args:
        spec: The model's spec, which identifies the heads.
        variables: The float32 Flax variables.
        dtype: The compute dtype. For float64, every leaf is cast. Otherwise, only the `kernel`
            leaves outside the heads are.

    Returns:
        A tree of the same structure.
    """
    head_paths = get_head_paths(spec)

    def cast_leaf(path: Any, leaf: Any) -> Any:
        is_backbone_kernel = path[-1].key == "kernel" and not is_in_subtree(path[1:], head_paths)
        if leaf.dtype != dtype and (is_backbone_kernel or dtype == jnp.float64):
            return np.asarray(leaf).astype(dtype)
        return leaf

    return jax.tree.map_with_path(cast_leaf, variables)


class _Programs:
    """A module's compiled functions.

    Attributes:
        has_stems: Whether the module has the methods `tokens` and `from_tokens`, which `stem` and
            `trunk` need.
        full_model: Runs the module on the crops of all views.
        stem: Maps one view's crops to tokens.
        trunk: Maps the crops or tokens of all views to the output.
        fold_weights: Precomputes derived weights, such as a convolution with its BatchNorm.
    """

    def __init__(self, module: Any, device: Any, choices: KernelChoices) -> None:
        def run_stem(variables: Any, view: str, crops: jax.Array) -> Any:
            return module.apply(variables, view, crops, method="tokens")

        def run_trunk(variables: Any, views: tuple[str, ...], *inputs: jax.Array) -> Any:
            """Each input is a view's uint8 crops, its tokens, or one row of tokens to broadcast."""
            row_count = max(map(len, inputs))
            tokens = []
            for view, view_input in zip(views, inputs, strict=True):
                if view_input.dtype == jnp.uint8:
                    tokens.append(run_stem(variables, view, view_input))
                else:
                    tokens.append(jnp.broadcast_to(view_input, (row_count, *view_input.shape[1:])))
            return module.apply(variables, *tokens, method="from_tokens")

        def compute_folded_weights(
            variables: Any, input_shapes: tuple[tuple[int, ...], ...]
        ) -> Any:
            inputs = [jnp.zeros(shape, jnp.uint8) for shape in input_shapes]
            return fold_weights(module, variables, *inputs)

        def jit_function(function: Callable, **options: Any) -> Any:
            return ops.jit_for(bind_kernel_choices(function, choices), device, **options)

        self.has_stems = hasattr(module, "from_tokens")
        self.full_model = jit_function(module.apply)
        self.stem = jit_function(run_stem, static_argnums=1)
        self.trunk = jit_function(run_trunk, static_argnums=1)
        self.fold_weights = jit_function(compute_folded_weights, static_argnums=1)


# Models that differ only in their weights share the compiled programs.
_get_programs = functools.lru_cache(16)(_Programs)


def _trace_activations(
    module: Any,
    variables: Any,
    inputs: list[Any],
    names: frozenset[str] | None,
    include_attention: bool,
) -> dict[str, jax.Array]:
    activations = collections.OrderedDict()  # JAX would sort the keys of a dict.

    def record_output(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        output = method(*args, **kwargs)
        name = "/".join(context.module.path)
        if isinstance(output, jax.Array) and (names is None or name in names):
            activations[name] = output
        return output

    with nn.intercept_methods(record_output):
        _, state = module.apply(variables, *inputs, mutable=["intermediates"])
    for name, attention_map in flatten_dict(state.get("intermediates", {}), sep="/").items():
        if include_attention or name in (names or ()):
            activations[name] = attention_map
    return activations


class Runner:
    """Runs a model on the local devices, and caches each device's copy of the latest variables.

    It can be called from several threads.

    Args:
        spec: The model's spec.
        dtype: The compute dtype.
        choices: The implementation of each fused operation.
    """

    def __init__(self, spec: Spec, dtype: Any, choices: KernelChoices) -> None:
        self._spec = spec
        self._dtype = dtype
        self._devices = get_devices(dtype)
        first_device = self._devices[0]
        module = build_module(spec, dtype)
        self._batch_sizes = list_batch_sizes(spec.preprocessing.size, first_device.platform)
        self._programs = _get_programs(module, first_device, choices)
        self._is_accelerated = first_device.platform != "cpu" or choices.is_fused
        self._compute_activations = ops.jit_for(
            functools.partial(_trace_activations, module), first_device, static_argnums=(2, 3)
        )
        self._get_device_variables = functools.cache(self._transfer_variables)
        self._get_black_tokens = functools.cache(self._compute_black_tokens)
        self._variables_lock = threading.Lock()
        self._variables: Any = None
        self._immutable_leaves: list[Any] = []

    @property
    def batch_size(self) -> int:
        """The number of rows per call that keeps all local devices fully utilized."""
        chunk_size = self._batch_sizes[-1]
        # Two chunks per device, so that one is transferred while the other runs.
        row_multiple = 2 * chunk_size * len(self._devices)
        min_row_count = 16 * min(chunk_size, 8)  # amortizes the overhead of a call
        return math.ceil(min_row_count / row_multiple) * row_multiple

    def __call__(self, variables: Any, inputs: list[Any]) -> Output:
        """Run the model in chunks of the compiled batch sizes, spread evenly over the devices.

        Args:
            variables: The float32 Flax variables.
            inputs: For each view, uint8 crops [n, size, size, 3] or None.

        Returns:
            NumPy arrays with n rows.
        """
        row_count = _count_rows(inputs)
        if not row_count:  # Run one black row to get the shapes and dtypes of the empty output.
            black_row = [
                None if crops is None else np.zeros((1, *crops.shape[1:]), np.uint8)
                for crops in inputs
            ]
            return jax.tree.map(lambda array: array[:0], self(variables, black_row))

        chunks = split_rows(row_count, self._batch_sizes[-1], len(self._devices))
        target = ops.target.value

        def run_chunk(rows_and_device: tuple[slice, int]) -> Output:
            rows, device_index = rows_and_device
            chunk = inputs
            if len(chunks) > 1:
                chunk = [None if crops is None else crops[rows] for crops in inputs]
            # Both contexts are thread-local, so a worker thread must enter them again.
            with self._configure_x64(), ops.target(target):
                output = jax.device_get(self._run_on_device(chunk, self._devices[device_index]))
                return jax.tree.map(lambda array: array[: rows.stop - rows.start], output)

        self.prepare_variables(variables)
        outputs = map_concurrently(run_chunk, chunks, len(self._devices))
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *outputs)

    def record_activations(
        self,
        variables: Any,
        inputs: list[Any],
        names: Collection[str] | None,
        include_attention: bool,
    ) -> dict[str, np.ndarray]:
        """Run the model as one batch on the first device, and record its submodules' outputs.

        Args:
            variables: The float32 Flax variables.
            inputs: For each view, uint8 crops [n, size, size, 3].
            names: The paths to record, or None for all modules.
            include_attention: Whether to add all attention maps.

        Returns:
            Arrays [n, ...] by path.
        """
        prepared = self.prepare_variables(variables)
        # Omit the folded collections, so that each layer runs as its model file defines it.
        unfolded = {collection: prepared[collection] for collection in variables}
        hashable_names = None if names is None else frozenset(names)
        with self._configure_x64():
            activations = self._compute_activations(
                unfolded, inputs, hashable_names, include_attention
            )
            return dict(jax.device_get(activations))

    def prepare_variables(self, variables: Any) -> Any:
        """Return `variables` cast, folded and on the first device. The result is cached."""
        leaves = jax.tree.leaves(variables)
        with self._variables_lock, self._configure_x64():
            if list(map(id, leaves)) != list(map(id, self._immutable_leaves)):
                self._variables = variables
                # A NumPy leaf can be modified in place, so it is omitted to force a cache miss.
                self._immutable_leaves = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
                self._get_device_variables.cache_clear()
                self._get_black_tokens.cache_clear()
            return self._get_device_variables(self._devices[0])

    def _configure_x64(self) -> Any:
        return jax.enable_x64(self._dtype == jnp.float64)

    def _transfer_variables(self, device: Any) -> Any:
        variables = dict(cast_weights(self._spec, self._variables, self._dtype))
        if self._is_accelerated:  # On a CPU, folding would take longer to trace than it saves.
            shapes = tuple(input_type.shape for input_type in get_abstract_inputs(self._spec))
            variables |= self._programs.fold_weights(
                jax.device_put(self._variables, device), shapes
            )
        return jax.device_put(variables, device)

    def _run_on_device(self, chunk: list[Any], device: Any) -> Output:
        """Pad `chunk` to a compiled batch size and run it. The output includes the padding rows."""
        variables = self._get_device_variables(device)
        inputs = [None if crops is None else pad_rows(crops, self._batch_sizes) for crops in chunk]
        if self._programs.has_stems:
            trunk_inputs = self._build_trunk_inputs(inputs, device)
            return self._programs.trunk(variables, self._spec.views, *trunk_inputs)
        if len(inputs) > 1 and any(map(_has_nonblack_row, inputs)):
            # The module skips the encoder of a view that is None.
            inputs = [crops if _has_nonblack_row(crops) else None for crops in inputs]
        return self._programs.full_model(variables, *jax.device_put(inputs, device))

    def _build_trunk_inputs(self, inputs: list[Any], device: Any) -> list[jax.Array]:
        row_count = _count_rows(inputs)
        is_single_dispatch = self._is_accelerated and row_count <= _MAX_SINGLE_DISPATCH_ROWS
        trunk_inputs = []
        for view, crops in zip(self._spec.views, inputs, strict=True):
            if not is_single_dispatch:
                trunk_inputs.append(self._compute_tokens(view, crops, row_count, device))
            elif crops is None:
                trunk_inputs.append(self._get_black_tokens(view, device))
            else:  # The trunk program runs the stem itself.
                trunk_inputs.append(jax.device_put(crops, device))
        return trunk_inputs

    def _compute_tokens(self, view: str, crops: Any, row_count: int, device: Any) -> jax.Array:
        """Run the stem of `view` on the non-black `crops`. A black crop's tokens are cached."""
        if crops is None:
            is_present = np.zeros(row_count, bool)
        elif isinstance(crops, jax.Array):  # Finding its black rows would block on the device.
            is_present = np.ones(row_count, bool)
        else:
            is_present = _find_nonblack_rows(crops)
        present_count = is_present.sum()
        if not present_count:
            return jnp.repeat(self._get_black_tokens(view, device), row_count, 0)
        run_stem = functools.partial(self._programs.stem, self._get_device_variables(device), view)
        fits_smaller_batch = any(present_count <= size < row_count for size in self._batch_sizes)
        if not fits_smaller_batch:
            return run_stem(jax.device_put(crops, device))
        packed_crops = jax.device_put(pad_rows(crops[is_present], self._batch_sizes), device)
        # Row 0 holds the black tokens, and row k those of the k-th non-black crop.
        tokens = jnp.concatenate([self._get_black_tokens(view, device), run_stem(packed_crops)])
        return tokens[np.where(is_present, is_present.cumsum(), 0)]

    def _compute_black_tokens(self, view: str, device: Any) -> jax.Array:
        size = self._spec.preprocessing.size
        black_crop = jax.device_put(np.zeros((1, size, size, 3), np.uint8), device)
        return self._programs.stem(self._get_device_variables(device), view, black_crop)


def _count_rows(inputs: list[Any]) -> int:
    return next(len(crops) for crops in inputs if crops is not None)


def _find_nonblack_rows(crops: np.ndarray) -> np.ndarray:
    """Return a mask [n]. Only the crops whose centre pixel is black are read in full."""
    mask = crops[:, crops.shape[1] // 2, crops.shape[2] // 2].max(1) > 0
    for index in np.flatnonzero(~mask):
        mask[index] = has_nonzero_pixels(crops[index])
    return mask


def _has_nonblack_row(crops: Any) -> bool:
    return crops is not None and bool(crops[0].any() or crops.any())
