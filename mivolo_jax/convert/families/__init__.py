"""The PyTorch conversion of each model family: tensor names, inference of the `Spec`, and export.

Most error messages in this package start with a verb ("is a variant with ..."), because
`loading.convert_tensor_file` prepends the file's path.
"""
