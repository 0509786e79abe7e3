import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from drainer.core.duration import format_duration, parse_duration
from drainer.core.names import DRAIN_TIMEOUT, KEEP_STATUS, MIN_DRAIN
from drainer.core.policy import Policy, resolve, review

seeded = settings(derandomize=True, database=None, deadline=None)
GOOD = {"45s": 45, "1m30s": 90, "500ms": 0.5, "30": 30, "2M": 120, " 30s ": 30, "0": 0, "0s": 0}
GOOD |= {"1.5h": 5400, "1m 30s": 90, "30 s": 30, ".5": 0.5, "1H1MS": 3600.001, "30s\n": 30}
BAD = [
    "",
    " ",
    "soon",
    "-5s",
    "5x",
    "1m30",
    "s",
    "1e3",
    "nan",
    "inf",
    "1,5s",
    "٣٠",
    "0.1ms",
    "1.2.3s",
    "9" * 400,
]


@pytest.mark.parametrize(("text", "seconds"), GOOD.items())
def test_durations_as_people_type_them(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", BAD, ids=lambda text: ascii(text[:9]))
def test_anything_else_is_refused(text):
    with pytest.raises(ValueError, match=r"^is "):
        parse_duration(text)


@seeded
@given(st.integers(0, 10**10))
def test_a_formatted_duration_reads_back(millis):
    assert parse_duration(format_duration(millis / 1000)) == millis / 1000


@seeded
@given(st.integers(0, 99), st.integers(0, 99), st.integers(0, 99), st.integers(0, 999), st.booleans())
def test_parts_add_up_in_any_case(hours, minutes, seconds, millis, upper):
    text = f" {hours}h{minutes}m{seconds}s{millis}ms "
    expected = hours * 3600 + minutes * 60 + seconds + millis / 1000
    assert parse_duration(text.upper() if upper else text) == pytest.approx(expected)


@seeded
@given(st.text() | st.text("0123456789.smhM -"))
def test_any_text_is_accepted_or_draws_one_printable_line(text):
    errors, _ = review({DRAIN_TIMEOUT: text}, {}, 3600)
    if errors:
        assert errors[0].startswith(DRAIN_TIMEOUT)
        assert errors[0].isprintable()
    else:
        assert 0 <= resolve([{DRAIN_TIMEOUT: text}], 3600).timeout <= 3600


def test_each_key_comes_from_the_nearest_level_that_has_a_good_value():
    levels = [{DRAIN_TIMEOUT: "soon"}, {DRAIN_TIMEOUT: "20s"}, {DRAIN_TIMEOUT: "5s", MIN_DRAIN: "3s"}]
    assert resolve(levels, 3600) == Policy(20, 3)
    assert resolve([{DRAIN_TIMEOUT: "0"}, *levels], 3600).timeout == 0
    assert resolve([{MIN_DRAIN: "3s"}], 3600) is None
    assert resolve([{DRAIN_TIMEOUT: "2h"}], 60) == Policy(60, 1)


def test_a_bad_value_that_was_already_there_blocks_no_other_change():
    assert review({DRAIN_TIMEOUT: "soon"}, {DRAIN_TIMEOUT: "soon"}, 3600) == ([], [])


def test_misspelt_keys_and_hopeless_pairs_draw_warnings():
    def warnings(annotations):
        return " ".join(review(annotations, {}, 3600)[1])

    assert f"did you mean {DRAIN_TIMEOUT}?" in warnings({"drainer.io/drain-timeout": "1s"})
    assert f"did you mean {MIN_DRAIN}?" in warnings({"Drainer.io/mindrain": "1s"})
    assert KEEP_STATUS in warnings({"drainer.io/zzz": ""})
    assert "will time out" in warnings({DRAIN_TIMEOUT: "5s", MIN_DRAIN: "5s"})
    assert not warnings({"example.com/drainTimeout": "x", DRAIN_TIMEOUT: "0", MIN_DRAIN: "5s"})
