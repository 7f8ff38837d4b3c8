import gc
import os

import moejit
import pytest
import torch

# At the default threshold, collections while transformers is imported take a tenth of the run.
gc.set_threshold(100_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def small_plans(tmp_path_factory):
    """Compiles little, and leaves the user's cache alone. A larger call still gets its plan."""
    cache = os.environ.get("MOEJIT_CACHE_DIR") or tmp_path_factory.mktemp("cache")
    moejit.configure(max_tokens=16, tune=False, cache_dir=cache)
