"""The usual names of splits, which folders of images and files of texts share."""

import pytest

from official.utils import InputError
from official.utils.data import split_names


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("training evaluation", "training evaluation -"),
        ("training validation evaluation", "training validation evaluation"),
        ("Train dev test", "Train dev test"),
        ("seg_train seg_test seg_pred", "seg_train - seg_test"),
        ("training_set test_set", "training_set - test_set"),
        ("train dev_old train_small", "train - -"),
        ("bullet_train freight_train test_tube medieval", "- - -"),
        ("train_v2.csv sample_submission_v2.csv", "train_v2.csv - -"),
        ("train.csv.gz dev.csv test.zip", "train.csv.gz dev.csv -"),
    ],
)
def test_splits_are_found_by_their_usual_names(names, expected):
    ends = (".csv", ".csv.gz") if "." in names else ("",)
    found = [split_names.find("", names.split(), split, ends) for split in split_names.WORDS]
    assert [path or "-" for path in found] == expected.split()


def test_two_names_for_one_split_are_refused():
    with pytest.raises(InputError, match="both d/val and d/validation exist"):
        split_names.find("d", ["val", "validation"], "validation")
