"""`Weights`, and the checkpoint format that stores them. Only this package uses Orbax."""

import logging
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mivolo_jax import integrity
from mivolo_jax.spec import Spec

log = logging.getLogger(__name__)


@dataclass
class Weights:
    """The contents of a model's checkpoint.

    Attributes:
        spec: The architecture, preprocessing and output definitions.
        variables: The Flax variable collections, such as "params" and "batch_stats".
        passthrough_tensors: By state dict key, the tensors of the source PyTorch file that the Flax
            module does not use, such as BatchNorm counters. An export to PyTorch writes them back
            unchanged.
    """

    spec: Spec
    variables: dict[str, Any]
    passthrough_tensors: dict[str, np.ndarray] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickle. Releases up to 0.2.0 stored `passthrough_tensors` under the key "carried"."""
        if "carried" in state:
            state["passthrough_tensors"] = state.pop("carried")
        vars(self).update(state)

    def without_stale_calibration(self) -> "Weights":
        """Return the weights, dropping an age-interval calibration fitted to other variables."""
        calibration = self.spec.calibration
        if not calibration:
            return self
        if calibration.weights_checksum == integrity.compute_checksum(self.variables):
            return self
        log.warning(
            "The model's weights have changed since it was calibrated, so it gives no age "
            "intervals. Run `mivolo calibrate` again."
        )
        return replace(self, spec=replace(self.spec, calibration=None))
