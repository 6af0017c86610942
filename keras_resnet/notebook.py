# SHIM: delete this file, and its layer in pyproject.toml.
