"""Knowledge distillation: the teacher's targets, their cache, and the student's losses."""

import dataclasses
import os
import shutil
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from scipy import special, stats

import mivolo_jax as mj
from mivolo_jax import checkpoint
from mivolo_jax.checkpoint.storage import save_checkpoint
from mivolo_jax.data.readers import prepared_format
from mivolo_jax.data.readers.synthetic import make_synthetic_dataset
from mivolo_jax.inference.runner import Runner
from mivolo_jax.spec import (
    AgeScale,
    BefitArchitecture,
    Preprocessing,
    Spec,
    Target,
    Trait,
    make_age_outputs,
    make_class_output,
)
from mivolo_jax.training.distillation.losses import compute_embedding_loss
from mivolo_jax.training.distillation.projection import Projection
from mivolo_jax.training.distillation.teacher_cache import TeacherTargets
from mivolo_jax.training.distributed.interrupts import Interrupted
from mivolo_jax.training.tasks import make_task
from tests.support import documentation, runs, toy_model
from tests.support.assertions import assert_same_tree
from tests.support.commands import wait_for_exit
from tests.support.random_images import make_random_crops
from tests.support.small_models import make_beit_spec, make_volo_spec, save_random_checkpoint

# 50 images, each of one uniform colour, which is the only feature that the toy model extracts.
COLOURS = np.random.default_rng(0).integers(20, 220, (50, 1, 1, 3), np.uint8)
IMAGES = np.tile(COLOURS, (1, 8, 8, 1))
UNLABELLED_RECORDS = [{"image": image} for image in IMAGES]
# The partial whitening of `Projection` raises each singular value to this power.
SINGULAR_VALUE_EXPONENT = 0.3


@pytest.fixture
def config(monkeypatch):
    """A config that trains the toy model as the student, without validation."""
    config = toy_model.register_toy_family(monkeypatch)
    config.update(steps=300, checkpoint_every=300)
    config.data.val_share = 0  # the fraction held out for validation
    config.loss.update(age="huber", huber_years=2)
    return config


def save_toy_teacher(directory, head_kernel, **output_fields):
    """Save a teacher that multiplies the mean colour by `head_kernel` [3, outputs].

    The teacher's input size and normalisation differ from the student's. Returns `directory`.
    """
    head_kernel = np.array(head_kernel, np.float32).reshape(3, -1)
    architecture = toy_model.ToyArchitecture(width=3, image_size=12, outputs=head_kernel.shape[1])
    params = {"body": {"kernel": np.eye(3, dtype=np.float32), "bias": np.zeros(3, np.float32)}}
    if head_kernel.size:
        params["head"] = {"kernel": head_kernel, "bias": np.zeros(head_kernel.shape[1], np.float32)}
    spec = Spec(architecture, Preprocessing(12, mean=(0.5,) * 3, std=(0.5,) * 3), **output_fields)
    save_checkpoint(directory, checkpoint.Weights(spec, {"params": params}))
    return str(directory)


def save_age_teacher(directory):
    """Save a teacher that predicts gender from red, and an age from 5 to 65 from green."""
    head_kernel = [[2, -2, 0], [0, 0, 0.5], [0, 0, 0]]
    return save_toy_teacher(directory, head_kernel, outputs=make_age_outputs(AgeScale(10, 70, 35)))


def predict_on_colours(model):
    """Return the predictions of `model` for one uniform image of each of COLOURS."""
    size = model.spec.preprocessing.size
    return model.estimate(np.tile(COLOURS, (1, size, size, 1)))


@pytest.mark.slow
def test_student_matches_teacher_after_training_on_unlabelled_files(config, tmp_path):
    for index, image in enumerate(IMAGES):
        Image.fromarray(image).save(tmp_path / f"{index}.png")
    (tmp_path / "images.csv").write_text(
        "image\n" + "\n".join(f"{index}.png" for index in range(50))
    )
    config.data.update(name="csv", path=str(tmp_path))
    config.distill.teacher = save_age_teacher(tmp_path / "teacher")
    student_predictions = predict_on_colours(mj.train(config, tmp_path / "run"))
    teacher_predictions = predict_on_colours(mj.load(tmp_path / "teacher"))
    assert np.ptp(teacher_predictions["age"]) > 30
    np.testing.assert_allclose(student_predictions["age"], teacher_predictions["age"], atol=0.5)
    np.testing.assert_allclose(
        student_predictions["gender"], teacher_predictions["gender"], atol=0.02
    )

    config.distill.unlabelled = False
    with pytest.raises(mj.UserError, match="no labelled images"):
        mj.train(config, tmp_path / "labelled")


@pytest.mark.slow
def test_cached_targets_average_original_and_flipped_predictions(
    config, tiny_model, tiny_model_directory, tmp_path
):
    crops = make_random_crops(21, 64)
    # The face and body boxes are two quadrants of each image, which scale back to 32 pixels.
    upscaled_images = np.pad(crops.repeat(4, 1).repeat(4, 2), [(0, 0), (0, 2), (0, 2), (0, 0)])
    boxes = {"face": (0, 0, 128, 128), "body": (128, 128, 256, 256)}
    config.steps = 1
    config.augment.trim = False  # do not remove the black borders of body crops
    config.distill.teacher = str(tiny_model_directory)
    mj.train(
        config, tmp_path / "run", data=[{"image": image, **boxes} for image in upscaled_images]
    )
    cache = np.load(tmp_path / "run/teacher.npz")
    faces, bodies = crops[:, :32, :32], crops[:, 32:, 32:]
    original_predictions = tiny_model.estimate(faces, bodies)
    flipped_predictions = tiny_model.estimate(faces[:, :, ::-1], bodies[:, :, ::-1])
    assert np.abs(original_predictions["age"] - flipped_predictions["age"]).max() > 0.05
    np.testing.assert_allclose(
        cache["teacher/age"],
        (original_predictions["age"] + flipped_predictions["age"]) / 2,
        atol=1e-3,
    )
    # The logits are averaged, not the probabilities.
    probabilities = special.softmax(
        (np.log(original_predictions["gender"]) + np.log(flipped_predictions["gender"])) / 2, 1
    )
    np.testing.assert_allclose(np.exp(cache["teacher/gender"]), probabilities, atol=1e-5)


def test_prepared_and_raw_datasets_get_same_targets(config, tmp_path):
    dataset = make_synthetic_dataset(24)
    prepared_format.prepare_dataset({"train": dataset}, tmp_path / "data")
    config.steps = 1
    config.distill.teacher = save_age_teacher(tmp_path / "teacher")
    mj.train(config, tmp_path / "raw", data=dataset)
    config.data.update(name="prepared", path=str(tmp_path / "data"))
    mj.train(config, tmp_path / "prepared")
    raw_cache, prepared_cache = (
        np.load(tmp_path / name / "teacher.npz") for name in ("raw", "prepared")
    )
    assert np.ptp(raw_cache["teacher/age"]) > 1
    np.testing.assert_allclose(prepared_cache["teacher/age"], raw_cache["teacher/age"], atol=1e-4)


@pytest.mark.slow
def test_custom_loss_receives_teacher_targets(config, tmp_path):
    def compute_offset_age_loss(logits, batch):
        target_age = batch["teacher/age"] + 10
        return (logits[:, -1] - (target_age - 40) / 80) ** 2  # the age scale is 0 to 80

    config.model.update(min_age=0, max_age=80)
    config.distill.teacher = save_age_teacher(tmp_path / "teacher")
    student = mj.train(
        config, tmp_path / "run", data=UNLABELLED_RECORDS, loss=compute_offset_age_loss
    )
    teacher_ages = predict_on_colours(mj.load(tmp_path / "teacher"))["age"]
    np.testing.assert_allclose(predict_on_colours(student)["age"], teacher_ages + 10, atol=0.5)


def test_whole_image_option_makes_teacher_ignore_face_box(config, tmp_path):
    image = np.zeros((24, 24, 3), np.uint8)
    image[:12, :, 1] = 255  # the face box is all green, and the whole image is half green
    config.steps = 1
    config.distill.teacher = save_age_teacher(tmp_path / "teacher")
    for whole_image, expected_age in ((False, 65), (True, 35)):
        config.distill.whole_image = whole_image
        run_directory = tmp_path / str(expected_age)
        mj.train(config, run_directory, data=[{"image": image, "face": (0, 0, 12, 12)}])
        cache = np.load(run_directory / "teacher.npz")
        assert cache["teacher/age"] == pytest.approx([expected_age])


@pytest.mark.slow
def test_resume_needs_only_one_of_teacher_and_target_cache(config, tmp_path):
    config.update(steps=6, checkpoint_every=2, log_every=1)
    config.distill.update(teacher=save_age_teacher(tmp_path / "teacher"), embedding_weight=0.1)
    uninterrupted_model = mj.train(config, tmp_path / "uninterrupted", data=UNLABELLED_RECORDS)

    def signal_at_step_3(row):
        if row["step"] == 3:
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(Interrupted):
        mj.train(config, tmp_path / "run", data=UNLABELLED_RECORDS, on_log=signal_at_step_3)
    copied_run = shutil.copytree(tmp_path / "run", tmp_path / "copy")
    (copied_run / "teacher.npz").write_bytes((copied_run / "teacher.npz").read_bytes()[:200])
    with pytest.raises(mj.UserError, match=r"teacher\.npz is not a valid"):
        mj.train(config, copied_run, data=UNLABELLED_RECORDS)
    np.savez(copied_run / "teacher.npz", embeddings=np.ones(3))
    with pytest.raises(mj.UserError, match="does not contain teacher targets"):
        mj.train(config, copied_run, data=UNLABELLED_RECORDS)
    (copied_run / "teacher.npz").unlink()
    assert_same_tree(
        mj.train(config, copied_run, data=UNLABELLED_RECORDS).variables,
        uninterrupted_model.variables,
    )
    shutil.rmtree(tmp_path / "teacher")
    resumed_model = mj.train(config, tmp_path / "run", data=UNLABELLED_RECORDS)
    assert_same_tree(resumed_model.variables, uninterrupted_model.variables)


@pytest.mark.slow
@pytest.mark.parametrize("change", ["nothing", "teacher", "setting"])
def test_partial_target_cache_is_reused_unless_stale(config, tmp_path, monkeypatch, change):
    config.update(steps=2, batch_size=8)
    config.distill.update(teacher=save_age_teacher(tmp_path / "teacher"), embedding_weight=0.1)
    monkeypatch.setattr(Runner, "batch_size", 16)  # 8 records, each in both orientations
    start_indices = []
    append_rows = TeacherTargets.append_rows

    def append_and_signal(self, rows, capacity):
        start_indices.append(self.record_count)
        append_rows(self, rows, capacity)
        if len(start_indices) == 3:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(TeacherTargets, "append_rows", append_and_signal)
    with pytest.raises(Interrupted):
        mj.train(config, tmp_path / "run", data=UNLABELLED_RECORDS)
    if change == "teacher":
        shutil.rmtree(tmp_path / "teacher")
        save_toy_teacher(
            tmp_path / "teacher", np.eye(3), outputs=make_age_outputs(AgeScale(10, 70, 35))
        )
    config.distill.whole_image = change == "setting"
    resumed_model = mj.train(config, tmp_path / "run", data=UNLABELLED_RECORDS)
    # The signal came after 3 batches of 8 records. A stale cache is recomputed from record 0.
    resume_index = 24 if change == "nothing" else 0
    assert start_indices == [0, 8, 16, *range(resume_index, 50, 8)]
    uninterrupted_model = mj.train(config, tmp_path / "uninterrupted", data=UNLABELLED_RECORDS)
    assert_same_tree(resumed_model.variables, uninterrupted_model.variables)


@pytest.mark.slow
@pytest.mark.parametrize("labels", [(), ("blue", "red")])
def test_classes_are_matched_by_name_or_default_to_teacher_classes(config, tmp_path, labels):
    teacher_classes = ("red", "green", "blue")
    teacher_path = save_toy_teacher(
        tmp_path / "teacher", 3 * np.eye(3), outputs=(make_class_output(3, teacher_classes),)
    )
    config.task = "classes"
    config.distill.update(teacher=teacher_path, share=1)  # the teacher loss has all the weight
    records = UNLABELLED_RECORDS
    if labels:
        records = [
            row | {"label": labels[index % 2]} for index, row in enumerate(UNLABELLED_RECORDS)
        ]
    student = mj.train(config, tmp_path / "run", data=records)
    assert student.spec.labels == (labels or teacher_classes)
    class_indices = [teacher_classes.index(label) for label in labels or teacher_classes]
    expected = np.asarray(predict_on_colours(mj.load(teacher_path))["class"])[:, class_indices]
    np.testing.assert_allclose(
        predict_on_colours(student)["class"], expected / expected.sum(1, keepdims=True), atol=0.02
    )


@pytest.mark.slow
def test_embedding_is_distilled_from_headless_teacher(config, tmp_path):
    config.task = "age"
    config.distill.update(teacher=save_toy_teacher(tmp_path / "teacher", []), embedding_weight=5)
    student = mj.train(
        config, tmp_path / "run", data=[row | {"age": 30} for row in UNLABELLED_RECORDS]
    )

    def compute_correlations(x):
        x = np.asarray(x, float)
        return stats.zscore(x, 1) @ stats.zscore(x, 1).T / x.shape[1]

    # The student should reproduce the cosine similarities of the partially whitened colours.
    centred_colours = COLOURS[:, 0, 0] - COLOURS[:, 0, 0].mean(0)
    directions, singular_values, _ = np.linalg.svd(centred_colours, full_matrices=False)
    whitened_colours = directions * singular_values**SINGULAR_VALUE_EXPONENT
    whitened_colours /= np.linalg.norm(whitened_colours, axis=1, keepdims=True)
    np.testing.assert_allclose(
        compute_correlations(student(IMAGES).embedding),
        whitened_colours @ whitened_colours.T,
        atol=0.15,
    )


@pytest.mark.parametrize("channel_count", [5, 32, 80])
def test_projection_keeps_and_partially_whitens_principal_components(channel_count):
    rng = np.random.default_rng(channel_count)
    noise = rng.normal(size=(200, channel_count))
    components, _ = np.linalg.qr(noise - noise.mean(0))
    # The student has 32 channels, so only the first 32 components get a significant variance.
    singular_values = np.where(np.arange(channel_count) < 32, 0.9 ** np.arange(channel_count), 1e-4)
    singular_values[4] = 0  # a LayerNorm leaves one direction without variance
    rotation = stats.ortho_group.rvs(channel_count, random_state=0)
    embeddings = 3 + (components * singular_values) @ rotation
    embeddings_with_nan = np.vstack([embeddings, np.full(channel_count, np.nan)])
    projection = Projection.fit(embeddings_with_nan, make_volo_spec())
    projected = projection(embeddings_with_nan).astype(float)
    assert projected.shape == (201, 32) and np.isnan(projected[-1]).all()
    unit_vectors = components * np.where(
        singular_values > 1e-3, singular_values**SINGULAR_VALUE_EXPONENT, 0
    )
    unit_vectors /= np.linalg.norm(unit_vectors, axis=1, keepdims=True)
    np.testing.assert_allclose(
        projected[:-1] @ projected[:-1].T, unit_vectors @ unit_vectors.T, atol=2e-3
    )


def test_constant_teacher_embedding_projects_to_zero():
    embeddings = np.ones((10, 8))
    projection = Projection.fit(embeddings, make_volo_spec())
    assert not projection(embeddings).any()


def test_loss_is_weighted_mean_of_label_and_teacher_losses():
    config = mj.config("smoke")
    config.loss.update(lds=False, gender_weight=0.5)  # lds: label distribution smoothing
    config.distill.update(share=0.25, temperature=3)
    spec = dataclasses.replace(make_volo_spec(), outputs=make_age_outputs(AgeScale(0, 100, 50)))
    dataset = make_synthetic_dataset(4)
    loss = make_task(
        config, spec, dataset, validation_set=None, distilled_outputs=("age", "gender")
    ).loss
    # The three samples have labels and teacher targets, only teacher targets, and only labels.
    batch = {
        "age": jnp.array([[40, 40], [-1, -1], [40, 40]], float),
        "gender": jnp.array([1, -1, 1]),
        "teacher/age": jnp.array([70, 70, np.nan]),
        "teacher/gender": jnp.log(jnp.array([[0.9, 0.1], [0.9, 0.1], [np.nan] * 2])),
    }
    logits = jnp.array([[0.0, 1.0, 0.0]] * 3)
    # The predicted age is 50, so the errors are 10 and 20 years on a scale of 100. The soft-target
    # loss is multiplied by the squared temperature, 9.
    label_loss = 0.1**2 + 0.5 * np.log(1 + np.exp(-1))
    divergence = stats.entropy(np.array([0.9, 0.1]) ** (1 / 3), special.softmax([0, 1 / 3]))
    teacher_loss = 0.2**2 + 0.5 * 9 * divergence
    expected = [0.75 * label_loss + 0.25 * teacher_loss, 0.25 * teacher_loss, 0.75 * label_loss]
    np.testing.assert_allclose(loss(logits, batch), expected, rtol=1e-5)
    assert np.isfinite(jax.grad(lambda x: loss(x, batch).sum())(logits)).all()


def test_row_without_target_embedding_has_zero_gradient():
    targets = jnp.array([[1, 2, 4], [np.nan] * 3], jnp.float16)
    embeddings = jnp.array([[3.0, 1, 0], [3, 1, 0]])
    correlation = stats.pearsonr([1, 2, 4], [3, 1, 0]).statistic
    np.testing.assert_allclose(
        compute_embedding_loss(embeddings, targets), [1 - correlation, 0], rtol=1e-5
    )
    gradient = jax.grad(lambda x: compute_embedding_loss(x, targets).sum())(embeddings)
    assert gradient[0].any() and not gradient[1].any()


@pytest.mark.slow
def test_befit_teacher_uses_configured_spectrum(config, tmp_path):
    """A BEFiT model predicts each attribute (`Trait`) from visible or thermal images, or both."""
    encoder_spec = make_beit_spec()
    traits = (Trait("weight", ("visible",)), Trait("hat", ("visible", "thermal"), ("yes", "no")))
    spec = Spec(
        BefitArchitecture(("visible", "thermal"), encoder_spec.architecture, traits),
        encoder_spec.preprocessing,
    )
    config.update(steps=2, targets="hat")
    config.augment.flip = 0
    config.data.spectrum = "thermal"
    config.distill.teacher = str(save_random_checkpoint(spec, tmp_path / "teacher"))
    records = list(toy_model.generate_records(6))
    mj.train(config, tmp_path / "run", data=records)
    cache = np.load(tmp_path / "run/teacher.npz")
    thermal_images = np.stack([record["image"].repeat(4, 0).repeat(4, 1) for record in records])
    predictions = mj.load(config.distill.teacher).estimate(
        np.zeros_like(thermal_images), thermal_images
    )
    # The student's classes are sorted as (no, yes), the reverse of the teacher's order.
    np.testing.assert_allclose(np.exp(cache["teacher/hat"]), predictions["hat"][:, ::-1], atol=1e-5)

    config.targets = "hat,weight"  # the teacher predicts weight only from visible images
    with pytest.raises(mj.UserError, match="no prediction for teacher/weight"):
        mj.train(config, tmp_path / "both", data=records)


@pytest.mark.parametrize(
    ("outputs", "config_changes", "expected_message"),
    [
        ((make_class_output(3, "abc"),), {}, "no gender labels"),
        ((make_class_output(3, "abc"),), {"task": "age"}, "no output to distil: it predicts class"),
        ((Target("age", "classes", ("a", "b", "c")),), {"task": "age"}, "different"),
        ((Target("gender", "classes", ("m", "f", "x")),), {}, "no class 'male'"),
        ((Target("gender", "classes", ("male", "female", "x")),), {}, "no age labels"),
        (
            make_age_outputs(AgeScale(0, 9, 5)),
            {"data": {"val_share": 0.1}},
            "no labels to validate",
        ),
    ],
)
def test_invalid_teacher_is_rejected_before_run_file_is_written(
    config, tmp_path, outputs, config_changes, expected_message
):
    config.update(config_changes)
    config.distill.teacher = save_toy_teacher(tmp_path / "teacher", np.eye(3), outputs=outputs)
    with pytest.raises(mj.UserError, match=expected_message):
        mj.train(config, tmp_path / "run", data=UNLABELLED_RECORDS)
    assert not (tmp_path / "run/run.json").exists()


@pytest.mark.slow
def test_two_host_distillation_matches_single_host(tiny_model_directory, tmp_path):
    options = (
        "--config.steps=3",
        f"--config.distill.teacher={tiny_model_directory}",
        "--config.distill.embedding_weight=0.5",
    )
    processes = runs.start_two_hosts(
        tmp_path / "two_hosts", *options, "--config.parallel=pmap", config=runs.QUICK_CONFIG
    )
    assert runs.run_training(tmp_path / "one_host", *options, config=runs.QUICK_CONFIG) == 0
    for process in processes:
        wait_for_exit(process)
    one_host_cache, two_host_cache = (
        np.load(tmp_path / name / "teacher.npz") for name in ("one_host", "two_hosts")
    )
    np.testing.assert_allclose(
        two_host_cache["teacher/age"], one_host_cache["teacher/age"], atol=1e-3
    )
    np.testing.assert_allclose(
        runs.read_logged_metric(tmp_path / "two_hosts"),
        runs.read_logged_metric(tmp_path / "one_host"),
        atol=1e-3,
    )


@pytest.mark.slow
def test_documented_distillation_example_caches_targets(
    tiny_model_directory, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_model_directory, "runs/smoke")
    documentation.run_commands("training.md", "distill.teacher")
    cache = np.load("runs/student/teacher.npz")
    # The example has 230 training records, and its student's embedding has 16 channels.
    assert {key: values.shape for key, values in cache.items() if key.startswith("teacher")} == {
        "teacher/age": (230,),
        "teacher/gender": (230, 2),
        "teacher_embedding": (230, 16),
    }
