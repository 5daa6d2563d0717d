import pytest

from benchmarks.random_model import SHAPES, save_random_model

SMALL_SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 8}


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(
            SHAPES, "small", SMALL_SHAPE | {"num_hidden_layers": 5, "initializer_range": 0.2}
        )
        return save_random_model("small", tmp_path_factory.mktemp("small"), "cpu")
