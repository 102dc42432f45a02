import functools
import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Each collection of garbage would otherwise walk all that torch and transformers have imported."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def _forget_seeds_and_ranks():
    """Lightning leaves them in the environment, where they would reach a later test's loader workers, or lm-eval."""
    yield
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE"):
        os.environ.pop(name, None)


@pytest.fixture(scope="session")
def shared():
    """The folder of reference data that lies beside the checkout."""
    path = Path(__file__).resolve().parents[2] / "shared"
    if not path.is_dir():
        absent = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        absent(f"the reference data is not at {path}")
    return path


@pytest.fixture(scope="session")
def hub():
    """`hub(name)` is that Hugging Face model's name, once it is known that the hub or its cache has it."""
    from huggingface_hub import hf_hub_download

    @functools.cache
    def problem(name):
        try:
            hf_hub_download(name, "config.json")
        except Exception as error:
            return f"{name} cannot be fetched: {error!r:.200}"

    return lambda name: pytest.skip(problem(name)) if problem(name) else name


def pytest_itemcollected(item):
    if item.get_closest_marker("slow_after_first") and any(item.callspec.indices.values()):
        item.add_marker(pytest.mark.slow)
