from tests.serving.conftest import digits_version, version  # noqa: F401
