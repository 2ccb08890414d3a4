"""Parse a compiled program's HLO for its kernels, and the bytes that each reads and writes."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_INSTRUCTION_PATTERN = re.compile(
    r"%(?P<name>\S+) = (?P<shape>\(.*?\)|\S+) (?P<opcode>[\w-]+)\((?P<operands>.*?)\)"
)
# Captures the bit width and the dimensions of "bf16[8,64]". The boolean type "pred" has no width.
_ARRAY_PATTERN = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")
# Matches the workspace buffer, the last element of a custom call's result. Its bytes are excluded.
_WORKSPACE_PATTERN = re.compile(r"[su]8\[\d+\]\{0\}\)$")


class Kernel(NamedTuple):
    """One kernel launch.

    Attributes:
        module_path: The Flax module that launches the kernel, such as "trunk/block/mlp".
        byte_count: The total size of the kernel's operands and results.
    """

    module_path: str
    byte_count: int


def parse_kernels(hlo_text: str) -> Iterator[Kernel]:
    """Yield the kernels of the entry computation in the scheduled HLO `hlo_text`.

    A slice is counted as reading its whole operand, because a strided read loads all of it.
    """
    bytes_by_name: dict[str, int] = {}
    for line in hlo_text.partition("\nENTRY")[2].splitlines():
        instruction = _INSTRUCTION_PATTERN.search(line)
        if not instruction:
            continue
        name, opcode = instruction["name"], instruction["opcode"]
        if opcode in ("while", "conditional"):
            raise ValueError(
                f"Instruction %{name} is a {opcode}, whose kernels cannot be counted statically."
            )
        bytes_by_name[name] = _count_bytes(_WORKSPACE_PATTERN.sub("", instruction["shape"]))
        if opcode in ("fusion", "custom-call", "copy"):
            operands = re.findall(r"%([\w.-]+)", instruction["operands"])
            bytes_read = sum(bytes_by_name[operand] for operand in operands)
            yield Kernel(_parse_module_path(line), bytes_read + bytes_by_name[name])


def _count_bytes(shape: str) -> int:
    """Return the size of an HLO array or tuple `shape`, such as "bf16[8,64]"."""
    byte_count = 0
    for bit_width, dimensions in _ARRAY_PATTERN.findall(shape):
        element_count = math.prod(int(size) for size in dimensions.split(",") if size)
        bytes_per_element = int(bit_width) // 8 if bit_width else 1
        byte_count += bytes_per_element * element_count
    return byte_count


def _parse_module_path(line: str) -> str:
    """Return the first three components of an instruction's Flax path, without layer indices."""
    match = re.search(r'op_name="([^"]*)/', line)
    scopes = match[1].split("/") if match else []
    module_names = [scope for scope in scopes if re.fullmatch(r"[a-z_\d]+", scope)]
    return re.sub(r"_\d+", "", "/".join(module_names[:3])) or "(outside the layers)"
