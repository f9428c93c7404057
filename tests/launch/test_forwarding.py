import pytest

from vramplan.launch.forwarding import refusal

VERL = "python3 -m verl.trainer.main_ppo \\\n    a=1"


@pytest.fixture
def refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(text, *command):
        (tmp_path / "train.sh").write_text(text)
        return refusal(command or ["bash", "train.sh"])

    return run


@pytest.mark.parametrize(
    "script",
    [
        f'{VERL} "$@"',
        f"{VERL} $@ 2>&1 | tee log",
        f'EXTRA=("$@"); ray job submit -- {VERL} "${{EXTRA[@]}}"',
        f'main() {{ {VERL} "$@"; }}; main "$@"',
        f'echo {VERL}\nvllm serve judge &\nexec {VERL} "$@"',
        'trl dpo --config c.yaml "$@"',
        'python my_trainer.py "$@"',
    ],
)
def test_a_script_that_passes_its_arguments_on_is_accepted(refused, script):
    assert refused(script) is None


@pytest.mark.parametrize(
    ("script", "changed_line"),
    [
        (VERL, '    a=1 "$@"'),
        (f"{VERL} 2>&1 | tee log", '    a=1 "$@" 2>&1 | tee log'),
        (f'echo "$@"\n{VERL} # "$@"', '    a=1 "$@" # "$@"'),
        (f"{VERL} '$@'", "    a=1 '$@' \"$@\""),
        (f'main() {{ {VERL} "$@"; }}\nmain', 'main "$@"'),
        (
            'python -m verl.trainer.main_ppo "$@" a=1',
            'python -m verl.trainer.main_ppo "$@" a=1 "$@"',
        ),
        ("python -m recipe.dapo.main_dapo a=1", 'python -m recipe.dapo.main_dapo a=1 "$@"'),
        ("accelerate launch own.py", 'accelerate launch own.py "$@"'),
        ("vllm serve m", 'vllm serve m "$@"'),
    ],
)
def test_one_that_does_not_is_refused_with_the_line_to_change(refused, script, changed_line):
    message = refused(script)
    assert "train.sh, line" in message
    assert message.endswith(f"\n+ {changed_line}")


def test_a_script_with_arguments_of_its_own_needs_them_given(refused):
    script = f'GPUS=$1; shift; {VERL} n=$GPUS "$@"'
    assert refused(script, "bash", "train.sh", "4") is None
    assert "takes the first" in refused(script)


def test_wrappers_are_seen_through(refused):
    assert refused(VERL, "srun", "-N", "1", "./train.sh")
    assert refused("", "bash", "-c", VERL)
    assert refused("", "python", "-m", "verl.trainer.main_ppo") is None
