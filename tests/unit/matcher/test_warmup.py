"""After the warm-up, matching compiles no kernel."""

import gc
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from numba.core.dispatcher import Dispatcher

from rangegate.matcher.multi_frame import MultiFrameAttempt
from rangegate.matcher.scoring.thresholds import Budget
from rangegate.matcher.search.gallery import Gallery
from rangegate.matcher.templates.template import Template
from rangegate.matcher.warmup import warm_up_recognizer
from tests.support.recognizers import load_embedding_recognizer


def list_loaded_kernels():
    kernels = [instance for instance in gc.get_objects() if isinstance(instance, Dispatcher)]
    return {f"{kernel.__name__}{types}" for kernel in kernels for types in kernel.signatures}


def list_kernels_loaded_after_warm_up(serialized_templates, scans):
    warm_up_recognizer(recognizer := load_embedding_recognizer())
    warmed_kernels = list_loaded_kernels()
    gallery = Gallery(lambda subject_id: Template.from_bytes(serialized_templates[subject_id]))
    for subject_id in range(len(serialized_templates)):
        gallery.upsert_subject(
            subject_id, recognizer.build_index_features(gallery.get_template(subject_id))
        )
    for scan in scans:
        [face], attempt = recognizer.locate_faces(scan), MultiFrameAttempt(recognizer)
        for claimed_id in None, None, 0:
            attempt.add_frame(face, gallery, Budget(thorough=True), claimed_id)
    return list_loaded_kernels() - warmed_kernels


def test_warm_up_loads_every_kernel_that_matching_uses(models, templates, simulate_capture):
    scans = [
        simulate_capture(subject_id, sensor, color=color, yaw=yaw).scan
        for sensor in ("vivid", "stereo", "tof")
        for subject_id, color, yaw in ((0, True, 0), (1, False, 40), (12, True, 20))
    ]
    serialized_templates = [template.to_bytes() for template in templates]
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        assert (
            executor.submit(list_kernels_loaded_after_warm_up, serialized_templates, scans).result()
            == set()
        )
