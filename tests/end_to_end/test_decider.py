"""The recognition service against a gallery that changes or is corrupt."""

import pytest

from rangegate.daemon.config import Config
from rangegate.daemon.pipeline.authorization import authorize_outcome
from rangegate.daemon.pipeline.recognition import RecognitionService
from rangegate.drivers.formats import read_frame
from rangegate.gallery import enroller
from rangegate.gallery.administration import Administration
from rangegate.gallery.errors import RefusedError
from rangegate.gallery.location import Location
from rangegate.gallery.sqlite.store import Store, create_store
from tests.support.recognizers import BASELINE_RECOGNIZER


@pytest.mark.parametrize("change", ["removed", "replaced", "restricted"])
def test_gallery_change_during_matching_rejects(state_directory, dataset, accepted_probes, change):
    scan, person = accepted_probes[0]
    with Store(state_directory) as store:
        service = RecognitionService(store, BASELINE_RECOGNIZER, Config())
        outcome = service.decide_offline(read_frame(scan))
        assert authorize_outcome(outcome, store, Config()).accepted_subject.name == person
        if change == "removed":
            store.people.remove_person(person)
        elif change == "replaced":
            other_scan = str(dataset / "enroll/p0002/view0.depth.png")
            Administration(store, "olga").enrol(
                person, [other_scan], BASELINE_RECOGNIZER, replace=True, twin=True
            )
        else:
            Administration(store, "olga").set_rules(person, valid_until="2000-01-01")
        rejected_outcome = authorize_outcome(outcome, store, Config())
    assert (rejected_outcome.decision, rejected_outcome.reason) == ("reject", "not_authorized")


def test_empty_gallery_rejects_as_unknown(tmp_path, accepted_probes):
    create_store(tmp_path)
    with Store(tmp_path) as store:
        service = RecognitionService(store, BASELINE_RECOGNIZER, Config())
        assert service.decide_offline(read_frame(accepted_probes[0][0])).reason == "unknown"


@pytest.mark.parametrize("history", ["never enrolled", "removed", "removed meanwhile"])
def test_replace_never_restores_removed_person(
    state_directory, frontal_scans, monkeypatch, history
):
    locate_views = enroller.locate_view_faces
    with (
        Location(state_directory).administer("olga") as admin,
        Store(state_directory) as other_store,
    ):

        def remove_then_locate(*arguments):
            other_store.people.remove_person("p0000")
            return locate_views(*arguments)

        if history == "never enrolled":
            person = admin.enrol(
                "ada", frontal_scans[:1], BASELINE_RECOGNIZER, replace=True, twin=True
            )
            assert person.name == "ada"
            return
        if history == "removed":
            admin.remove("p0000")
        else:
            monkeypatch.setattr(enroller, "locate_view_faces", remove_then_locate)
        with pytest.raises(RefusedError, match="removed"):
            admin.enrol("p0000", frontal_scans[:1], BASELINE_RECOGNIZER, replace=True)
        assert other_store.people.find_person("p0000") is None


def test_corrupt_template_affects_only_its_subject(state_directory, accepted_probes):
    """In a large gallery, a template is first read when a probe shortlists it."""
    with Store(state_directory) as store:
        store.database.run("UPDATE templates SET sealed = zeroblob(99) WHERE person = 2")
        service = RecognitionService(store, BASELINE_RECOGNIZER, Config())
        for scan, person in accepted_probes:
            outcome = service.decide_offline(read_frame(scan))
            name_or_reason = (
                outcome.accepted_subject.name if outcome.accepted_subject else outcome.reason
            )
            assert name_or_reason == ("unknown" if person == "p0001" else person)
        assert service.index.corrupt_subjects == {2: "p0001"}
