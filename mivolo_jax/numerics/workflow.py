"""`mj.compare`: running the same inputs through JAX and PyTorch, and comparing every layer."""

from collections.abc import Sequence
from typing import Any

import cv2
import jax
import jax.numpy as jnp
import numpy as np

from mivolo_jax.checkpoint import Weights
from mivolo_jax.convert.loading import as_weights, read_source
from mivolo_jax.convert.modules import build_module
from mivolo_jax.convert.registry import get_torch_form
from mivolo_jax.convert.weight_files.tensor_files import TensorFile
from mivolo_jax.decode import decode_logits
from mivolo_jax.errors import UserError, import_optional
from mivolo_jax.files import PathLike
from mivolo_jax.inference.model import Model
from mivolo_jax.inference.runner import cast_weights
from mivolo_jax.numerics.comparison import (
    DEFAULT_MIN_NORM,
    TOLERANCES,
    Comparison,
    LayerComparison,
    compute_relative_error,
)
from mivolo_jax.numerics.recording import Recording, make_cotangent, subsample_tensor
from mivolo_jax.runtime import get_devices
from mivolo_jax.spec import Spec
from mivolo_jax.vision.crops import resize_to_model_input
from mivolo_jax.vision.images import as_rgb_array


def compare(
    source: Any,
    module: Any = None,
    *,
    images: Sequence[np.ndarray] | None = None,
    count: int = 4,
    dtypes: Sequence[str] = tuple(TOLERANCES),
    gradients: bool = False,
    save: PathLike | None = None,
    against: PathLike | None = None,
    weights: str | None = None,
    **hints: Any,
) -> Comparison:
    """Compare a model with its PyTorch reference, layer by layer.

    The model's outputs are compared on all inputs. Layers and gradients are compared on the first
    four inputs.

    Args:
        source: Any source that `mj.load` accepts, or a `Model`.
        module: A `torch.nn.Module` to use instead of the built-in PyTorch reference. It takes
            normalised images [n, channels, height, width] and returns one tensor. Its layers are
            matched by name, and it may contain the network as a submodule of any name.
        images: RGB uint8 arrays [height, width, 3] of any size. By default, `count` random images.
        count: The number of random images, if `images` is None.
        dtypes: The dtypes to compare, from "float64", "float32" and "bfloat16".
        gradients: Whether to also compare the parameters' gradients, in float64.
        save: An `.npz` file to write the inputs and PyTorch's results to.
        against: A file written with `save`, to use instead of running PyTorch, which then need not
            be installed. `module`, `images` and `count` are ignored.
        weights: "averaged" or "raw", as in `mj.load`.
        **hints: The keyword arguments of `mj.load` that describe a state dict without a config,
            such as `age_scale` and `heads`.

    Returns:
        A `Comparison`, which prints as a table and has `passed` and `first_failure`.

    Raises:
        UserError: If `dtypes` is invalid, `against` lacks a requested result, or the PyTorch model
            has a different architecture.
    """
    if not dtypes or set(dtypes) - set(TOLERANCES):
        raise UserError(
            f"dtypes must list one or more of {', '.join(TOLERANCES)}; got {list(dtypes)}."
        )
    if isinstance(source, Model) and weights:
        raise UserError(
            f"source is a loaded Model, so pass weights={weights!r} to mj.load instead."
        )
    opened_source = source.weights if isinstance(source, Model) else read_source(source, weights)
    model_weights = as_weights(opened_source, source, **hints)
    spec = model_weights.spec

    if against:
        recording = _load_recording(against, dtypes, gradients)
    else:
        torch_reference = import_optional("mivolo_jax.numerics.torch_reference", "torch")
        recording = Recording(_make_inputs(spec, images, count))
        if module is None:
            tensor_file = opened_source if isinstance(opened_source, TensorFile) else None
            module = torch_reference.build_torch_reference(model_weights, tensor_file)
        # Rounding errors are measured against float64, so it is always recorded.
        recorded_dtypes = sorted({"float64", *dtypes})
        torch_reference.record_results(module, spec, recording, recorded_dtypes, gradients)
    if save:
        recording.save(save)

    comparison = Comparison(inputs=len(recording.inputs[0]))
    for dtype in TOLERANCES:  # `Comparison.first_failure` relies on this order
        if dtype not in dtypes:
            continue
        model = Model(model_weights, dtype)
        comparison.rows += _compare_layers(model, dtype, recording)
        jax_output = _get_compared_output(spec, model(*recording.inputs))
        torch_output, float64_output = recording.outputs[dtype], recording.outputs["float64"]
        outputs = jax_output, torch_output, float64_output
        comparison.rows.append(_compare_tensors("output", dtype, *outputs))
        comparison.ends[dtype] = _compute_end_to_end_errors(spec, dtype, *outputs)
    if gradients:
        comparison.gradients = _compare_gradients(model_weights, recording)
    return comparison


def _load_recording(path: PathLike, dtypes: Sequence[str], needs_gradients: bool) -> Recording:
    recording = Recording.load(path)
    missing_results = set(dtypes) - set(recording.outputs)
    if needs_gradients and not recording.gradients:
        missing_results.add("gradients")
    if missing_results:
        raise UserError(
            f"The recording {path} was saved without {', '.join(sorted(missing_results))}; its "
            f"dtypes are {', '.join(recording.outputs)}. Compare only what it contains, or record "
            "it again."
        )
    return recording


def _make_inputs(
    spec: Spec, images: Sequence[np.ndarray] | None, random_image_count: int
) -> list[np.ndarray]:
    """Return one uint8 array [n, size, size, 3] per model input, such as face and body."""
    if images is None:
        images = _make_random_images(random_image_count, spec.preprocessing.size)
    if not len(images):
        raise UserError("There are no inputs to compare: images is empty, or count is below 1.")
    faces = np.stack(
        [
            resize_to_model_input(as_rgb_array(image, "Each image"), spec.preprocessing)
            for image in images
        ]
    )
    if len(spec.views) == 1:
        return [faces]
    # Each face gets the previous image as its body. A black image marks a missing input: one row in
    # eight has no body, and another has no face.
    bodies = np.roll(faces, 1, axis=0)
    bodies[1::8] = 0
    faces[2::8] = 0
    return [faces, bodies]


def _make_random_images(image_count: int, size: int) -> list[np.ndarray]:
    """Return uint8 images [size, size, 3] of low-frequency noise plus per-pixel noise."""
    rng = np.random.RandomState(0)
    images = []
    for _ in range(image_count):
        background = cv2.resize(rng.randint(0, 192, (7, 7, 3), dtype=np.uint8), (size, size))
        images.append(background + rng.randint(0, 64, background.shape, dtype=np.uint8))
    return images


def _get_compared_output(spec: Spec, model_output: Any) -> Any:
    return model_output.embedding if spec.task == "embedding" else model_output.logits


def _compare_layers(model: Model, dtype: str, recording: Recording) -> list[LayerComparison]:
    torch_layers, float64_layers = recording.layers[dtype], recording.layers["float64"]
    name_table = get_torch_form(model.spec).name_table(model.spec)  # JAX and PyTorch layer names
    name_pairs = [
        (jax_name, torch_name)
        for jax_name, torch_name, _ in name_table.layers
        if torch_name in torch_layers
    ]
    jax_names = {jax_name for jax_name, _ in name_pairs}
    activations = model.activations(*recording.leading_inputs, names=jax_names)
    return [
        _compare_tensors(
            torch_name,
            dtype,
            subsample_tensor(activations[jax_name]),
            torch_layers[torch_name],
            float64_layers[torch_name],
        )
        for jax_name, torch_name in name_pairs
    ]


def _compare_tensors(
    name: str,
    dtype: str,
    jax_values: np.ndarray,
    torch_values: np.ndarray,
    float64_values: np.ndarray,
    min_norm: float = DEFAULT_MIN_NORM,
) -> LayerComparison:
    if jax_values.shape != torch_values.shape:
        raise UserError(
            f"The compared values of {name!r} have shape {jax_values.shape} in JAX and "
            f"{torch_values.shape} in PyTorch. Compare models with the same architecture."
        )
    return LayerComparison(
        layer=name,
        dtype=dtype,
        absolute=float(np.abs(jax_values - torch_values).max()),
        relative=compute_relative_error(jax_values, torch_values, min_norm),
        ours_to_float64=compute_relative_error(jax_values, float64_values, min_norm),
        pytorch_to_float64=compute_relative_error(torch_values, float64_values, min_norm),
    )


def _compute_end_to_end_errors(
    spec: Spec,
    dtype: str,
    jax_output: np.ndarray,
    torch_output: np.ndarray,
    float64_output: np.ndarray,
) -> dict[str, dict[str, float]]:
    """Return the entry of `Comparison.ends` for `dtype`. In its keys, "ours" is the JAX model."""
    errors = {"ours_to_pytorch": _compute_error_statistics(spec, jax_output, torch_output)}
    if dtype != "float64":
        errors["ours_to_float64"] = _compute_error_statistics(spec, jax_output, float64_output)
        errors["pytorch_to_float64"] = _compute_error_statistics(spec, torch_output, float64_output)
    return errors


def _compute_error_statistics(
    spec: Spec, actual: np.ndarray, expected: np.ndarray
) -> dict[str, float]:
    errors = np.abs(actual - expected)
    statistics = {"mean_error": float(errors.mean()), "max_error": float(errors.max())}
    if spec.task == "embedding":
        return statistics
    decoded_actual = decode_logits(spec, actual.astype(np.float64))
    decoded_expected = decode_logits(spec, expected.astype(np.float64))
    for name, values in decoded_actual.items():
        if values.ndim == 2:  # class probabilities
            is_class_changed = values.argmax(1) != decoded_expected[name].argmax(1)
            statistics[f"{name}_flips"] = int(is_class_changed.sum())
        elif name == "age":
            age_errors = np.abs(values - decoded_expected[name])
            statistics["mean_years"] = float(age_errors.mean())
            statistics["max_years"] = float(age_errors.max())
    return statistics


def _compare_gradients(weights: Weights, recording: Recording) -> list[LayerComparison]:
    spec = weights.spec
    module = build_module(spec, jnp.float64)

    def compute_objective(variables: Any, inputs: list[jax.Array]) -> jax.Array:
        output = _get_compared_output(spec, module.apply(variables, *inputs))
        return (output * make_cotangent(output.shape)).sum()

    with jax.enable_x64(True), jax.default_device(get_devices(jnp.float64)[0]):
        variables = cast_weights(spec, weights.variables, jnp.float64)
        gradient_tree = jax.jit(jax.grad(compute_objective))(variables, recording.leading_inputs)
        jax_gradients = get_torch_form(spec).name_table(spec).to_torch(gradient_tree, {})
    torch_gradients = {
        name: gradient for name, gradient in recording.gradients.items() if name in jax_gradients
    }
    # The gradient of an attention key's bias is zero except for rounding, so its relative error is
    # meaningless. Its error is instead divided by a fraction of the largest gradient norm.
    min_norm = 1e-4 * max(float(np.linalg.norm(gradient)) for gradient in torch_gradients.values())
    return [
        _compare_tensors(
            f"gradient of {name}",
            "float64",
            jax_values=subsample_tensor(jax_gradients[name]),
            torch_values=gradient,
            float64_values=gradient,
            min_norm=min_norm,
        )
        for name, gradient in torch_gradients.items()
    ]
