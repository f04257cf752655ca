"""Prints the versions of Python and of the frameworks that it has, importing none of them."""

import json
import platform

PACKAGES = ("torch", "torch_xla", "torch_npu", "deepspeed", "jax", "jaxlib", "mlx", "mindspore")


def installed() -> "dict[str, str]":
    try:
        from importlib import metadata
    except ImportError:  # before Python 3.8
        return {}
    found = {}
    for name in PACKAGES:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return found


print(json.dumps([platform.python_version(), installed()]))
