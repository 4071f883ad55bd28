import functools

import pytest

from tests.vision.checkpoints import write_vision_checkpoint


@pytest.fixture(scope="session")
def vision_checkpoint(tmp_path_factory):
    """From a family's name to a folder that all tests share, and so none may change."""
    return functools.cache(lambda family: write_vision_checkpoint(tmp_path_factory.mktemp(family), family))
