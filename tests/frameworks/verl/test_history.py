"""Our composition of Hydra's configs, and the stored history, against verl's wheel and Hydra."""

import pytest

from vramplan.frameworks.verl import history
from vramplan.frameworks.verl.build_history import trees_of
from vramplan.frameworks.verl.settings import VERSION
from vramplan.launch.hydra_config import compose_config, interpolated


@pytest.mark.network
@pytest.mark.slow
def test_the_newest_release_is_the_wheels(verl_config_folder):
    stored = {tree: history.defaults(tree, VERSION) for tree in history.TREES}
    assert stored == trees_of(verl_config_folder)


@pytest.mark.network
@pytest.mark.slow
@pytest.mark.parametrize("engine", ["dp", "megatron"])
def test_a_config_composes_as_in_hydra(verl_config_folder, verl_config, engine):
    config = compose_config("ppo_trainer", [verl_config_folder], {"model_engine": engine})
    ours, theirs = interpolated(config.values), verl_config([f"model_engine={engine}"])
    plain = {key: value for key, value in theirs.items() if type(value) in (bool, int)}
    # A key that stands for a whole group is not followed.
    plain = {key: value for key, value in plain.items() if key in ours}
    assert (config.absent, len(plain) > 300) == ([], True)
    assert {key: ours[key] for key in plain} == plain
    assert ours.keys() <= history.with_groups(theirs)


@pytest.mark.parametrize(
    ("version", "stands_for"),
    [("0.4.0", "0.4.1"), ("0.6.5", "0.6.1"), ("0.10.0.dev0", "0.9.1"), ("0.0.2", "0.1.0")],
)
def test_any_version_has_a_release_that_stands_for_it(version, stands_for):
    assert history.release_for("rl", version) == stands_for
