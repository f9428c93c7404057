"""Our quoting and typing, against Hydra's own parser."""

from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from vramplan.launch.hydra import override, parse_value

PARSER = OverridesParser.create()
awkward = st.lists(st.sampled_from([*"a1e._-/ =,'\"\\${}[]:é", "${", "true", "null"]), max_size=8)
scalars = st.one_of(st.booleans(), st.none(), st.integers(), st.floats(allow_nan=False))


@settings(max_examples=200)
@given(scalars | awkward.map("".join) | st.lists(awkward.map("".join), max_size=2))
def test_hydra_reads_back_the_value_that_was_written(value):
    config = OmegaConf.create({"key": PARSER.parse_override(override("key", value)).value()})
    assert repr(OmegaConf.to_container(config, resolve=True)["key"]) == repr(value)


@settings(max_examples=200)
@given(
    st.text("01e._-", min_size=1, max_size=5)
    | st.sampled_from(["True", "FALSE", "null", "None", "1_024", "'8'", '"a\\"b"', "'a\\\\'"])
)
def test_scalars_are_typed_as_hydra_types_them(text):
    assert repr(parse_value(text)) == repr(PARSER.parse_override(f"key={text}").value())
