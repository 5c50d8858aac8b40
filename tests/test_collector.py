import gc

import pytest

from autopar.collector import collector_paused


def test_only_the_outermost_pause_resumes_even_after_an_error():
    with pytest.raises(KeyError), collector_paused():
        with collector_paused():
            pass
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled()
