import pytest
from hypothesis import HealthCheck, settings

from nanlab.device import available_devices

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(params=available_devices())
def device(request):
    return request.param
