"""Pure Flax modules, which perform no I/O and read no configuration files.

Docstrings and einsum subscripts in this package use one letter per axis:

    B     batch
    H, W  grid height and width (Y and X for a second grid)
    T, S  query tokens and key tokens
    N     attention heads
    D     channels per head
    C, O  input and output channels
    K     side length of a convolution kernel
    P, Q  the nine output and input positions of a 3x3 outlook window

`dtype` is always the compute dtype, in which matrices are multiplied. Everything else is computed
in the accumulation dtype, which is at least float32: see `precision`.

A "view" is one named image input of a model, such as "face" or "body".
"""
