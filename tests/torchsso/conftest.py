import pytest

from tests.support import TORCHSSO_BACKENDS


@pytest.fixture(params=TORCHSSO_BACKENDS)
def backend(request):
    return request.param
