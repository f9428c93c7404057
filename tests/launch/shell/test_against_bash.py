"""Generated scripts must give the reader the arguments that they give real bash."""

import shutil
import subprocess

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from vramplan.core.errors import InputError
from vramplan.launch.shell.syntax import SourceText
from vramplan.launch.shell.trace import trace
from vramplan.launch.shell.unknowns import is_known

pytestmark = pytest.mark.slow

BASH = shutil.which("bash")
pytestmark = pytest.mark.skipif(BASH is None, reason="needs bash")

RECORDER = """set -f; show() { printf '%s\\0' "$#" "$@"; }\n"""
PRELUDE = "A='x y' B=models/q.2.bin E= N=6 M=-7 L=(p 'q r' '') Z=()\n"


def by_bash(script):
    output = subprocess.run(
        [BASH, "-c", RECORDER + script], capture_output=True, env={"HOME": "/h"}, text=True
    )
    return output.stdout.split("\0")[:-1], output.stderr


def by_reader(script):
    calls = trace(SourceText(script, "script"), {"HOME": "/h"}).calls
    shown = [call.arguments[1:] for call in calls if call.arguments[0].text == "show"]
    return [text for call in shown for text in (str(len(call)), *(each.text for each in call))]


def formatted(template, *parts):
    @st.composite
    def text(draw):
        return template.format(*map(draw, parts))

    return text()


def joined(part, separator="", most=3):
    return st.lists(part, min_size=1, max_size=most).map(separator.join)


one_of = st.sampled_from
SCALARS = one_of("ABENM")
plain = st.text("abX01_./=:,+-", min_size=1, max_size=4)
sums = st.recursive(
    st.integers(0, 2**40).map(str) | one_of(["N", "$N", "M", "${#A}", "010", "0x1f", "10#08", "E"]),
    lambda inner: (
        formatted(
            "{} {} {}",
            inner,
            one_of(["+", "-", "*", "/", "%", "<", ">=", "==", "!=", "&&", "||", "&", "|", "^"]),
            inner,
        )
        | formatted("({})", inner)
        | formatted("{} ({})", one_of("-!~"), inner)
        | formatted("({}) {} 2", inner, one_of(["**", "<<", ">>"]))
        | formatted("({} ? {} : {})", inner, inner, inner)
    ),
    max_leaves=6,
)
simple_expansions = st.one_of(
    formatted("${{{}}}", SCALARS),
    formatted("${}/", SCALARS),
    formatted("${{#{}}}", SCALARS),
    formatted(
        "${{{}{}{}}}", SCALARS, one_of(["#", "##", "%", "%%"]), one_of(["*/", ".*", "?", "x"])
    ),
    formatted("${{B{}}}", one_of(["^^", ",,", "/./_", "//./_", ":2", ":1:3", ": -3"])),
    one_of(["${L[@]}", "${L[*]}", "${L[1]}", "${#L[@]}", "${L[@]:1}", "${Z[@]}", "$#", "$@"]),
    formatted("$(( {} ))", sums),
    formatted("$(echo w {})", plain),
)
words = st.recursive(
    plain | simple_expansions | one_of(["'a  $A'", "\\ ", "\\$A", '""', "$'t\\tu'", "a#b"]),
    lambda inner: (
        joined(inner)
        | formatted('"{}"', simple_expansions)
        # Never empty: bash also drops other empty parts that share quotes with an empty "$@".
        | formatted('"{}{}"', plain, joined(simple_expansions | one_of([" ", "'", '\\"', "\\n"])))
        | formatted("${{{}{}{}}}", one_of("AEU"), one_of([":-", "-", ":+", "+"]), inner)
    ),
    max_leaves=4,
)
arguments = joined(words, " ") | joined(words, " \\\n  ")
tests = st.one_of(
    formatted('[ "${}" {} "${}" ]', SCALARS, one_of(["=", "!="]), SCALARS),
    formatted('[ {} "${}" ]', one_of(["-z", "-n", "! -z"]), one_of("AEU")),
    formatted(
        "[[ $B == {} {} $N -gt 5 ]]", one_of(["*.bin", '"*.bin"', "x*"]), one_of(["&&", "||"])
    ),
    formatted("(( {} ))", sums),
)
statements = st.recursive(
    st.one_of(
        formatted("show {}", arguments),
        formatted("show {} # show it's \\", arguments),
        formatted("{}{}={}", one_of(["", "export "]), one_of("ABE"), words),
        formatted("A+={}", words),
        formatted("L{}=(\n {} # comment\n)", one_of(["", "+"]), arguments),
        formatted("N=$(( {} ))", sums),
        formatted("set -- {}", arguments),
        one_of(
            ["shift", ": ${E:=set}", "((N++))", "((M *= 2))", "cat >/dev/null <<'X'\nshow no\nX"]
        ),
    ),
    lambda inner: (
        joined(inner, "\n")
        | formatted("if {}; then\n{}\nelse\n{}\nfi", tests, inner, inner)
        | formatted("{} {} {{ {}\n}}", tests, one_of(["&&", "||"]), inner)
        | formatted("for A in {}; do\n{}\ndone", arguments, inner)
        | formatted("case $B in\n x|*.bin) {}\n;;\n *) {}\n;;\nesac", inner, inner)
        | formatted("( {}\n)", inner)
        | formatted("f() {{ local A=in\n{}\n}}; f {}", inner, arguments)
    ),
    max_leaves=5,
)


@settings(max_examples=200)
@given(statements)
def test_a_script_expands_as_in_bash(body):
    script = f'{PRELUDE}{body}\nshow "$A" "$B" "$E" "$N" "${{L[@]}}" "$@"\n'
    expected, complaint = by_bash(script)
    assume(not complaint)
    assert by_reader(script) == expected


@settings(max_examples=100)
@given(sums)
def test_arithmetic_is_bashs_or_unknown_where_bash_fails(expression):
    script = f"{PRELUDE}show $(( {expression} ))"
    expected, complaint = by_bash(script)
    found = by_reader(script)
    assert not is_known(found[1]) if complaint else found == expected


@settings(max_examples=300)
@given(
    st.lists(
        one_of([*"\"'`$(){}[]\\#;&|<>=\n a1-!", "if ", "do ", "case ", "[[ ", "${", "$((", "for "])
    )
)
def test_any_text_is_read_or_refused_with_its_place(pieces):
    try:
        trace(SourceText("".join(pieces), "script"), {})
    except InputError as error:
        assert str(error).startswith("script")


@pytest.mark.parametrize(
    "script",
    [
        'show ${Z[@]+"${Z[@]}"} ${L[@]+"${L[@]}"} "${Z[@]:-}"',
        "declare -A T=([7b]=2 [big]=4); K=big; show ${T[$K]} ${T[7b]}",
        "for ((i = 0; i < 3; i++)); do [ $i = 1 ] && continue; show $i; done",
        "for i in {1..3} {a,b}; do show $i; done",
        "set -- --tp 4 x; while [[ $# -gt 0 ]]; do case $1 in --tp) T=$2; shift 2;; "
        "*) R+=($1); shift;; esac; done; show $T ${R[@]}",
        "function g { show $1; return; show no; }; g 1; g 2",
        "C=\"show a=1 b='2 3'\"; eval $C; $C",
        "show `expr 3 \\* 4` $(basename $B) $(dirname $B) ~/m '~'/m",
        "X=1 Y=$X; X=2 show $X $Y; show $X",
        "IFS=$'\\n\\t'; show $A",
        "show a=1 2>&1 | cat",
        "V=N; show ${!V} ${!L[@]} ${L[-2]}",
        "declare -i I=2*3; let J=I+1; show $I $J",
        'U=QW; show ${B^} ${U,} ${U,,} "${E^}"',
        "until ((N == 8)); do ! true && show no || show $((N++)); done",
        "set -- a 'b c'; for i; do show \"$i\"; done",
        "show 1; exit 0; show 2",
    ],
)
def test_idioms_of_launch_scripts(script):
    assert by_reader(PRELUDE + script) == by_bash(PRELUDE + script)[0]


@pytest.mark.parametrize(
    "script",
    [
        "show f=$HOME/a-$N/b",
        "D=$N/ckpt/$M/$N; show $D",
        "show ${U:-$((N + 1))}",
        "show ${U:-$(((N + 1) * 2))}",
        'show ${U:-["a"]}',
        "X='a'\\\n'b'; show $X",
        "show a \\ \nshow b",
        "show a \\\n",
        "cat <<X >/dev/null; show a\nshow no\nX",
    ],
)
def test_what_tree_sitter_bash_misreads(script):
    """Its 0.25.1 fails on each of these; a grammar that replaces ours must not."""
    assert (by_reader(PRELUDE + script), "") == by_bash(PRELUDE + script)
