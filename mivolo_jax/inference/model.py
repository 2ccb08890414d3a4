"""`Model`: a spec and its variables, as a pytree that can be called, differentiated and saved.

The spec (`Spec`) describes the architecture, the preprocessing and the outputs. A view is one image
input of the model, such as "face" or "body". A row of a batch is one person.
"""

import functools
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from mivolo_jax import integrity
from mivolo_jax.checkpoint import Weights
from mivolo_jax.checkpoint.storage import save_checkpoint
from mivolo_jax.convert.loading import read_weights
from mivolo_jax.convert.modules import build_module
from mivolo_jax.convert.resizing import resize_weights
from mivolo_jax.decode import decode_logits
from mivolo_jax.errors import UserError
from mivolo_jax.files import PathLike
from mivolo_jax.inference.implementation import check_implementation, resolve_kernel_choices
from mivolo_jax.inference.model_inputs import bind_views, fill_missing_views, normalize_pixels
from mivolo_jax.inference.runner import Runner
from mivolo_jax.models.fused.blocks import bind_kernel_choices
from mivolo_jax.models.fused.choices import KernelChoices
from mivolo_jax.models.layers import Output
from mivolo_jax.runtime import resolve_dtype
from mivolo_jax.spec import DEFAULT_MODEL, Spec
from mivolo_jax.vision.images import as_rgb_array


def load(
    source: Any = DEFAULT_MODEL,
    dtype: Any = None,
    *,
    implementation: str = "auto",
    weights: str | None = None,
    image_size: int | None = None,
    age_scale: Sequence[float] | None = None,
    classifier: bool = False,
    heads: int | None = None,
    normalization: str | None = None,
    ignore_settings: Sequence[str] = (),
) -> "Model":
    """Load a model from a file, a directory, the Hugging Face hub or a PyTorch object.

    `age_scale`, `classifier`, `heads` and `normalization` supply metadata that a file does not
    store. A value that contradicts the file is an error.

    Args:
        source: A hub id, a weights file, a model directory, a run directory (or RUN/best), or
            "starter", the small pretrained face model that ships in the package. Also a state dict,
            a checkpoint from `torch.load`, or a PyTorch module.
        dtype: The compute dtype: "float32", "bfloat16" or "float64". By default bfloat16 on a GPU
            or TPU, and float32 on the CPU.
        implementation: "auto" uses the fused GPU kernels that `mivolo tune` has verified for this
            GPU, and otherwise XLA. "xla" never uses the kernels. "triton" uses them for every
            shape that they support.
        weights: "averaged" or "raw", for a training checkpoint or a run that stores a moving
            average of its weights. By default, the averaged weights if there are any.
        image_size: A different input resolution in pixels, for a model with one input. Its position
            embeddings are resized.
        age_scale: (min, max, avg) in years, which convert the age logit to an age.
        classifier: Whether a head with one or three outputs predicts classes, not age and gender.
        heads: The number of attention heads, if no published variant has the model's width.
        normalization: The input normalization: "imagenet", or "half" for a mean and a standard
            deviation of 0.5.
        ignore_settings: The names of settings in the file to ignore instead of rejecting them as
            unknown. List only settings that do not affect the predictions.

    Returns:
        The model, with its variables on the default device.
    """
    if isinstance(source, Model):
        raise UserError("source is a Model that is already loaded. Use it without mj.load.")
    dtype = resolve_dtype(dtype)
    check_implementation(implementation, dtype)  # Fail before a possibly long download.
    loaded_weights = read_weights(
        source,
        weights,
        age_scale=age_scale,
        classifier=classifier,
        heads=heads,
        normalization=normalization,
        ignore_settings=ignore_settings,
    )
    if image_size and image_size != loaded_weights.spec.preprocessing.size:
        if loaded_weights.spec.architecture.views:
            raise UserError(
                f"image_size={image_size} is not supported: this model has a fixed resolution, "
                f"{loaded_weights.spec.preprocessing.size} pixels. Fine-tune it to change that."
            )
        loaded_weights = resize_weights(loaded_weights, image_size)
    model = Model(loaded_weights, dtype, implementation)
    if isinstance(source, str | os.PathLike):
        model.source = _make_source_absolute(os.fspath(source))
    return model


def _make_source_absolute(source: str) -> str:
    """Return `source` as an absolute path, unless it is a hub id, a URL or "starter"."""
    path = Path(source).expanduser()
    # RUN/best is not a file: it selects the best checkpoint of the run directory RUN.
    is_local = path.exists() or (path.name == "best" and path.parent.is_dir())
    return str(path.absolute()) if is_local and source != "starter" else source


@dataclass(frozen=True)
class _StaticFields:
    """The static part of the `Model` pytree, which JAX uses in its compilation cache key."""

    spec: Spec
    dtype: Any
    implementation: str
    # The source file's tensors that only a PyTorch export needs. Arrays are not hashable, so their
    # checksum is compared instead.
    passthrough_tensors: dict[str, np.ndarray] = field(compare=False)
    passthrough_checksum: int


@jax.tree_util.register_pytree_with_keys_class
class Model:
    """A model with its weights, as `mj.load` and `mj.train` return it.

    It is a pytree whose leaves are its variables, so it can be an argument of `jax.jit` or
    `jax.grad`. It can be pickled.

    Args:
        weights: The spec and the variables, such as another model's `weights`.
        dtype: As in `mj.load`.
        implementation: As in `mj.load`.

    Attributes:
        variables: The Flax variables, in float32. They can be reassigned.
        source: The absolute path, URL or name that `mj.load` read, or None. It is not part of the
            pytree, and is not pickled.
    """

    source: str | None = None

    def __init__(self, weights: Weights, dtype: Any = None, implementation: str = "auto") -> None:
        if not isinstance(weights, Weights):
            raise UserError(
                f"weights must be a Weights object, not a {type(weights).__name__}. Call "
                "mj.load(source) to load a model."
            )
        dtype = resolve_dtype(dtype)
        check_implementation(implementation, dtype)
        passthrough_tensors = weights.passthrough_tensors
        checksum = integrity.compute_checksum(passthrough_tensors)
        self._static = _StaticFields(
            weights.spec, dtype, implementation, passthrough_tensors, checksum
        )
        self.variables = jax.device_put(weights.variables)

    @property
    def spec(self) -> Spec:
        """The architecture, the preprocessing, the `views` (inputs) and the `outputs`."""
        return self._static.spec

    @property
    def dtype(self) -> Any:
        """The compute dtype of matrix multiplications."""
        return self._static.dtype

    @property
    def implementation(self) -> str:
        """The `implementation` argument of `mj.load`: "auto", "xla" or "triton"."""
        return self._static.implementation

    @property
    def passthrough_tensors(self) -> dict[str, np.ndarray]:
        """The source file's tensors that the model does not use, but a PyTorch export needs."""
        return self._static.passthrough_tensors

    @functools.cached_property
    def module(self) -> nn.Module:
        """The Flax module. It takes uint8 pixels, or floats that are already normalised."""
        return build_module(self.spec, self.dtype)

    @property
    def weights(self) -> Weights:
        """The spec and the arrays, in the form that checkpoints and exports take."""
        return Weights(self.spec, self.variables, self.passthrough_tensors)

    @property
    def batch_size(self) -> int:
        """The number of rows per call that keeps all local devices fully utilized."""
        return self._runner.batch_size

    def __repr__(self) -> str:
        spec, size = self.spec, self.spec.preprocessing.size
        leaves = jax.tree.leaves(self.variables)
        # JAX transformations can rebuild the pytree with leaves that are not arrays.
        weight_count = sum(getattr(leaf, "size", 0) for leaf in leaves)
        outputs = ", ".join(target.name for target in spec.outputs) or "embedding"
        return (
            f"<Model {spec.architecture.family}: {', '.join(spec.views)} at {size}x{size} -> "
            f"{outputs}; {weight_count:,} weights, {jnp.dtype(self.dtype).name}>"
        )

    def __call__(self, *views: Any, channels: str = "rgb", **named_views: Any) -> Output:
        """Run the model on a batch of any size.

        The batch is padded to one of a few compiled sizes, and split across the local devices.

        Args:
            *views: uint8 crops [n, size, size, 3], one array for each of `spec.views`. Pass None
                for a missing view, or a black image for one that is missing in a single row.
            channels: The channel order: "rgb", or "bgr" for crops from OpenCV.
            **named_views: Views by name, such as `faces=` and `bodies=`.

        Returns:
            `logits` [n, outputs] and `embedding` [n, width]: NumPy arrays, or traced arrays under
            a JAX transformation.
        """
        convert_to_rgb = functools.partial(as_rgb_array, is_batch=True, channels=channels)
        inputs = bind_views(self.spec, views, named_views, convert_to_rgb)
        if _is_traced(self.variables, inputs):
            return self._apply(inputs)
        return self._runner(self.variables, inputs)

    def estimate(
        self,
        *views: Any,
        pixel_range: tuple[float, float] | None = None,
        channels: str = "rgb",
        **named_views: Any,
    ) -> dict[str, jax.Array]:
        """Predict the decoded outputs in pure JAX, differentiably in the pixels and the variables.

        Args:
            *views: uint8 or float crops [n, size, size, 3], one array for each of `spec.views`, or
                None for a missing view.
            pixel_range: Required for floats: the values of black and of white, such as (0, 1).
            channels: The channel order: "rgb", or "bgr" for crops from OpenCV.
            **named_views: Views by name, such as `faces=` and `bodies=`.

        Returns:
            Each of `spec.outputs` by name, such as "age" [n] in years and "gender" [n, 2], the
            probabilities of male and female. For a model without a head, "embedding" [n, width].
        """
        normalize = functools.partial(
            normalize_pixels,
            preprocessing=self.spec.preprocessing,
            dtype=self.dtype,
            pixel_range=pixel_range,
            channels=channels,
        )
        output = _compiled_apply(self, bind_views(self.spec, views, named_views, normalize))
        return decode_logits(self.spec, output.logits, jnp) or {"embedding": output.embedding}

    def activations(
        self,
        *views: Any,
        names: Collection[str] | None = None,
        attention: bool = False,
        channels: str = "rgb",
    ) -> dict[str, np.ndarray]:
        """Run the model, and record the outputs of its submodules.

        Args:
            *views: uint8 crops [n, size, size, 3], as for calling the model.
            names: The paths of the modules or attention maps to record. By default, all modules.
            attention: Whether to add all attention maps, such as "fusion/face_map" and
                "trunk/block_0/attention/map". The API reference lists their shapes.
            channels: The channel order: "rgb", or "bgr" for crops from OpenCV.

        Returns:
            NumPy arrays [n, ...] by path, such as "trunk/block_0": the module outputs in execution
            order, followed by the attention maps.
        """
        if isinstance(names, str):
            names = [names]
        convert_to_rgb = functools.partial(as_rgb_array, is_batch=True, channels=channels)
        inputs = fill_missing_views(bind_views(self.spec, views, {}, convert_to_rgb))
        activations = self._runner.record_activations(self.variables, inputs, names, attention)
        if unknown_names := set(names or ()) - set(activations):
            raise UserError(
                f"This model has no module named {min(unknown_names)!r}. Omit names to get every "
                "module's path."
            )
        return activations

    def save(self, folder: PathLike) -> None:
        """Write a checkpoint for `mj.load` to `folder`, a new directory."""
        save_checkpoint(folder, self.weights)

    def tree_flatten_with_keys(self) -> tuple[Any, _StaticFields]:
        """Return the pytree's children, which are the variables, and its static fields."""
        return [(jax.tree_util.GetAttrKey("variables"), self.variables)], self._static

    @classmethod
    def tree_unflatten(cls, static: _StaticFields, children: Any) -> "Model":
        """Rebuild a model from the `static` fields and `children` of `tree_flatten_with_keys`."""
        model = cls.__new__(cls)  # Skip `__init__`, because the leaves need not be arrays.
        model._static = static
        (model.variables,) = children
        return model

    def __reduce__(self) -> tuple[Any, ...]:
        host_variables = jax.device_get(self.variables)
        weights = Weights(self.spec, host_variables, self.passthrough_tensors)
        return Model, (weights, jnp.dtype(self.dtype).name, self.implementation)

    @functools.cached_property
    def _choices(self) -> KernelChoices:
        return resolve_kernel_choices(self.spec, self.dtype, self.implementation)

    @functools.cached_property
    def _runner(self) -> Runner:
        return Runner(self.spec, self.dtype, self._choices)

    def _apply(self, inputs: list[Any]) -> Any:
        """Apply the module to `inputs` in traceable JAX code, without padding or splitting."""
        # XLA cannot partition a Triton kernel, and the layout of the caller's mesh is unknown here.
        choices = KernelChoices() if _is_on_mesh(self.variables, inputs) else self._choices
        apply = bind_kernel_choices(self.module.apply, choices)
        return apply(self.variables, *fill_missing_views(inputs))


_compiled_apply = jax.jit(Model._apply)


def _is_on_mesh(*trees: Any) -> bool:
    """Return whether a device mesh is active, or an array in `trees` is sharded over one."""
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(trees)]
    return any(not mesh.empty for mesh in [jax.sharding.get_abstract_mesh(), *meshes])


def _is_traced(*trees: Any) -> bool:
    """Return whether `trees` contain a tracer, or the caller is being traced by `jax.jit`."""
    # Under `jit`, an operation on a constant also returns a tracer.
    probe = jax.device_put(np.int32(0))
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((probe, trees)))
