"""These tests import Triton, so they are collected only with `-m kernels`."""


def pytest_ignore_collect(collection_path, config):
    return config.option.markexpr != "kernels" or None
