"""The hand-set values that decide whether a probe is accepted. Learned values are in `model`.

Changing one changes scores or decisions, so increment SCORING_VERSION with it. The constants that
define a feature, such as filter widths, stay beside the code that computes the feature.
"""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class DecisionParameters:
    """Each comment gives the value's origin. "Heuristic" marks one that has no derivation."""

    # --- Operating point ---

    # Policy: the loosest target FPIR or FMR that a site may configure.
    max_target_rate: float = 1e-2
    # The thresholds aim at a quarter of the target rate on faces like the training set. The rest
    # covers other faces, and lets a test of finite size confirm the target.
    log_safety_factor: float = math.log(4)
    # Measured: the shape's impostor tail is heavy beyond its quantiles. Above this gallery size,
    # a stage without the embedding gets a further safety factor, of at most the second value.
    max_calibrated_gallery_size: int = 100
    max_large_gallery_safety_factor: float = 4.0
    # Policy: the highest accept rate of an impostor who wears an enrolled subject's image.
    strict_attack_accept_rate: float = 0.01
    # Policy: the same for a template that is not fine and has fewer than this many views. The
    # strict rate would reject its subject about 14 times in 100 more often.
    max_attack_accept_rate: float = 0.05
    min_views_for_strict_attack_rate: int = 3
    # Measured: real impostors pass the shape check up to a fifth more often than simulated ones.
    # At the strict rate, against templates of five views, they pass 2.2 times as often.
    shape_safety_factor: float = 1.25
    strict_shape_safety_factor: float = 2.5

    # --- Decision rule ---

    # ln(100): the rank-1 candidate needs 100 times the odds of the rank-2 candidate.
    min_rank1_margin: float = 4.6
    # Policy: a rank-2 candidate is a twin if only this fraction of galleries hold an impostor who
    # scores as high.
    twin_probability: float = 1e-3
    # Heuristic: the fraction of the target rate for each stage except the strongest available
    # one, which gets the remainder.
    minor_stage_rate_fraction: float = 1 / 8
    # Heuristic: the same where the embedding model runs first. The other stages then save no time,
    # and seldom accept a probe that the embedding stage would not.
    redundant_stage_rate_fraction: float = 1 / 32
    # Heuristic: the part of the embedding stage's fraction that is kept for a second image. It
    # seldom rescues a probe, since both images show the same pose.
    multispectral_rate_fraction: float = 1 / 8
    # Heuristic: a second face within this distance behind the nearest makes the subject unclear.
    min_face_separation_mm: float = 250.0

    # --- Image quality, on a face crop with levels from 0 to 255 ---

    # Heuristic: a face whose highlights and shadows differ by less is blank.
    min_image_contrast: float = 2.5
    # Heuristic: a face whose highlights and contrast are both below these levels is underexposed.
    # Dark skin in good light has more contrast.
    dark_highlight_level: float = 50.0
    dark_contrast: float = 18.0
    # Measured: eyes in deep shadow have 0.2 of the cheeks' brightness, and dark lenses under 0.15.
    min_eye_brightness: float = 0.17
    # Measured: a Kinect's images have a sharpness above 0.24, and about 0.2 after 3 cm of motion.
    min_sharpness: float = 0.23
    # Measured: a floodlit face has under 0.05 of its brightness in small spots.
    max_dot_contrast: float = 0.06
    # Heuristic: the occlusion classifier's log-odds from which the eyes, or the mouth, count as
    # covered. A beard can resemble a mask, and its wearer must not be locked out.
    min_covered_log_odds: tuple[float, float] = (1.0, 6.0)

    # --- Agreement between an image's landmarks and the 3D anchors ---

    # Heuristic: up to this offset and size ratio, the difference is the landmarks' own error.
    # The second offset is added for a profile, on which the image detector is less precise.
    registered_offset_mm: float = 16.0
    profile_offset_mm: float = 12.0
    registered_scale: float = 1.22
    # Heuristic: the largest offset and size ratio that are corrected. They cover a camera whose
    # color lens is 6 cm from its depth lens, or has a much narrower field of view.
    max_image_offset_mm: float = 65.0
    max_image_scale: float = 1.6

    # --- Preselection ---

    # The length of the candidate list in Lu and Jain's paper.
    preselection_size: int = 30
    # The entries that shape alone selects. Appearance was calibrated on cohorts selected this way.
    shape_preselection_size: int = 20
    # Heuristic: how many of the nearest shapes are reranked by color descriptor.
    color_rerank_count: int = 1000
    # Heuristic: the cosine added per standard deviation of color similarity.
    color_rerank_weight: float = 0.08
    # Heuristic: color and appearance are normalized against a cohort of at least this size.
    min_cohort_size: int = 8
    # Measured: in a cohort of 10 the appearance score has a heavy tail, and in one of 100 not.
    min_reliable_cohort_size: int = 20
    # Heuristic: the impostor mean of the shape cosine, for a gallery too small to estimate it.
    prior_shape_mean_cosine: float = 0.2
    # Heuristic: the weight of a prior mean cosine, as a number of subjects.
    prior_subject_count: int = 4

    # --- Candidate selection and pruning: heuristics that bound the number of ICP runs ---

    # How many candidates each ranking contributes to a stage.
    top_k_preselection: int = 2
    top_k_shape: int = 2
    top_k_embedding: int = 3
    top_k_appearance: int = 2
    # How far below the best cosine a candidate may be.
    candidate_cosine_margin: float = 0.2
    # The fraction of the pruning threshold that a fine probe's shape must reach to continue.
    pruning_threshold_fraction: float = 1 / 3
    # The local stage seldom adds more log-odds than this to a fine probe's borderline score.
    max_local_stage_gain: float = 2.3
    # A claim with a lower shape cosine, and no embedding, is rejected without ICP.
    min_claim_cosine: float = 0.15
    # A candidate with a lower embedding z-score is rejected. One impostor in six scores higher.
    min_embedding_z: float = 1.0

    # --- Capture conditions: the bins in which the calibration was trained ---

    quality_level_edges_mm: tuple[float, ...] = (0.7, 1.25, 2.2)
    pose_bin_edges_deg: tuple[float, ...] = (25.0, 50.0)

    # --- Comparators: heuristics with which the calibration was trained ---

    # Adjacent points have correlated errors, so about this many make one independent sample.
    points_per_independent_sample: float = 4.0
    # By quality level: the fraction of the squared residual around a block that is added to its
    # noise variance. It downweights an open mouth, hair and flying pixels.
    outlier_fractions: tuple[float, ...] = (0.4, 1.0, 1.4, 1.4)
    # Noise grows where the cosine of the surface normal with the view direction is below this.
    grazing_cosine: float = 0.5
    # The standard deviation of the prior on the relative change of scale.
    scale_prior_std: float = 0.1
    # Above this expression probability, the probe is also compared with the enrolled smile.
    smile_probability_threshold: float = 0.5
    # With fewer colored texels, appearance is not compared.
    min_texel_count: int = 200
    # The regularization of the appearance LDA, as a fraction of the mean variance among views.
    lda_ridge_fraction: float = 0.5
    # The weight of the hue z-score, relative to that of luminance detail.
    hue_weight: float = 0.5
    # The weight of the mouth's texels, which an expression moves.
    mouth_texel_weight: float = 0.4

    # --- Score calibration ---

    # Heuristic: the fraction of the control points that must overlap the template.
    min_overlap: float = 0.5
    # If a perfect match has a lower log-likelihood ratio, the scans share hardly a block.
    min_attainable_log_likelihood_ratio: float = 3.0
    # By quality level: four standard deviations of the scale change between mated scans.
    max_scale_changes: tuple[float, ...] = (0.04, 0.05, 0.065, 0.07)
    # Measured: real beards and glasses give some impostors a higher appearance z-score than any
    # simulated impostor reaches, so it is capped.
    max_appearance_z: float = 5.0
    # Measured: impostors reach a fused appearance score five times as often as those in training,
    # except on coarse, frontal scans. So on the others, this much is subtracted.
    appearance_margin_z: float = 0.4
    # A probe with a lower LDA norm (on coarse, on fine range data) is unusually near the mean face,
    # whose norm is about 4. Its shape z-score falls linearly, by `mean_face_penalty_z` at norm 0.
    # With these values the mean face is accepted no more often than an impostor.
    min_distances_from_mean: tuple[float, float] = (6.0, 8.0)
    mean_face_penalty_z: float = 2.0

    # The weight of the image's z-score, relative to the shape's: the ratio of their separations of
    # mated from impostor pairs, about 6 standard deviations against 3.5 on a coarse camera.
    image_weight: float = 1.7
    # Measured, and rounded up: the correlation among real impostors of those two z-scores, and of
    # the z-scores of a probe's two images.
    image_shape_correlation: float = 0.2
    channel_correlation: float = 0.6

    # --- Suspected attacks ---

    # Heuristic: a shape below this z-score contradicts a matching image. Seven impostors in ten
    # score lower.
    contradicting_shape_z: float = 0.5
    # Heuristic: further off-axis, a subject's own shape may score as low.
    max_suspected_attack_angle_deg: float = 35.0

    # --- Multi-frame attempts ---

    # The mean is tested after every frame, which about doubles an impostor's accept probability.
    multi_frame_rate_fraction: float = 0.5
    # Heuristic: the fraction of the pruning threshold that applies to a single frame.
    multi_frame_pruning_fraction: float = 0.7
    # Heuristic: frames within this angle have correlated errors, so they count as one view.
    min_view_separation_deg: float = 28.0
    # Heuristic: frames whose shape vectors have a lower cosine may show two subjects.
    min_same_subject_cosine: float = 0.3
    # Heuristic: a frame's weight is multiplied by these per quality level and per pose bin, so
    # that the first, distant frames of an attempt soon stop mattering.
    quality_level_weight_decay: float = 0.25
    pose_bin_weight_decay: float = 0.5

    # --- Enrollment ---

    # Policy: the FMR at which a view is verified and fused into the template.
    view_verification_fmr: float = 1e-4
    # Policy: an off-axis or smiling view that matches only at this FMR is excluded without error.
    view_discard_fmr: float = 1e-2
    # Policy: the rate at which a new subject's view may match any subject in the gallery, and
    # the FMR at which every other compared view must confirm that match.
    duplicate_check_fpir: float = 5e-4
    duplicate_confirmation_fmr: float = 1e-3
    # Heuristic: how many views, and candidates per ranking, the duplicate check compares.
    duplicate_check_view_count: int = 2
    duplicate_check_candidate_count: int = 3
    # An operator supervises enrollment, so a shape score just above the median impostor's suffices.
    # At the checkpoint's limit, frequently rejected subjects could never add the view they need.
    enrollment_shape_fmr: float = 0.4
    # Heuristic: the largest off-axis angle of a new template's first view.
    max_first_view_angle_deg: float = 45.0

    # --- Template updates ---

    # Policy: the z-scores that a view must reach against the enrolled template. One impostor in
    # 1,000 reaches that of the shape, and one in 10,000 that of an image.
    min_update_shape_z: float = 3.1
    min_update_image_z: float = 3.7
    # Policy: how many views a door may add to a template.
    max_learned_views: int = 4
    # Heuristic: a view adds a pose if this fraction of its blocks has this many times the
    # template's precision.
    min_new_surface_fraction: float = 0.12
    min_precision_gain: float = 3.0
    # Heuristic: it adds a light if its quadrants' log brightness is this far from every crop's.
    min_lighting_change: float = 0.6


PARAMETERS = DecisionParameters()
