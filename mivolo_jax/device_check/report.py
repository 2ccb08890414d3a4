"""The result of `mivolo check`, formatted as text for a bug report."""

import os
import platform
import re
from dataclasses import dataclass
from importlib import metadata

import jax
import numpy as np

from mivolo_jax import runtime
from mivolo_jax.device_check.results import CheckResult
from mivolo_jax.inference.implementation import get_kernel_unavailable_reason
from mivolo_jax.models.platforms import cudnn

_REPORTED_PACKAGE_PATTERN = re.compile(
    r"mivolo-jax|jax(lib|-.*-plugin)?|libtpu|flax|optax|orbax-checkpoint|grain|numpy"
    r"|(jax-)?triton|nvidia-(cudnn|nccl|cuda-runtime)(-cu\d+)?"
)


@dataclass
class Report:
    """The results of all checks. `str()` formats them, with a description of the environment.

    Attributes:
        results: For each check, the worst result of any device on any host.
        timed_model_name: The model on which `pairs_per_second` was measured.
        pairs_per_second: Each host's inference throughput, in face and body pairs per second.
        elapsed_seconds: The wall-clock duration of all checks.
    """

    results: list[CheckResult]
    timed_model_name: str
    pairs_per_second: list[float]
    elapsed_seconds: float

    @property
    def passed(self) -> bool:
        """Whether every check passed."""
        return all(result.passed for result in self.results)

    def __str__(self) -> str:
        sections = [
            _describe_environment(),
            self._format_table(),
            [self._format_throughput(), self._format_status()],
        ]
        return "\n\n".join("\n".join(lines) for lines in sections)

    def _format_table(self) -> list[str]:
        name_width = max(len(result.name) for result in self.results)
        lines = [f"{'Against the CPU':{name_width}}    error    limit"]
        for result in self.results:
            status = "ok" if result.passed else f"FAIL  {result.detail}"
            error_cells = f"{result.error:7.1e}  {result.tolerance:7.1e}"
            lines.append(f"{result.name:{name_width}}  {error_cells}  {status}")
        return lines

    def _format_throughput(self) -> str:
        line = f"Inference, {self.timed_model_name}: {sum(self.pairs_per_second):,.0f} pairs/s"
        if len(self.pairs_per_second) > 1:
            line += f" in total, {min(self.pairs_per_second):,.0f} on the slowest host"
        return line

    def _format_status(self) -> str:
        check_count = len(self.results)
        failure_count = sum(not result.passed for result in self.results)
        if failure_count:
            return (
                f"FAILED: {failure_count} of {check_count} checks. Results computed on this "
                "machine may be incorrect. Include this full output in a bug report."
            )
        return f"PASSED: all {check_count} checks, in {self.elapsed_seconds:.0f} s."


def _describe_environment() -> list[str]:
    device = jax.local_devices()[0]
    dtype = runtime.resolve_dtype()
    attention_status = "cuDNN in bfloat16" if cudnn.supports_head_dim(head_dim=64) else "not used"
    unavailable_reason = get_kernel_unavailable_reason(dtype)
    kernel_status = "checked"
    if unavailable_reason:
        kernel_status = f"not checked, because {unavailable_reason}"
    lines = [
        f"Versions: {_format_versions()}",
        f"System: {platform.platform()}, {runtime.get_core_count()} cores",
        f"Platform: {' '.join(device.client.platform_version.split())}",
        f"Devices: {jax.device_count()} ({device.device_kind}), hosts {jax.process_count()}",
        f"Default dtype: {np.dtype(dtype).name}; fused attention: {attention_status}",
        f"Triton kernels: {kernel_status}",
    ]
    if xla_flags := os.environ.get("XLA_FLAGS"):
        lines.append(f"XLA_FLAGS: {xla_flags}")
    return lines


def _format_versions() -> str:
    installed_packages = {
        (package.name or "").lower().replace("_", "-"): package
        for package in metadata.distributions()
    }
    versions = [f"Python {platform.python_version()}"]
    for name in sorted(installed_packages):
        if _REPORTED_PACKAGE_PATTERN.fullmatch(name):
            versions.append(f"{name} {installed_packages[name].version}")
    return ", ".join(versions)
