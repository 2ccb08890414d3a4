"""Fused Triton kernels, one file per operation of `models.fused.operations`.

Every kernel file has these functions. `inputs` is a tuple of arrays whose first axis is the batch,
`weights` is a dict of arrays, and `options` are the operation's static arguments.

    list_launch_configs(inputs, weights, **options)
        The launch configurations that support these shapes, if any. The first is the default.
    run_forward(config, inputs, weights, **options)
        The operation's result.

A file with a backward pass also has:

    run_training_forward(config, inputs, weights, **options)
        The result, and the arrays that `run_backward` needs.
    run_backward(config, saved, cotangent, **options)
        The gradients of `inputs` and of `weights`.

A program is Triton's term for one thread block. `kernel_ptr` points to a layer's weight matrix,
which Flax calls its "kernel". `mivolo_jax.models` defines the axis letters.

Matmuls take 16-bit operands. Accumulators, norms, softmax and the residual stream are float32.
No kernel uses atomics, so results are deterministic. Row counts are run-time arguments, so one
compiled kernel handles every batch size. `d_x` is the gradient of the loss with respect to `x`.
"""
