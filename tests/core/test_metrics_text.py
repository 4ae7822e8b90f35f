import math

from hypothesis import given
from hypothesis import strategies as st

from fleet_core.metrics.text import parse


def test_reads_only_the_wanted_finite_lines():
    page = (
        "# HELP a_total text\n"
        'a_total{x="1",y="2",} 1.00401e+06 1700000000\r\n'
        'a_rate -nan\na_peak +Inf\na_bad{x="1} 3\na_word many\n'
        "a_plain 7\nb_total 9"
    )
    assert [(p.name, dict(p.labels), p.value) for p in parse(page, ("a_",))] == [
        ("a_total", {"x": "1", "y": "2"}, 1004010),
        ("a_plain", {}, 7),
    ]


@given(st.text(), st.floats(allow_nan=False, allow_infinity=False))
def test_any_label_value_survives(text, value):
    escaped = text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    (point,) = parse(f'm{{a="{escaped}",b="}}"}} {value!r}\n', ("m",))
    assert (dict(point.labels), point.value) == ({"a": text, "b": "}"}, value)


@given(st.text(alphabet='m{}"\\=, \n1e.nanif'))
def test_no_page_raises(page):
    for point in parse(page, ("m",)):
        assert math.isfinite(point.value)
        assert all(point.labels)
