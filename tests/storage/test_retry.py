"""gcsfs and adlfs are no dependencies, so their errors are made here in the shapes of theirs."""

from types import SimpleNamespace

import pytest

from pipeline.errors import RefusedError
from pipeline.storage.retry import lasting_kind


def error(name="Error", **attributes):
    return type(name, (Exception,), attributes)()


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (OSError("Forbidden: b/bucket/o\nno storage.objects.list access"), RefusedError),
        (error("HttpError", code=401), RefusedError),
        (error("HttpError", code=503), None),
        (error("HttpResponseError", response=SimpleNamespace(status_code=403)), RefusedError),
        (error("HttpResponseError", response=SimpleNamespace(status_code=500)), None),
        (error("ClientAuthenticationError", response=None), RefusedError),
        (error("ServiceRequestError", response=None), None),
        (OSError("Connection lost"), None),
    ],
)
def test_denied_access_to_gs_and_az_lasts_and_their_outages_pass(fault, kind):
    assert lasting_kind(fault) is kind
