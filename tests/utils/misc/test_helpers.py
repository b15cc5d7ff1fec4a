import numpy as np
import pytest

from official.utils.misc.distribution_utils import per_device_batch_size
from official.utils.misc.model_helpers import past_stop_threshold


def test_past_stop_threshold():
    assert past_stop_threshold(0.5, np.float32(0.5)) is True
    assert past_stop_threshold(0, -0.1) is False
    assert past_stop_threshold(None, 1) is False
    for arguments in (("0.5", 1), (0.5, "1"), (0.5, None)):
        with pytest.raises(ValueError, match="must be a number"):
            past_stop_threshold(*arguments)


def test_per_device_batch_size():
    assert [per_device_batch_size(147, gpus) for gpus in (0, 1, 7)] == [147, 147, 21]
    with pytest.raises(ValueError, match="--batch_size=145"):
        per_device_batch_size(147, 5)
    with pytest.raises(ValueError, match="--batch_size=4"):
        per_device_batch_size(3, 4)
