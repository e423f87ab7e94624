import pytest

from tests.contract.model_factories import MODEL_FACTORIES


@pytest.fixture(params=MODEL_FACTORIES)
def make_net(request):
    return MODEL_FACTORIES[request.param]
