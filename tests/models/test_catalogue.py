import pytest

from autopar.models.catalogue import CONFIGS
from autopar.models.training import Model

# The sizes of the released checkpoints, which the names only round. Those of Llama are for version 3.1.
PUBLISHED = {
    "gpt2": 124_439_808,
    "gpt2-medium": 354_823_168,
    "gpt2-large": 774_030_080,
    "gpt2-xl": 1_557_611_200,
    "llama3-8b": 8_030_261_248,
    "llama3-70b": 70_553_706_496,
    "llama3-405b": 405_853_388_800,
}


@pytest.mark.parametrize("name", CONFIGS)
def test_the_parameter_count_is_the_published_one(name):
    assert Model.of(CONFIGS[name]).parameter_count == PUBLISHED[name]
