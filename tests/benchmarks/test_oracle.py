import pytest

from benchmarks import oracle
from benchmarks.harness import Options
from benchmarks.oracle.cases import DEVELOPMENT_SEEDS, draw_cases

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("group", "index"), [("fsdp", 1), ("fsdp2", 3)])
def test_the_formula_matches_fsdp_on_two_ranks(group, index, tmp_path):
    case = draw_cases(group, DEVELOPMENT_SEEDS[0], index + 1)[index]
    predicted, measured = oracle.compare(case, tmp_path)
    assert predicted == pytest.approx(measured, rel=0.05)


def test_a_group_is_left_out_without_its_package(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(oracle, "GROUPS", {"zero3": "a_package_that_is_absent"})
    assert not list(oracle.measure(Options(scratch=tmp_path)))
    assert "Left out: zero3 needs a_package_that_is_absent" in capsys.readouterr().err
