import pytest

from tests.backends.triton.host import hosted


@pytest.fixture(scope="module")
def device():
    """A GPU, or the interpreter with the tiles that a GPU gets."""
    with hosted(wide_tiles=False) as name:
        yield name
