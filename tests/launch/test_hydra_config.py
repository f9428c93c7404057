import pytest

from vramplan import InputError
from vramplan.launch.hydra_config import compose_config, interpolated


def composed(folder, choices={}, **files):  # noqa: B006
    for name, text in files.items():
        path = folder / f"{name.replace('__', '/')}.yaml"
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    return compose_config("main", [folder], choices)


def test_groups_take_their_packages_and_overrides(tmp_path):
    files = {
        "main": "defaults: [base, {override size: large}, _self_]\na: 2",
        "base": "defaults: [{size: small}, {size@b.c: small}, {optional more: absent}]\na: 1",
        "size__small": "n: 1",
        "size__large": "n: 9",
    }
    assert composed(tmp_path, **files).values == {"size.n": 9, "b.c.n": 1, "a": 2}
    assert composed(tmp_path, {"size": "small", "size@b.c": "large"}).values["b.c.n"] == 9


def test_an_absent_config_is_reported_and_the_rest_is_read(tmp_path):
    config = composed(tmp_path, main="defaults: [base, {size: small}]\na: 2")
    assert (config.absent, config.values) == (["base", "size/small"], {"a": 2})


@pytest.mark.parametrize(
    ("text", "cause"),
    [("defaults: [main]", "or each other"), ("[1]", "not a mapping"), ("defaults: [a b]", "entry")],
)
def test_a_broken_config_gets_its_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        composed(tmp_path, main=text)


def test_interpolations_are_followed_and_circles_are_not():
    values = {"a.n": 3, "a.m": "${.n}", "b": "${oc.select:c,${oc.select:d,7}}", "e": "x${a.m}"}
    circle = {"p": "${q}", "q": "${p}", "r": "${oc.env:R}"}
    found = interpolated(values | circle)
    assert [found[key] for key in values] == [3, 3, 7, "x3"]
    assert all("${" in found[key] for key in circle)
