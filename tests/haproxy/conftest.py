from collections.abc import AsyncIterator

import pytest

from tests.haproxy.lab import Lab
from tests.rig.dialects import HAPROXYTECH, Dialect


@pytest.fixture
def dialect() -> Dialect:
    return HAPROXYTECH


@pytest.fixture
def control() -> bool:
    return False


@pytest.fixture
async def lab(haproxy_binary: str, dialect: Dialect, control: bool) -> AsyncIterator[Lab]:
    lab = Lab(haproxy_binary, dialect, control=control)
    try:
        await lab.lead()
        yield lab
    finally:
        await lab.close()
