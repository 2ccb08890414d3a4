"""Validation of a weights file's settings: each is applied, explicitly ignored, or rejected.

A setting is a key and value stored with the weights, such as a config entry or a training argument.
Error messages start with a verb ("is a variant with ..."): the caller prepends the file's path.
"""
