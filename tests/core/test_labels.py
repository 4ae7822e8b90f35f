import pytest

from fleet_core.errors import InputError
from fleet_core.labels import MAX_LABELS, check_labels, column_key, label_key
from fleet_core.messages import Sample, Workload, decode_sample, encode


def sample(**fields):
    return Sample(v=1, epoch="e", seq=1, oldest=1, boot="b", start_ms=0, end_ms=1000, **fields)


@pytest.mark.parametrize("text", ["cost_centre", " Cost Centre ", "COST-CENTRE", "cost.centre"])
def test_spellings_of_a_key_are_one(text):
    assert label_key(text) == column_key(f"Label {text}") == "cost_centre"


@pytest.mark.parametrize("text", ["Team", "day", "busy_cost", "severity", "", "9th", "é", "k" * 64])
def test_a_key_that_would_clash_or_not_travel_is_refused(text):
    with pytest.raises(InputError, match="cannot name a label"):
        label_key(text)


def test_other_columns_are_not_labels():
    assert [column_key(name) for name in ("label", "labels", "team")] == [None] * 3


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ({"Project": "a", "project": "b"}, "given twice"),
        ({"project": "a" * 201}, "over 200 characters"),
        ({f"k{n}": "v" for n in range(17)}, "at most 16"),
    ],
)
def test_configured_labels_past_a_limit_are_refused(labels, cause):
    with pytest.raises(InputError, match=cause):
        check_labels(labels)


def test_a_sample_without_labels_does_not_mention_them():
    assert b"labels" not in encode(sample(workloads=(Workload("chat"),)))


def test_labels_past_the_limits_are_folded_and_the_sample_stands():
    many = {f"k{n:03}": "v" for n in range(500)}
    odd = {"Cost Centre": " 42 ", "team": "x", "essay": "a" * 201, "empty": ""}
    got = decode_sample(encode(sample(labels=many, workloads=(Workload("chat", labels=odd),))))
    assert list(got.labels.values()) == ["v"] * MAX_LABELS + ["other"] * 48
    assert got.workloads[0].labels == {"cost_centre": "42", "essay": "other"}
