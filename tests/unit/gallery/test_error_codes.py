"""Errors have codes, and keep their command-line advice separate from the cause."""

import pickle

from rangegate.common.errors import ErrorCode
from rangegate.gallery.errors import NotFoundError, RefusedError
from rangegate.web.error_body import build_error_body


def test_class_provides_default_code():
    assert NotFoundError("no such person").fault == ("not_found", "no such person", "")


def test_code_and_advice_reach_rest_body_from_worker_process():
    error = RefusedError("duplicate", code=ErrorCode.FACE_ALREADY_ENROLLED, advice="; use --twin")
    error = pickle.loads(pickle.dumps(error))
    assert str(error) == "duplicate; use --twin"
    assert build_error_body(error.fault) == {
        "detail": "duplicate; use --twin",
        "code": "face_already_enrolled",
        "cause": "duplicate",
    }
