"""The default value of every training option, and the hyperparameters of the papers' runs."""

import dataclasses
from typing import Any

from ml_collections import ConfigDict, config_dict

from mivolo_jax.data.csv.csv_table import normalize_column_name
from mivolo_jax.vision.augment import Augmentation


def default_config() -> ConfigDict:
    """Return every option at its default, locked so that setting an unknown key is an error.

    docs/training.md explains each key.
    """
    # A run that was started before a key existed resumes with that key's default, so the default of
    # a new key must preserve the previous behaviour.
    config = ConfigDict(
        {
            "seed": 0,
            "task": "age_gender",
            "targets": "",  # comma-separated columns to predict, instead of `task`
            "steps": 0,  # 0 derives the step count from `epochs`
            "epochs": 0.0,
            "batch_size": 192,
            "dtype": "",  # empty selects bfloat16 on accelerators and float32 on a CPU
            "implementation": "auto",
            "parallel": "data",
            "accumulate": 1,  # microbatches per step
            "remat": False,  # recompute activations in the backward pass
            "ema": 0.0,  # decay of the weights' moving average; 0 disables it
            "log_every": 50,  # steps
            "checkpoint_every": 1000,  # steps
            "keep_all_checkpoints": False,
            "model": {
                "init": "",  # the pretrained model to start from
                "variant": "d1",
                "image_size": 0,  # 0 keeps the model's resolution
                "two_views": False,  # use both a face crop and a body crop
                "new_heads": False,  # reinitialize the pretrained output layers
                "freeze": "",  # comma-separated parameter paths, with wildcards
                "freeze_face_stem": False,
                "dropout": 0.0,
                "drop_path": 0.0,
                "min_age": 0.0,
                "max_age": 0.0,  # 0 uses the age range of `init`, or else that of the data
            },
            "data": {
                "name": "csv",  # the data set's layout
                "path": "",
                "annotations": "",
                "split": "",
                "val_split": "",
                "val_annotations": "",
                "val_share": 0.0,  # fraction of the training data held out for validation
                "allow_missing": False,
                "male": config_dict.placeholder(int),  # the gender column's numeric codes
                "female": config_dict.placeholder(int),
                "missing_values": config_dict.placeholder(str),
                "spectrum": "",  # "visible" or "thermal", for data that has both
                "rules": "annotations",  # the crop rules: "annotations" or "detections"
                "workers": -1,  # loader processes; -1 chooses the number
                "buffer_gib": 2.0,
            },
            "augment": dataclasses.asdict(Augmentation()),
            "loss": {
                "age": "mse",  # the loss for age and every other regression target
                "huber_years": 5.0,  # the Huber delta, in the target's unit
                "lds": True,  # weight rare ages more (label distribution smoothing)
                "gender_weight": 0.03,  # weight of each classification loss
                "range_inset": 0.0,  # fraction by which an age range label shrinks to its centre
                "label_smoothing": 0.0,
            },
            "distill": {
                "teacher": "",
                "share": 0.5,  # weight of the teacher's targets; labels get 1 - share
                "temperature": 2.0,
                "embedding_weight": 0.0,
                "unlabelled": True,  # also train on rows without labels
                "whole_image": False,  # give the teacher the image instead of the face crop
            },
            "optimizer": {
                "name": "adamw",
                "learning_rate": 1.5e-5,
                "head_rate": 1.0,  # learning-rate multiplier of the output layers
                "layer_decay": 1.0,
                "weight_decay": 5e-5,
                "warmup_from": 1e-6,  # the initial learning rate
                "warmup_share": 0.1,  # fraction of the steps spent warming up
                "decay": "cosine",
                "clip_norm": 0.0,
            },
            "heads": {  # `mivolo heads` fits heads to stored embeddings, as in the BEFiT paper
                "epochs": 20,
                "batch_size": 32,
                "learning_rate": 1e-3,
                "hidden": 64,  # units in each head's hidden layer
                "loss": "mae",
                "huber_delta": 1.0,
                # Per output, the weight of the visible-light score; thermal has 1 - alpha.
                "alpha": {"gender": 0.5, "age": 0.2, "weight": 0.7},
            },
            # The process count 0 and the process index -1 mean automatic detection.
            "distributed": {"enabled": False, "coordinator": "", "processes": 0, "process": -1},
        }
    )
    config.model.architecture = ConfigDict()
    config.lock()
    config.model.architecture.unlock()  # its keys depend on the variant
    return config


def paper_recipe() -> ConfigDict:
    """Return a config with the settings of the MiVOLO paper's face-only and two-view runs."""
    config = default_config()
    config.epochs = 220
    config.optimizer.warmup_share = 25 / 220
    config.model.dropout = config.model.drop_path = 0.32
    # `trim` removes the black borders of a body crop, where other people were erased.
    config.augment.update(randaugment=22, jitter=0.45, erase=0.5, flip=0.5, trim=True)
    return config


def befit_recipe() -> ConfigDict:
    """Return a config for the BEFiT paper's fine-tuning of a face encoder on identity labels.

    Settings that the paper does not specify have the Hugging Face trainer's defaults.
    """
    config = default_config()
    config.update(task="classes", epochs=150, batch_size=32)
    config.model.drop_path = 0.1
    config.data.val_share = 0.1
    config.augment.update(min_area=0.08, flip=0.5)
    config.optimizer.update(
        learning_rate=2e-3, weight_decay=0.05, warmup_share=0, decay="linear", clip_norm=1
    )
    return config


def baseline_recipe() -> ConfigDict:
    """Return a config for BEFiT's VGG16 and ResNet50 baselines: Adam at a constant rate."""
    config = default_config()
    config.batch_size = 32
    config.data.val_share = 0.1
    config.loss.lds = False
    config.optimizer.update(weight_decay=0, warmup_share=0, decay="constant")
    config.heads.alpha.update(gender=0.5, age=0.1, weight=0.7)
    return config


def flatten_config(config: ConfigDict, prefix: str = "") -> dict[str, Any]:
    """Return the values of `config` by dotted key, such as "data.path", with `prefix` prepended."""
    values: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, ConfigDict):
            values |= flatten_config(value, f"{prefix}{key}.")
        else:
            values[prefix + key] = value
    return values


def parse_list(text: str) -> list[str]:
    """Return the non-empty entries of the comma-separated `text`."""
    return [entry.strip() for entry in text.split(",") if entry.strip()]


def parse_optional_list(text: str | None) -> list[str] | None:
    """Return `parse_list(text)`, or None if `text` is None."""
    return None if text is None else parse_list(text)


def get_target_columns(config: ConfigDict) -> list[str]:
    """Return the normalized column names in `config.targets`."""
    return [normalize_column_name(name) for name in parse_list(config.targets)]
