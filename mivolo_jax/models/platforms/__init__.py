"""Implementations of the operations in `ops`, which selects among them and documents them.

`reference` runs on every platform. The other modules are faster on one platform. Architectures
call `ops`, and never import these modules.
"""
