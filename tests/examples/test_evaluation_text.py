import pytest
from evaluation_text import TextError, default_text, read_text

TEXT = "Un café,\n\n  日本語 🙂\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8")]
    + [("\ufeff", name) for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")],
)
def test_encodings_and_line_endings_read_the_same(tmp_path, mark, encoding, newline):
    path = tmp_path / "my téxt.txt"
    path.write_text(mark + TEXT, encoding=encoding, newline=newline)
    assert read_text(path) == TEXT


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        ("one\ncafé\n".encode("cp1252"), "not UTF-8 text: line 2 has the byte 0xe9"),
        (TEXT.encode("utf-16")[:-1], "not UTF-16 text"),
        ("plain".encode("utf-16-le"), "UTF-16 without a byte-order mark"),
    ],
)
def test_bad_content(tmp_path, data, message):
    path = tmp_path / "bad.txt"
    path.write_bytes(data)
    with pytest.raises(TextError, match=f"bad.txt .*{message}"):
        read_text(path)


def test_decomposed_accents_read_the_same(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(TEXT.replace("é", "e\u0301"), encoding="utf-8")
    assert read_text(path) == TEXT


def test_bad_path(tmp_path):
    with pytest.raises(TextError, match=r"no file .*nope\.txt"):
        read_text(tmp_path / "nope.txt")
    with pytest.raises(TextError, match="is a folder"):
        read_text(tmp_path)


def test_default_text_is_long():
    assert len(default_text()) > 100_000
