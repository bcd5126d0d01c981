import numpy as np
import pytest

from rangegate.reporting.evaluation.breakdown import group_attempts, select_breakdown_columns
from rangegate.reporting.evaluation.dataset import DatasetError, read_dataset

PROBES = ["ada/1", "ada/2", "bob/1", "bob/2", "cy/1", "cy/2", "eve/1", "eve/2"]
TRUTH = "scan,mood,yaw\n" + "".join(
    f"probe/{name}.abs,{'calm' if i % 2 else 'smile'},{i}.5\n" for i, name in enumerate(PROBES)
)


@pytest.fixture
def dataset_directory(tmp_path):
    for name in ["enroll/ada/1", "enroll/bob/1", "enroll/cy/1", *(f"probe/{p}" for p in PROBES)]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"{name}.abs").touch()
    return tmp_path


@pytest.mark.parametrize(
    "text",
    [
        TRUTH,
        "\ufeff" + TRUTH.replace("\n", "\r\n"),
        TRUTH.replace(",", ";").replace(".5", ",5"),
        TRUTH.replace(",", "\t"),
        TRUTH.upper().replace("/", "\\"),
        "Lobby trial\n\n" + TRUTH.replace(",", ", ").replace("probe", "./probe") + ",,\n",
    ],
)
def test_ground_truth_accepts_csv_dialects(dataset_directory, text):
    (dataset_directory / "truth.csv").write_bytes(text.encode())
    dataset = read_dataset(dataset_directory)
    groups = {
        label: np.flatnonzero(members).tolist()
        for column in select_breakdown_columns(dataset)
        for label, members in group_attempts(dataset, column).items()
    }
    assert groups == {
        "calm": [1, 3, 5, 7],
        "smile": [0, 2, 4, 6],
        "0.5 to 1.5": [0, 1],
        "2.5 to 3.5": [2, 3],
        "4.5 to 7.5": [4, 5, 6, 7],
    }


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"file,yaw\n", "no column named scan"),
        (b"scan,yaw\nelsewhere.abs,1\n", "names no probe"),
        (b"scan,yaw\nprobe/ada/1.abs,1,5\n", "row 2 has more cells"),
        (b"scan,yaw\nprobe/ada/1.abs,1\nprobe/ada/1.abs,2\n", "row 3 contradicts"),
        (TRUTH.encode("utf-16"), "not UTF-8"),
    ],
)
def test_invalid_ground_truth_raises_dataset_error(dataset_directory, content, cause):
    (dataset_directory / "truth.csv").write_bytes(content)
    with pytest.raises(DatasetError, match=cause):
        read_dataset(dataset_directory)


def test_multi_frame_attempt_has_one_subject(dataset_directory):
    assert [attempt.person for attempt in read_dataset(dataset_directory, 2).attempts] == [
        "ada",
        "bob",
        "cy",
        "eve",
    ]
    with pytest.raises(DatasetError, match="ada has 2 probes"):
        read_dataset(dataset_directory, 4)
