"""The interface between the score table and the comparators."""

from typing import Protocol


class Comparator[Score](Protocol):
    """Scores one probe against gallery subjects. No comparator calls another."""

    def compare(self, subject_id: int) -> Score:
        """Return the probe's raw score against `subject_id`, or None if there is no usable data.

        The first call may run ICP or the embedding model. That work is memoized.
        """
        ...
