"""What the reader does where bash would need to run something."""

import pytest

from vramplan.core.errors import InputError
from vramplan.launch.shell.slurm import Allocation, read_allocation
from vramplan.launch.shell.trace import read_source, trace
from vramplan.launch.shell.unknowns import first_unknown, is_known, without_marks


@pytest.fixture
def traced(tmp_path):
    def run(text, **env):
        path = tmp_path / "run.sh"
        path.write_text(text)
        return trace(read_source(path), env)

    return run


@pytest.fixture
def shown(traced):
    """The arguments of the last `show`; an unknown one ends in `?` and the variable to give."""

    def run(text, **env):
        call = [call for call in traced(text, **env).calls if call.arguments[0].text == "show"][-1]
        texts = [argument.text for argument in call.arguments[1:]]
        return [
            t if is_known(t) else f"{without_marks(t)}?{first_unknown(t).variable}" for t in texts
        ]

    return run


def test_nothing_is_executed(traced, tmp_path):
    made = tmp_path / "made"
    traced(f"touch {made}; X=$(touch {made}); echo `touch {made}` > {made}; eval touch {made}")
    assert not made.exists()


def test_this_process_environment_is_not_seen(shown, monkeypatch):
    monkeypatch.setenv("TP", "8")
    assert shown("show ${TP:-2} $TP") == ["2", "?TP"]


def test_an_unknown_is_named_after_the_variable_that_the_user_can_give(shown):
    script = "N=$(nvidia-smi -L | wc -l); B=$((N * 8)); show n=$N b=$B m=$1"
    assert shown(script) == ["n=?N", "b=?N", "m=?1"]
    assert shown(script, N="4", **{"1": "q"}) == ["n=4", "b=32", "m=q"]


def test_the_scripts_own_value_wins_over_the_environment(shown):
    assert shown("TP=2; show $TP", TP="4") == ["2"]


@pytest.mark.parametrize(
    "branching",
    [
        "if [ -d /data ]; then T=1; else T=2; fi",
        "T=1; command -v x >/dev/null && T=2",
        "f() { if grep -q a b; then T=1; return; fi; T=2; }; f",
        "T=1; while read -r line; do T=2; done < file",
        "for i in 1 2; do T=$i; grep -q a b && break; done",
    ],
)
def test_only_what_an_undecided_condition_changes_is_unknown(shown, branching):
    script = f"K=5; {branching}; show $K t=$T"
    known, doubtful = shown(script)
    assert known == "5"
    assert doubtful.startswith("t=?")
    assert shown(script, T="2") == ["5", "t=2"]


def test_a_condition_on_an_unknown_names_that_unknown(shown):
    script = """
        DEVICE=${DEVICE:-$(which-device 2>/dev/null && echo npu || echo gpu)}
        EXTRA=(a=1); TEXT="c=1"
        case "$DEVICE" in
            gpu) U=0.6 ;;
            npu) U=0.5; EXTRA+=(b=2); TEXT="$TEXT d=2" ;;
            *) exit 1 ;;
        esac
        show u=$U "${EXTRA[@]}" $TEXT
    """
    assert shown(script) == ["u=?DEVICE", "a=1", "b=2?DEVICE", "c=1", "d=2?DEVICE"]
    assert shown(script, DEVICE="gpu") == ["u=0.6", "a=1", "c=1"]


def test_guards_do_not_end_the_reading(shown):
    script = "[ -f x ] || { T=9; exit 1; }\nif [ $# -lt 1 ]; then exit 1; fi\nshow ${T:-2}"
    assert shown(script) == ["2"]


def test_other_scripts_are_followed_and_see_only_exports(shown, tmp_path):
    (tmp_path / "env.sh").write_text("A=1; export B=2")
    (tmp_path / "inner.sh").write_text('show ${A:-hidden} $B $C "$@"')
    script = 'source "$(dirname "$0")/env.sh"; C=3 srun -N1 bash inner.sh a=$A'
    assert shown(script) == ["hidden", "2", "3", "a=1"]
    assert shown('X=4; srun bash -lc "show x=$X"') == ["x=4"]


def test_a_sourced_file_that_is_absent_is_noted(traced):
    assert "/cluster/env.sh" in traced("source /cluster/env.sh; source venv/bin/activate").notes[0]


def test_another_script_that_cannot_be_read_is_noted(traced, tmp_path):
    (tmp_path / "install.sh").write_text("if (")
    found = traced("bash install.sh; show")
    assert "install.sh, line 1" in found.notes[0]
    assert found.calls[-1].arguments[0].text == "show"


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ('ok\nshow "open\nmore', 'line 2: the closing " is missing'),
        ("if true; then\nshow", "the closing fi is missing"),
        ("show x=${data.max_length}", "single quotes"),
        ("show " + "$(" * 5000, "nested more than"),
        ("f() { f; }; f", "recurses"),
        ("f() { : " + "${X:-" * 30 + "$(f)" + "}" * 30 + "; }; f", "recurses"),
        ("break", "`break` outside any loop"),
        ("source run.sh", "recurses"),
        ("X=a; while true; do X=$X$X; done", "too much to follow"),
        ("#" * 300_000, "limit"),
        ("\0\1\2", "not a text file"),
    ],
    ids=lambda value: value[:20],
)
def test_what_cannot_be_read_is_refused_with_the_cause(traced, script, message):
    with pytest.raises(InputError, match=message):
        traced(script)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("", Allocation()),
        (
            "--nodes=2|--gres=gpu:a100:4|--cpus-per-task=32|--mem=200G  # a node's",
            Allocation(2, 4, "a100", 32, 204800, 32),
        ),
        (
            "-N 2 -c8|--ntasks-per-node 4|--gpus-per-task=1|--mem-per-cpu=1000",
            Allocation(2, 4, None, 32, 32000, 8),
        ),
        ("-N2|--gpus=16|--cpus-per-gpu=4|--mem-per-gpu=1T", Allocation(2, 8, None, 32, 8 * 2**20)),
        ("--exclusive --gres=tmp:1,gpu|--mem=0", Allocation(1, 1)),
    ],
)
def test_sbatch_lines(lines, expected):
    script = "".join(f"#SBATCH {line}\n" for line in lines.split("|")) + "##SBATCH --mem=1G\n"
    assert read_allocation(script) == expected
