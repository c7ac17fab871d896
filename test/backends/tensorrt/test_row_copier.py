import numpy as np
import pytest

from tkdnn_ros.backends.tensorrt.row_copier import RowCopier, RowCopy

SOURCE = np.random.default_rng(0).integers(0, 256, (400, 3000), np.uint8)


@pytest.fixture(params=[1, 4])
def copier(request):
    copier = RowCopier(request.param)
    yield copier
    copier.close()


def test_each_copy_is_whole_when_it_is_reported(copier):
    for _ in range(20):
        copies = [RowCopy(SOURCE, np.arange(at, 400, 8), np.zeros((50, 3000), np.uint8), at) for at in range(8)]
        whole = {copy.offset: (copy.target == SOURCE[copy.offset :: 8]).all() for copy in copier.run(copies)}
        assert whole == dict.fromkeys(range(8), True)


def test_a_failed_copy_reaches_the_caller(copier):
    good, bad = (RowCopy(SOURCE, np.arange(5), np.zeros((rows, 3000), np.uint8), 0) for rows in (5, 4))
    with pytest.raises(ValueError, match="output array"):
        list(copier.run([good, bad]))
