"""The models' blocks as fused operations, each with several implementations to choose from.

`operations` defines what each one computes, and `blocks` substitutes them for the models' Flax
layers. `choices` maps each operation to an implementation, `dispatch` runs that implementation, and
`table` stores the choices on disk.
"""
