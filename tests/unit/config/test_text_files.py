"""Text files are read in the encodings that editors and shells write."""

import codecs
from pathlib import Path

import pytest

from provisioner import files

TEXT = "first\nsecond: é€\n"


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("\n", "\r\r\n").encode(),
        codecs.BOM_UTF16_LE + TEXT.replace("\n", "\r\n").encode("utf-16-le"),
        codecs.BOM_UTF16_BE + TEXT.replace("\n", "\r").encode("utf-16-be"),
    ],
    ids=["utf-8", "notepad", "converted-twice", "powershell", "utf-16-be"],
)
def test_every_common_encoding_gives_the_same_text(tmp_path: Path, data: bytes) -> None:
    (tmp_path / "file").write_bytes(data)
    assert files.read_text(tmp_path / "file") == TEXT


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
def test_latin_1_is_refused_with_its_line(tmp_path: Path, mark: bytes) -> None:
    (tmp_path / "file").write_bytes(mark + "a\nb\né\n".encode("latin-1"))
    with pytest.raises(files.Unreadable, match="not UTF-8 on line 3; save it as UTF-8"):
        files.read_text(tmp_path / "file")
