"""Updates an accepted person's template from the accepted frame, after the event is published."""

import structlog

from rangegate.common.timestamps import get_current_timestamp
from rangegate.gallery.index import GalleryIndex, compute_index_features
from rangegate.gallery.repositories.models import Person
from rangegate.gallery.sqlite.store import Store
from rangegate.matcher.detection.face import Face
from rangegate.matcher.template_update import propose_template_update

# Between one person's updates, so that one visit cannot use up the views that a template may gain.
MIN_UPDATE_INTERVAL_S = 3600

log = structlog.get_logger()


def update_template(store: Store, index: GalleryIndex, person: Person, face: Face) -> None:
    """Add `face` to the template of `person` if it qualifies. A failure is only logged."""
    recognizer, updates = index.recognizer, store.template_updates
    try:
        last_time = updates.get_update_time(person.row_id) or ""
        if not recognizer.embedding_model or last_time > get_current_timestamp(
            -MIN_UPDATE_INTERVAL_S
        ):
            return
        enrollment = index.load_enrollment(person)
        current = index.gallery.get_template(person.row_id)
        if update := propose_template_update(face, enrollment, current, recognizer):
            template, novelty = update
            features = compute_index_features(template, recognizer)
            detail = {"adds": novelty.value, "views": template.total_view_count}
            if updates.save_update(person, template.to_bytes(), features, **detail):
                log.info("template updated", person_id=person.id, **detail)
    except Exception:
        log.exception("template update failed", person_id=person.id)
