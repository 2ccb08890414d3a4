"""PyTorch baselines: the original MiVOLO code's configuration, and the fastest equivalent ones."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch._inductor.config
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.timing import ON_GPU, TimedCall, map_in_threads, select_fastest

DEVICE = "cuda" if ON_GPU else "cpu"
# A runner takes an input batch, moves it to the device, and returns the forward pass to time.
Runner = Callable[[torch.Tensor], TimedCall]

torch._inductor.config.freezing = True
torch.set_flush_denormal(True)  # as XLA does
torch.backends.cudnn.benchmark = True
torch.backends.cudnn.allow_tf32 = False  # mivolo_jax does not use TF32 for float32 either


def _synchronize_device() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def _get_logits(output: Any) -> torch.Tensor:
    """Unwrap the output of a transformers model. Other models return the logits themselves."""
    return getattr(output, "logits", output)


def count_flops(module: Any, x: torch.Tensor) -> float:
    """Return the floating-point operations in `module`'s forward pass on one sample of `x`."""
    with (
        FlopCounterMode(display=False) as counter,
        torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
    ):
        module(x[:1])
    return counter.get_total_flops()


class _OneDnnLinear(torch.nn.Module):
    """A float32 dense layer in oneDNN, because MKL has half the throughput on AMD processors."""

    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias
        # The weight layout is optimized for 196 rows, the token count of one 224-pixel image.
        self.packed_weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), 196)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not torch.is_grad_enabled():
            return torch.ops.mkldnn._linear_pointwise(
                x, self.packed_weight, self.bias, "none", [], ""
            )
        # `_linear_pointwise` has no backward pass, so training uses a 1x1 convolution.
        feature_map = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
        y = torch.nn.functional.conv2d(feature_map, self.weight[:, :, None, None], self.bias)
        return y.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


def _replace_linear_with_onednn(module: Any) -> Any:
    module = copy.deepcopy(module)
    for parent in list(module.modules()):
        for name, child in parent.named_children():
            if type(child) is torch.nn.Linear:
                setattr(parent, name, _OneDnnLinear(child))
    return module


def _copy_as_channels_last(module: Any, dtype: torch.dtype) -> Any:
    return copy.deepcopy(module).to(DEVICE, dtype, memory_format=torch.channels_last)


def _make_chunked_call(
    forward: Callable, x: torch.Tensor, chunk_size: int, use_threads: bool = False
) -> TimedCall:
    """Return a call that applies `forward` to `x` in chunks of `chunk_size` samples.

    With `use_threads`, chunks run concurrently on one core each. Otherwise they run sequentially
    on all cores.
    """
    chunks = x.split(chunk_size)

    @torch.inference_mode()
    def run_chunk(chunk: torch.Tensor) -> Any:
        if use_threads and torch.get_num_threads() > 1:  # the setting is per thread
            torch.set_num_threads(1)
        return forward(chunk)

    def run_batch() -> list[Any]:
        outputs = map_in_threads(run_chunk, chunks) if use_threads else list(map(run_chunk, chunks))
        _synchronize_device()
        return outputs

    return run_batch


def make_original_runner(module: Any) -> Runner:
    """Return an eager runner like the original MiVOLO's: float16 on a GPU, float32 on a CPU."""
    dtype = torch.float16 if ON_GPU else torch.float32
    module = copy.deepcopy(module).to(DEVICE, dtype)
    return lambda x: _make_chunked_call(module, x.to(DEVICE, dtype), len(x))


def make_eager_runner(module: Any, dtype: torch.dtype) -> Runner:
    """Return a runner for `module` in eager mode and `dtype`, with the channels-last memory format.

    On a CPU, the runner uses oneDNN and the fastest of several ways to split the batch.
    """
    module = _copy_as_channels_last(module, dtype)
    if dtype == torch.float32 and not ON_GPU:
        module = _replace_linear_with_onednn(module)

    def make_call(x: torch.Tensor) -> TimedCall:
        x = x.to(DEVICE, dtype, memory_format=torch.channels_last)
        if ON_GPU or len(x) == 1:
            return _make_chunked_call(module, x, len(x))
        sequential_calls = [_make_chunked_call(module, x, chunk_size) for chunk_size in (2, 4)]
        threaded_calls = [
            _make_chunked_call(module, x, chunk_size, use_threads=True) for chunk_size in (1, 2)
        ]
        return select_fastest(sequential_calls + threaded_calls)

    return make_call


def make_compiled_runner(module: Any, dtype: torch.dtype) -> Runner:
    """Return a runner for `module` in `dtype`, with `torch.compile` and frozen weights.

    On a GPU, batches of up to 64 replay a CUDA graph. On a CPU, a batch is split into chunks of 4.
    """
    module = _copy_as_channels_last(module, dtype)

    def make_call(x: torch.Tensor) -> TimedCall:
        mode = "reduce-overhead" if ON_GPU and len(x) <= 64 else "default"
        forward = torch.compile(module, dynamic=False, mode=mode)
        x = x.to(DEVICE, dtype, memory_format=torch.channels_last)
        return _make_chunked_call(forward, x, len(x) if ON_GPU else 4)

    return make_call


def make_train_step(
    module: Any, x: torch.Tensor, dtype: str, use_compile: bool = False
) -> TimedCall:
    """Return a call that runs one step of fused AdamW, with the channels-last memory format.

    Args:
        module: The PyTorch model, which is copied.
        x: The input batch [B, C, H, W].
        dtype: "bfloat16", which uses autocast, or "float32", which uses oneDNN on a CPU.
        use_compile: Whether to apply `torch.compile`.
    """
    module = _copy_as_channels_last(module, torch.float32)
    if dtype != "bfloat16" and not ON_GPU:
        module = _replace_linear_with_onednn(module)
    module.train()
    optimizer = torch.optim.AdamW(module.parameters(), 1e-5, fused=True)
    forward = torch.compile(module, dynamic=False) if use_compile else module
    x = x.to(DEVICE, memory_format=torch.channels_last)

    def run_step() -> None:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=dtype == "bfloat16"):
            loss = _get_logits(forward(x)).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        _synchronize_device()

    return run_step
