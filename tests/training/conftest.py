import pytest


def pytest_collection_modifyitems(items):
    for item in items:
        if "training" in item.path.parts:
            # torchdata 0.11 calls a function that torch has deprecated, and some tests start more
            # loader workers than a small machine has cores.
            item.add_marker(
                pytest.mark.filterwarnings("ignore:'set_vital'", "ignore:This DataLoader")
            )
