"""The tasks that read a text in one call."""

from __future__ import annotations

from typing import Any

from mil_lower.answering.task import Task

TASKS: dict[type, type[Task[Any, Any]]] = {}
