import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_on_the_best_device(request):
    pytest.importorskip("triton")
    request.getfixturevalue("exact_fp8_rounding")
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        yield


# The interpreter gets bfloat16 products wrong.
@pytest.fixture(params=["float32", "bfloat16" if torch.cuda.is_available() else "float16"])
def dtype(request):
    return getattr(torch, request.param)
