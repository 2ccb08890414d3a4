"""Writes files with the structure of a pickled Ultralytics model, from random tensors."""

import functools

from tests.support import reference_data, torch_files

# The class name of each top-level layer of YOLOv8, by layer index.
_CLASS_BY_LAYER = {
    **dict.fromkeys((0, 1, 3, 5, 7, 16, 19), "Conv"),
    **dict.fromkeys((2, 4, 6, 8, 12, 15, 18, 21), "C2f"),
    **dict.fromkeys((10, 13), "Upsample"),
    **dict.fromkeys((11, 14, 17, 20), "Concat"),
    9: "SPPF",
    22: "Detect",
}


@functools.cache
def _get_class(name):
    """Return an empty class that pickle can find in this module."""
    return globals().setdefault(name, type(name, (), {"__module__": __name__}))


def make_layer(class_name, **attributes):
    """Return an object that pickles like a `torch.nn.Module` of `class_name`."""
    layer = _get_class(class_name)()
    vars(layer).update(_modules={}, _parameters={}, **attributes)
    return layer


def get_layer(model, name):
    """Return the submodule of `model` with the dotted `name`."""
    return functools.reduce(lambda layer, child: layer._modules[child], name.split("."), model)


def set_layer(model, name, layer):
    """Make `layer` the submodule of `model` with the dotted `name`."""
    parent_name, _, child_name = name.rpartition(".")
    get_layer(model, parent_name)._modules[child_name] = layer


def _infer_class_name(path, tensors):
    """Return the class name of the submodule at `path`, from the names of its `tensors`."""
    if len(path) == 2:  # a top-level layer, such as ["model", "9"]
        return _CLASS_BY_LAYER.get(int(path[1]), "Detect")
    name = ".".join(path)
    for suffix, class_name in (
        ("running_mean", "BatchNorm2d"),
        ("weight", "Conv2d"),
        ("bn.weight", "Conv"),
        ("cv1.bn.weight", "Bottleneck"),
    ):
        if f"{name}.{suffix}" in tensors:
            return class_name
    return "Sequential"


def make_model(tensors=None, activation=None):
    """Return a YOLOv8n with `tensors`, in which every Conv block has the layer `activation`."""
    tensors = tensors or reference_data.make_state_dict("detector/yolov8n")
    model = make_layer("DetectionModel", names={0: "person", 1: "face"})
    model._modules["model"] = make_layer("Sequential")
    for index in range(22):
        set_layer(model, f"model.{index}", make_layer(_CLASS_BY_LAYER[index]))
    for name, tensor in tensors.items():
        *path, tensor_name = name.split(".")
        layer = model
        for depth, child_name in enumerate(path, start=1):
            if child_name not in layer._modules:
                layer._modules[child_name] = make_layer(_infer_class_name(path[:depth], tensors))
            if child_name == "bn":
                layer._modules["act"] = activation or make_layer("SiLU")
            layer = layer._modules[child_name]
        layer._parameters[tensor_name] = tensor
    set_layer(model, "model.9.m", make_layer("MaxPool2d"))  # has no tensors to be inferred from
    return model


def save_model(model, path, **train_arguments):
    """Write `model` and `train_arguments` to `path` as Ultralytics does, and return `path`."""
    checkpoint = {"model": model, "ema": None, "train_args": train_arguments}
    return torch_files.save_torch_file(checkpoint, path)
