import pytest
from hypothesis import given
from hypothesis import strategies as st

from vramplan.core.errors import InputError
from vramplan.core.units import parse_seconds, parse_size_mib


@pytest.mark.parametrize(
    ("text", "mib"),
    [
        ("24GB", 24576),
        ("24 GiB", 24576),
        (" 24g ", 24576),
        ("24Gi", 24576),
        ("1.5GiB", 1536),
        ("1,5 GB", 1536),
        ("2048MiB", 2048),
        ("1T", 1024**2),
    ],
)
def test_sizes_as_people_type_them(text, mib):
    assert parse_size_mib(text) == mib


@pytest.mark.parametrize("text", ["", "24", "-1GB", "2,048 MiB", "1e3GB", "GB", "24 GBs", "nanGB"])
def test_an_unclear_size_is_refused(text):
    with pytest.raises(InputError, match="not a size"):
        parse_size_mib(text)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("5m", 300), ("2 min", 120), ("1h 30m", 5400), ("0:05:00", 300), ("45", 45)],
)
def test_times_as_people_type_them(text, seconds):
    assert parse_seconds(text) == seconds


@pytest.mark.parametrize("text", ["", "0", "-5m", "5 days", "5:00", "1m30", "soon", "inf"])
def test_an_unclear_time_is_refused(text):
    with pytest.raises(InputError, match="not a time"):
        parse_seconds(text)


@given(st.integers(1, 10**6), st.sampled_from(["GB", "GiB", "g", " gib", " G"]))
def test_every_spelling_of_gibibytes_agrees(count, unit):
    assert parse_size_mib(f"{count}{unit}") == count * 1024


@given(st.integers(0, 99), st.integers(0, 59), st.integers(1, 59))
def test_parts_of_a_time_add_up_as_on_a_clock(hours, minutes, seconds):
    total = hours * 3600 + minutes * 60 + seconds
    assert parse_seconds(f"{hours}h{minutes}m{seconds}s") == total
    assert parse_seconds(f"{hours}:{minutes:02}:{seconds:02}") == total


@given(
    st.text("0123456789.,:- gmsibh", max_size=12), st.sampled_from([parse_seconds, parse_size_mib])
)
def test_any_text_gives_a_number_or_a_message(text, parse):
    try:
        assert parse(text) >= 0
    except InputError as error:
        assert repr(text) in str(error)
