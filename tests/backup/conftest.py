import pytest


@pytest.fixture
def repo(home):
    return f"{home}/repo"
