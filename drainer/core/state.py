"""What one leader leaves for the next. It lives in drainer's namespace, where no tenant can forge it."""

from typing import Literal

from pydantic import Field

from drainer.core.objects import Model
from drainer.core.writes import Claim


class State(Model):
    version: Literal[1] = 1
    claims: frozenset[Claim] = frozenset()
    # Backends with missing servers that a reload has been tried for, as (replica UID, backend).
    reloaded_for: frozenset[tuple[str, str]] = frozenset()
    # Ingress addresses that a Service or Node has held, and since when none has (None: one does now).
    addresses: dict[str, float | None] = Field(default_factory=dict)
