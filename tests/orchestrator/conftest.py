import pytest

from tests.support.fake_parts import FakeParts


@pytest.fixture
def parts(monkeypatch):
    """Scripted engines and trainers with no model, which every `train` and `eval` in this process then uses."""
    return FakeParts(monkeypatch)
