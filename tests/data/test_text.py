import codecs
import io
import random
import tarfile

import pytest

from mhc.errors import UsageError

TEXT = "Café “quoted” text, 5 €.\n\nA second paragraph\twith 专家 and 😀,\u2028a form feed \f and more.\n"
WESTERN = "Plain first line\nCafé “quoted”, 5 €\n"


@pytest.mark.parametrize("codec", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_every_unicode_form_gives_the_same_text(write, read, small_blocks, codec, mark, line_end):
    assert read(write("a.txt", (mark + TEXT.replace("\n", line_end)).encode(codec))) == [TEXT]


def test_nothing_else_is_normalised(write, read):
    text = "  e\u0301 \u00a0 \x1b[32mgreen\x1b[0m \x85 trailing  \n\n\nno final line end"
    assert read(write("a.txt", text)) == [text]


def test_windows_1252_is_refused_with_the_option_and_then_read(write, read):
    path = write("a.txt", WESTERN.encode("cp1252"))
    with pytest.raises(UsageError, match=r"a\.txt, line 2: not utf-8 text.*data\.encoding=cp1252"):
        read(path)
    assert read(path, encoding="windows-1252") == [WESTERN]


def test_a_byte_order_mark_names_its_file_s_encoding_and_the_option_that_of_all_others(write, read):
    for codec in ["cp1252", "utf-8-sig", "utf-16", "utf-32"]:
        assert read(write("a.txt", WESTERN.encode(codec)), encoding="cp1252") == [WESTERN]
    assert read(write("a.txt", b"\xc3\xa9"), encoding="cp1252") == ["Ã©"]  # Also valid as UTF-8.
    assert read(write("a.txt", "一个人".encode("utf-16-le")), encoding="utf-16") == ["一个人"]


@pytest.mark.parametrize("encoding", [None, "cp1252"])
@pytest.mark.parametrize("appended", ["utf-16-le", "utf-16", "utf-32-be"])
def test_text_with_a_wider_encoding_appended_is_refused(write, read, appended, encoding):
    line = "To be, or not to be, that is the question\n"
    with pytest.raises(UsageError, match=r"a\.txt, line 11: .*data\.encoding"):
        read(write("a.txt", (line * 10).encode() + (line * 20).encode(appended)), encoding=encoding)


@pytest.mark.parametrize("codec", ["shift_jis", "gb18030", "utf-16-le", "utf-16-be"])
def test_unmarked_text_in_other_scripts_needs_its_encoding(write, read, small_blocks, codec):
    text = "専門家の混合。\n二行目です。\n"
    path = write("a.txt", text.encode(codec))
    assert read(path, encoding=codec) == [text]
    with pytest.raises(UsageError, match=r"data\.encoding"):
        read(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"good line\r\n" * 40 + b"bad \xff line\n", "line 41: not utf-8"),
        (b"good line\n" * 40 + b"hole \0\0\0\n", "line 41: not utf-8"),
        ("one line\nand 专".encode()[:-1], "line 2: not utf-8"),
        ("one line\nand two".encode("utf-16")[:-1], "line 2: not utf-16"),
        (codecs.BOM_UTF8 + WESTERN.encode("cp1252"), "line 2: not utf-8"),
    ],
)
def test_damage_names_its_line(write, read, small_blocks, content, message):
    with pytest.raises(UsageError, match=message):
        read(write("a.txt", content))


def tar_archive():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))
    return buffer.getvalue()


@pytest.mark.parametrize("encoding", [None, "latin-1"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(random.Random(0).randbytes(5000), "binary", id="noise"),
        pytest.param(bytes(5000), "binary", id="zeros"),
        pytest.param(tar_archive(), "tar archive", id="tar"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary"),
        (b"PK\x03\x04\x14\0", "zip archive"),
        (b"%PDF-1.7\n", "PDF"),
        (b"{\\rtf1\\ansi Hello}", "RTF"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_what_is_not_text_is_named(write, read, content, message, encoding):
    with pytest.raises(UsageError, match=rf"a\.txt.* is .*{message}"):
        read(write("a.txt", content), encoding=encoding)


@pytest.mark.parametrize("encoding", ["klingon", "hex"])
def test_an_unknown_encoding_is_refused(write, read, encoding):
    with pytest.raises(UsageError, match=f"data.encoding={encoding} is not a text encoding"):
        read(write("a.txt", "text"), encoding=encoding)
