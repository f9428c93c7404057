import pytest

from vramplan.core.errors import InputError
from vramplan.core.files import MAX_TEXT_BYTES, atomic_path
from vramplan.core.yaml_files import load_yaml

ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{level}: &a{level} [*a{level - 1}, *a{level - 1}]\n" for level in range(1, 40)
)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        (b"a: 1\nb: [1,\nc: }", "line 3"),
        (b"[" * 5000, "nested deeper"),
        (ALIAS_BOMB.encode(), "more than the limit"),
        (b"a: &a [*a]", "contains itself"),
        (b"a: 1\nb: 2\na: 3", "line 3: a is given twice"),
        (b"#" * (MAX_TEXT_BYTES + 1), "over the limit"),
        ("a: \u00e9".encode("latin-1"), "not UTF-8"),
    ],
    ids=["tag", "syntax", "depth", "aliases", "cycle", "repeat", "size", "encoding"],
)
def test_yaml_that_is_unsafe_or_broken_is_refused(tmp_path, content, message):
    (tmp_path / "file.yaml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_yaml(tmp_path / "file.yaml")


def test_yaml_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / "file.yaml").write_bytes(b"\xef\xbb\xbfa: 1\r\nb: [x]\r\n")
    assert load_yaml(tmp_path / "file.yaml") == {"a": 1, "b": ["x"]}


def test_a_merge_key_may_be_overridden(tmp_path):
    (tmp_path / "file.yaml").write_text("base: &base {a: 1}\nown: {<<: *base, a: 2}\n")
    assert load_yaml(tmp_path / "file.yaml")["own"] == {"a": 2}


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    target = tmp_path / "plan.yaml"
    target.write_text("old")
    with pytest.raises(InputError, match="No space left"), atomic_path(target) as temporary:
        temporary.write_text("half")
        raise OSError(28, "No space left on device")
    assert target.read_text() == "old"
    assert list(tmp_path.iterdir()) == [target]
