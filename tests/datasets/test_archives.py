import io
import ntpath
import shutil
import struct
import tarfile
import zipfile
import zlib

import pytest
from helpers import create_files, list_samples, open_data

from kcotton import KcottonError
from kcotton.datasets import member_names
from kcotton.datasets.archives import UnpackBudget, unpack_archive
from kcotton.datasets.discovery import list_files

CLEAN = [("1.jpg", "a", None, None), ("2.jpg", "b", None, None)]


@pytest.mark.parametrize("kind", ["tar", "gztar", "xztar"])
def test_tar_files_are_unpacked(tmp_path, kind):
    root = create_files(tmp_path / "d", "set/a/1.jpg", "set/b/2.jpg")
    assert list_samples(shutil.make_archive(tmp_path / "t", kind, root)) == CLEAN


def test_nested_class_archives_are_unpacked(tmp_path):
    shutil.make_archive(tmp_path / "zips/a", "zip", create_files(tmp_path / "one", "1.jpg"))
    shutil.make_archive(tmp_path / "zips/b", "zip", create_files(tmp_path / "two", "b/2.jpg"))
    assert list_samples(tmp_path / "zips") == CLEAN
    assert list_samples(shutil.make_archive(tmp_path / "all", "zip", tmp_path / "zips")) == CLEAN


def test_archive_beside_unpacked_directories_is_skipped(tmp_path):
    shutil.make_archive(tmp_path / "z", "zip", create_files(tmp_path / "d", "a/1.jpg", "b/2.jpg"))
    (tmp_path / "z.zip").rename(tmp_path / "d/z.zip")
    assert list_samples(tmp_path / "d") == CLEAN


@pytest.mark.parametrize(
    ("name", "code_page", "with_field"),
    [("Folha sã", "cp850", False), ("Folha sã", "utf-8", False), ("ожог", "cp866", True)],
)
def test_windows_and_macos_member_names_are_decoded(tmp_path, name, code_page, with_field):
    class Entry(zipfile.ZipInfo):
        def _encodeFilenameFlags(self):
            # Without the flag that says UTF-8, which zipfile sets by itself.
            return self.filename.encode(code_page), self.flag_bits & ~0x800

    entry = Entry(f"{name}\\1.jpg")
    if with_field:
        checksum = zlib.crc32(entry.filename.encode(code_page))
        body = struct.pack("<BI", 1, checksum) + entry.filename.encode()
        entry.extra = struct.pack("<HH", 0x7075, len(body)) + body
    with zipfile.ZipFile(tmp_path / "z.zip", "w") as zipped:
        zipped.writestr(entry, b"x")
    assert open_data(tmp_path / "z.zip").classes == [name]


def write_zip(archive, names, code_page="utf-8"):
    """Write each name in `code_page` without the UTF-8 flag, with the name as its content."""

    class LegacyZipInfo(zipfile.ZipInfo):
        def _encodeFilenameFlags(self):
            return self.filename.encode(code_page), self.flag_bits & ~0x800

    with zipfile.ZipFile(archive, "w") as zipped:
        for name in names:
            zipped.writestr(LegacyZipInfo(name), name.encode())
    return archive


def read_unpacked(archive, cache, encoding=None):
    directory = unpack_archive(archive, cache, UnpackBudget.for_archives([archive]), encoding)
    return {
        file.relative_to(directory).as_posix(): file.read_text("utf-8")
        for file in list_files(directory)
    }


@pytest.mark.parametrize(
    ("code_page", "classes"),
    [
        ("cp857", ["sağlam", "küllenme"]),
        ("cp866", ["ожог", "здоровые"]),
        # The first name is also valid UTF-8.
        ("gbk", ["叶", "枯萎病"]),
        # The second byte of the first character is a backslash.
        ("shift_jis", ["表面"]),
    ],
)
def test_encoding_setting_decodes_member_names(tmp_path, cache, capsys, code_page, classes):
    names = [f"{name}/1.jpg" for name in classes]
    archive = write_zip(tmp_path / "z.zip", names, code_page)
    for _ in ("extracted", "cached"):
        read_unpacked(archive, cache)
        assert "data.encoding" in capsys.readouterr().err
    assert read_unpacked(archive, cache, code_page) == {name: name for name in names}


@pytest.mark.parametrize("encoding", ["ascii", "no-such-codec"])
def test_wrong_encoding_is_refused(tmp_path, cache, encoding):
    with pytest.raises(KcottonError, match=f"data.encoding={encoding}"):
        read_unpacked(write_zip(tmp_path / "z.zip", ["ожог/1.jpg"], "cp866"), cache, encoding)


def test_names_forbidden_on_windows_are_escaped_reversibly(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(member_names, "_IS_WINDOWS", True)
    names = ["rust?/12:30.jpg", "rust*/12:30.jpg", "healthy /a.jpg", "sp./aux.jpg", "con/1.jpg"]
    contents = read_unpacked(write_zip(tmp_path / "z.zip", names), cache)
    assert not any(map(ntpath.isreserved, contents))
    restored = {member_names.unescape_path(path): text for path, text in contents.items()}
    assert restored == {name: name for name in names}


def test_names_differing_only_in_case_are_both_extracted(tmp_path, cache, monkeypatch):
    # Imitates a case-insensitive file system.
    monkeypatch.setattr(member_names, "escape_path", str.lower)
    names = ["a/IMG.jpg", "a/img.jpg"]
    contents = read_unpacked(write_zip(tmp_path / "z.zip", names), cache)
    assert sorted(contents.values()) == names


@pytest.mark.parametrize("damage", ["delete", "truncate", "add", "delete_manifest"])
def test_damaged_cache_entry_is_unpacked_again(tmp_path, cache, damage):
    archive = write_zip(tmp_path / "z.zip", ["a/1.jpg", "b/2.jpg"])
    expected = read_unpacked(archive, cache)
    (file,) = cache.rglob("1.jpg")
    if damage == "delete_manifest":
        next(cache.rglob(".kcotton-manifest.json")).unlink()
    if damage.startswith("delete"):
        file.unlink()
    else:
        file.with_name("1.jpg" if damage == "truncate" else "3.jpg").write_bytes(b"")
    assert read_unpacked(archive, cache) == expected


def test_complete_cache_entry_is_reused(tmp_path, cache, monkeypatch):
    archive = write_zip(tmp_path / "z.zip", ["a/1.jpg"])
    expected = read_unpacked(archive, cache)
    monkeypatch.delattr(zipfile, "ZipFile")
    assert read_unpacked(archive, cache) == expected


def test_deflate64_error_suggests_workaround(tmp_path):
    with zipfile.ZipFile(tmp_path / "z.zip", "w") as zipped:
        zipped.writestr("a/1.jpg", b"x")
        zipped.filelist[0].compress_type = 9
    with pytest.raises(KcottonError, match="Unpack it with Windows"):
        list_samples(tmp_path / "z.zip")


@pytest.mark.parametrize("suffix", ["zip", "tar.gz"])
@pytest.mark.parametrize(
    ("name", "size", "message"),
    [("../out.jpg", 1, "outside its own"), ("a/1.jpg", 120_000_000, "limits")],
)
def test_oversized_or_unsafe_archive_unpacks_nothing(tmp_path, cache, suffix, name, size, message):
    archive = tmp_path / f"z.{suffix}"
    if suffix == "zip":
        with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as zipped:
            zipped.writestr(name, bytes(size))
    else:
        with tarfile.open(archive, "w:gz", compresslevel=6) as tar:
            member = tarfile.TarInfo(name)
            member.size = size
            tar.addfile(member, io.BytesIO(bytes(size)))
    with pytest.raises(KcottonError, match=message):
        list_samples(archive)
    assert not list(tmp_path.rglob("*.jpg"))
