import pytest

from tests.lookup.till import Till, starts


@pytest.fixture
def till(db):
    starts.clear()
    return Till.ref("t1")
