"""What only a real GPU shows: its kernels, half precision and memory. The other folders run there in float32."""

import pytest

from tests.support.runs import DEVICE


@pytest.fixture(scope="session", autouse=True)
def needs_cuda():
    if DEVICE != "cuda":
        pytest.skip("needs CUDA")
