from tests.mil_lower.generation.conftest import package  # noqa: F401
