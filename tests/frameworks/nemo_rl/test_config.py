"""How a NeMo RL YAML is composed and resolved, and what is refused."""

import subprocess
import sys

import pytest
from omegaconf import OmegaConf

from vramplan.core.errors import InputError
from vramplan.frameworks.nemo_rl.config import NemoConfig, UnresolvedError


@pytest.fixture
def load(tmp_path):
    def run(text, base=None, env=None, overrides=None):
        if base is not None:
            (tmp_path / "base.yaml").write_text(base)
            text = f"defaults: base.yaml\n{text}"
        (tmp_path / "mine.yaml").write_text(text)
        return NemoConfig(tmp_path / "mine.yaml", env or {}, overrides or {})

    return run


@pytest.mark.parametrize(
    "value",
    [
        "1e-5",
        "2026-01-31",
        "${ a.b }",
        "${a[b]}",
        "${[a].b}",
        "${a.${name}}",
        "${${section}.b}",
        "${alias.b}",
        "${items.1}",
        "${items}",
        "${a.b}:${name}",
        r"\${a.b}",
        r"\\${a.b}",
        "${oc.env:VRAMPLAN_NOT_SET,7}",
        "${oc.env:VRAMPLAN_NOT_SET,null}",
        "${oc.env:VRAMPLAN_NOT_SET,'x, ${a.b}'}",
    ],
)
def test_a_value_is_what_plain_omegaconf_makes_of_it(load, value):
    text = f"a: {{b: 8}}\nname: b\nsection: a\nalias: ${{a}}\nitems: [1, '${{name}}']\nv: {value}"
    plain = OmegaConf.create(text)
    assert load(text).get("v") == OmegaConf.to_container(plain, resolve=True)["v"]
    assert load(text).raw("v") == OmegaConf.to_container(plain)["v"]


def test_only_a_top_level_section_is_replaced_by_the_override_mark(load):
    base = "a: {x: 1}\nb: {c: {x: 1}}"
    config = load("a: {_override_: true, y: 2}\nb: {c: {_override_: true, y: 2}}", base)
    assert config.get("a") == {"y": 2}
    assert (config.get("b.c.x"), config.get("b.c.y")) == (1, 2)


def test_a_section_that_is_a_reference_is_merged_into(load):
    config = load("b: {y: 3}\nc: ???", base="a: {x: 1, y: 2}\nb: ${a}\nc: 4")
    assert [config.get(key) for key in ("a.y", "b.x", "b.y", "c")] == [2, 1, 3, 4]


def test_an_inherited_value_that_cannot_be_known_may_be_replaced(load):
    config = load("a: 1\nb: {y: 2}", base="a: ${oc.env:NOT_SET}\nb: ${own:1}")
    assert (config.get("a"), config.get("b.y")) == (1, 2)


def test_overrides_are_seen_by_references_and_may_hold_them(load):
    config = load("a: 1\nb: ${a}\nc: null", overrides={"a": 5, "++c.d": "${mul:${b},2}"})
    assert (config.get("c.d"), config.raw("c.d")) == (10, "${mul:${b},2}")
    assert (config.get("a.absent", "usual"), config.raw("a.absent")) == ("usual", None)


def test_the_environment_is_the_scripts_alone(load, monkeypatch):
    monkeypatch.setenv("KEY", "ours")
    text = "v: ${oc.env:KEY}"
    first, second = load(text, env={"KEY": "1"}), load(text, env={"KEY": "2"})
    assert (first.get("v"), second.get("v")) == ("1", "2")
    with pytest.raises(UnresolvedError, match=r"\$KEY is not set .* --env KEY="):
        load(text).get("v")


def test_a_host_programs_resolvers_are_neither_called_nor_changed(tmp_path):
    (tmp_path / "base.yaml").write_text("a: ${mul:2,3}\nb: ${own:1}")
    (tmp_path / "mine.yaml").write_text("defaults: base.yaml\nb: 1")
    program = """
import os, pathlib
from omegaconf import OmegaConf
calls = []
for name in ("mul", "own"):
    OmegaConf.register_new_resolver(name, lambda *given: calls.append(given) or "host")
from vramplan.frameworks.nemo_rl.config import NemoConfig
assert NemoConfig(pathlib.Path("mine.yaml"), {"PATH": "x"}, {}).get("a") == 6 and not calls
host = OmegaConf.create({"a": "${mul:2,3}", "b": "${oc.env:PATH}"})
assert (host.a, host.b) == ("host", os.environ["PATH"]) and not OmegaConf.has_resolver("add")
""".replace('"mine.yaml"', repr(str(tmp_path / "mine.yaml")))
    subprocess.run([sys.executable, "-c", program], check=True)


def test_planning_does_not_import_omegaconf():
    program = f"""
import sys
from vramplan.cli.main import main
job = ["dpo", "--for", "nemo-rl", "--model", "Qwen/Qwen2.5-1.5B-Instruct"]
main(["suggest", *job, "--gpu", "H100-80GB"], standalone_mode=False)
assert not {{"omegaconf", "{NemoConfig.__module__}"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def levels(template, count=30):
    return "".join(f"l{n + 1}: {template.replace('@', f'${{l{n}}}')}\n" for n in range(count))


def test_references_may_nest_32_deep(load):
    assert load(f"l0: 7\n{levels('@', 32)}").get("l32") == 7


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("v: ${v}", "circle"),
        ("v: ${w}\nw: x${v}", "circle"),
        ("v: ???", "given at launch"),
        ("v: ${w}\nw: ???", "given at launch"),
        ("v: ${a.b}", "'a.b' not found"),
        ("v: ${own:1}", "the resolver own,"),
        ("v: ${oc.${w}:HOME}\nw: env", "--env HOME="),
        ("v: ${div:1,0}", "no arithmetic"),
        ("v: ${mul:text,1000000000}", "no arithmetic"),
        (f"v: ${{l30}}\nl0: ha\n{levels('@@')}", "200 references"),
        (f"v: ${{l30}}\nl0: 1\n{levels('${add:@,@}')}", "200 references"),
        ("v: ${l30}\nl0: 1\n" + levels("['@', '@']"), "200 references"),
        (f"v: ${{l30}}\nl0: 9\n{levels('${mul:@,999}', 8)}l30: ${{l8}}", "no arithmetic"),
        (f"v: ${{w}}${{w}}\nw: {'x' * 3000}", "4,096 characters"),
        (f"v: {'${w}' * 201}\nw: x", "200 references"),
    ],
    ids=lambda value: value[:24],
)
def test_a_value_that_cannot_be_known_says_why_and_spoils_no_other(load, text, said):
    config = load(f"{text}\nother: 1")
    with pytest.raises(UnresolvedError, match=said):
        config.get("v")
    assert config.get("other") == 1


@pytest.mark.parametrize(
    ("text", "base", "said"),
    [
        ("a: {b: '${open'}", None, r"mine.yaml: a.b has a \$\{...\} that OmegaConf cannot parse"),
        ("a: [1]", "a: {b: 1}", "mine.yaml, merged with what it inherits: Cannot merge"),
        ("null: 1", None, "mine.yaml: .*key"),
        ("a: !!set {x}", None, "mine.yaml: .*set"),
        ("defaults: ${oc.env:ROOT}/base.yaml", None, "--env ROOT="),
        ("defaults: [{group: option}]", None, "must name YAML files"),
        (f"a: {'x' * 100_000}", None, "100,000 characters"),
        (
            levels("{x: {}, y: {}}"),
            f"l0: {{text: {'x' * 999}}}\n" + levels("{x: '@', y: '@'}"),
            "100,000 characters",
        ),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_file_that_cannot_be_composed_is_refused_by_name(load, text, base, said):
    with pytest.raises(InputError, match=said):
        load(text, base)


def test_an_override_that_does_not_fit_is_refused_by_name(load):
    with pytest.raises(InputError, match=r"The override a\.b: "):
        load("a: [1]", overrides={"a.b": 2})
