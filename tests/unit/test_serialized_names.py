"""Pin the names that are stored on disk, sent to the control socket, or covered by a MAC.

A failure means that existing data or clients would break. To rename an attribute, keep its stored
name with `msgspec.field(name=...)` or `npz_keys`, and leave the expected names here unchanged.
"""

from pathlib import Path

import msgspec
import numpy as np
import pytest

from rangegate.daemon.control import messages
from rangegate.daemon.control.curve import ClientKey
from rangegate.daemon.events import messages as events
from rangegate.daemon.events.capture_quality import FacesSeen
from rangegate.daemon.pipeline.recording import RecordedAttempt
from rangegate.gallery.access.rules import Rules, Schedule
from rangegate.gallery.crypto import keys
from rangegate.gallery.enrollment import PendingTemplate
from rangegate.gallery.postgres.credential import Credential
from rangegate.gallery.repositories.audit import AuditRecord
from rangegate.gallery.repositories.database import GalleryCounters
from rangegate.gallery.repositories.groups import Group
from rangegate.gallery.repositories.models import Consent, ErasedDigests
from rangegate.gallery.repositories.settings import Retention
from rangegate.gallery.sqlite.backup import BackupHeader
from rangegate.matcher import model
from rangegate.matcher.scoring.thresholds import ValidatedThreshold
from rangegate.matcher.templates import template

MODEL_DIRECTORY = Path(model.__file__).parent / "data"
EVENT_FIELDS = "schema epoch seq checkpoint source time"

STRUCT_FIELDS = {
    # Stored on disk.
    template.StoredSurface: "deflated landmarks views noise_mm roughness_mm",
    template._Sections: "surface smile color pictures scans infrared_crops",
    keys._RetiredAuditKey: "audit last_record",
    keys._KeyHistory: "names frames envelopes retired",
    Credential: "user password site_key door next_site_key stolen_roles door_roles",
    Schedule: "hours zone",
    BackupHeader: "format key time salt",
    Consent: "time by reference",
    ErasedDigests: "name_words staff_number former_names other_digests sealed_key",
    ClientKey: "server_key public_key secret_key",
    RecordedAttempt: (
        "scan time shape valid points color changes claimed claimed_id card person reason walker"
        " person_id infrared color_frame"
    ),
    # Control replies.
    messages.Reply: "result error code advice",
    messages.WalkTestResult: "reason taken_for hint at_panel taken_for_id",
    messages.RecordingSummary: "id time reason",
    messages.RecordedFrame: "frame budget claimed_id",
    # Events, which are also control replies and audit details.
    events.Decision: (
        f"{EVENT_FIELDS} id scan expires decision person person_id card reason stage hint"
        " elapsed_ms"
    ),
    events.Status: (
        f"{EVENT_FIELDS} state problem problem_codes people control guidance faces turn removals"
        " streaming"
    ),
    events.FacePosition: "x y distance_mm",
    events.Guidance: "face hint",
    events.PanelSignal: "light buzzer",
    FacesSeen: "count distance_mm spacing_mm noise_mm colored clipped",
}

# The tag and the fields of each control request, by its type.
REQUEST_FIELDS = {
    messages.ClockRequest: ("now", ""),
    messages.StatusRequest: ("status", ""),
    messages.CatchUpRequest: ("catch_up", "epoch after"),
    messages.TriggerRequest: ("trigger", "deadline"),
    messages.ClaimRequest: ("present", "deadline card person"),
    messages.PanelReport: ("panel", "problem light buzzer sent last problem_code"),
    messages.EnrollRequest: (
        "enroll",
        "deadline person replace twin consent valid_until retain_until checkpoints one_view draft",
    ),
    messages.CaptureViewRequest: ("view", "sitting"),
    messages.CancelEnrollmentRequest: ("cancel", "sitting"),
    messages.WalkTestRequest: ("walk", "deadline step person stranger"),
    messages.RemovePersonRequest: ("remove", "deadline person"),
    messages.ListRecordingsRequest: ("recordings", "person"),
    messages.GetRecordingRequest: ("recording", "person recording"),
    messages.GetTemplateUpdateRequest: ("template_update", "person"),
}

TAGGED_RESULT_FIELDS = {
    messages.EnrollmentPrompt: ("prompt", "sitting view views say problem"),
    messages.EnrollmentResult: ("enrolled", "person views person_id"),
    PendingTemplate: ("draft", "template version signature views basis warnings"),
}

# These names are SQL columns or audit log keys, and their order is an input of the MACs.
NAMED_TUPLE_FIELDS = {
    Rules: (
        "enabled card valid_from valid_until schedule checkpoints retain_until staff_number group"
    ),
    AuditRecord: (
        "id time kind epoch seq person detail previous mac salt erasure person_id person_mac"
    ),
    GalleryCounters: "epoch seq revision audit_head key_fingerprint",
    Group: "name checkpoints schedule changed",
    Retention: "audit_days recording_days",
    ValidatedThreshold: "claimed share gallery_size threshold",
}

NPZ_KEYS = {
    model.RangeDetector: ("detector.npz", "first second third"),
    model.MorphableModel: (
        "faces.npz",
        "extended_mean inside modes rough_variance variance anchors",
    ),
    model.FaceClassifier: ("verifier.npz", "weights"),
    model.ResidualModel: ("likeness.npz", "signature smile factors variance region_variance"),
    model.ScoreCalibration: (
        "calibration.npz",
        "wide_weights wide_levels local_weights local_levels appearance_weights appearance_levels"
        " view_correlation",
    ),
    model.EmbeddingCalibration: (
        "photographs.npz",
        "synthetic_discriminant reference_norms impostor_mean_cosines impostor_quantiles min_norm",
    ),
    model.OcclusionClassifier: ("occlusion.npz", "hidden_weights output_weights"),
}


def get_encoded_names(struct_type):
    return [field.encode_name for field in msgspec.structs.fields(struct_type)]


@pytest.mark.parametrize("struct_type", STRUCT_FIELDS)
def test_struct_field_names_are_stable(struct_type):
    assert get_encoded_names(struct_type) == STRUCT_FIELDS[struct_type].split()


@pytest.mark.parametrize("request_type", REQUEST_FIELDS)
def test_request_tag_and_field_names_are_stable(request_type):
    expected_tag, expected_names = REQUEST_FIELDS[request_type]
    config = request_type.__struct_config__
    assert (config.tag_field, config.tag) == ("op", expected_tag)
    # Requests are encoded as maps, so the field order is not significant.
    assert sorted(get_encoded_names(request_type)) == sorted(expected_names.split())


@pytest.mark.parametrize("result_type", TAGGED_RESULT_FIELDS)
def test_result_tag_and_field_names_are_stable(result_type):
    expected_tag, expected_names = TAGGED_RESULT_FIELDS[result_type]
    config = result_type.__struct_config__
    assert (config.tag_field, config.tag) == ("type", expected_tag)
    assert get_encoded_names(result_type) == expected_names.split()


@pytest.mark.parametrize("tuple_type", NAMED_TUPLE_FIELDS)
def test_named_tuple_field_order_is_stable(tuple_type):
    assert list(tuple_type._fields) == NAMED_TUPLE_FIELDS[tuple_type].split()


@pytest.mark.parametrize("component_type", NPZ_KEYS)
def test_model_component_file_name_and_keys_are_stable(component_type, tmp_path):
    filename, expected_keys = NPZ_KEYS[component_type]
    component_type.load(MODEL_DIRECTORY).save(tmp_path)
    with np.load(tmp_path / filename) as arrays:
        assert arrays.files == expected_keys.split()
