import pytest

from tests.fuzz.targets import NAMES, run_round


@pytest.mark.kernels
@pytest.mark.parametrize("name", NAMES)
def test_a_short_seeded_run(name):
    for seed in range(100):
        run_round(name, seed)
