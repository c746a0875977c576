import re

import pytest

from kcotton import KcottonError
from kcotton.web import litert
from kcotton.web.page import STATIC
from kcotton.web.wording import ENGLISH, read_wording

CLASSES = ["healthy", "leaf_curl"]


def test_default_wording_formats_names_and_has_no_advice():
    wording = read_wording(CLASSES, None, ["Cotton4"])
    assert wording.names == {"healthy": "Healthy", "leaf_curl": "Leaf curl"}
    assert (wording.text["crop"], wording.advice) == ("cotton", {})
    assert read_wording(CLASSES, None, ["photos"]).text["crop"] == ""


def test_wording_table_round_trips(tmp_path):
    text = (
        'Class;Display name;Advice\nLeaf Curl;Enrolamento;"- Avise\no técnico"\npage.plot;Talhão\n'
    )
    (tmp_path / "in.csv").write_bytes(text.encode("cp1252"))
    with pytest.raises(KcottonError, match="CSV UTF-8"):
        read_wording(CLASSES, tmp_path / "in.csv", [])
    (tmp_path / "in.csv").write_bytes(text.encode("utf-8-sig"))
    wording = read_wording(CLASSES, tmp_path / "in.csv", [])
    assert wording.advice == {"leaf_curl": "- Avise\no técnico"}
    assert (wording.names["leaf_curl"], wording.text["plot"]) == ("Enrolamento", "Talhão")
    wording.save(tmp_path / "out.csv")
    reloaded = read_wording(CLASSES, tmp_path / "out.csv", [])
    assert (reloaded.text, reloaded.names) == (wording.text, wording.names)
    assert reloaded.advice["leaf_curl"] == wording.advice["leaf_curl"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("key,text\nleaf_crul,x", "line 2.*Did you mean 'leaf_curl'"),
        ("key,text\npage.leaf,Folha {numero}", "{numero} cannot be filled in"),
        ("key,text,advice\nhealthy,Fine,Wait, and look again", "more cells than headings"),
        ("healthy,Fine", "must be the headings"),
    ],
)
def test_invalid_table_is_refused(tmp_path, table, message):
    (tmp_path / "t.csv").write_text(table)
    with pytest.raises(KcottonError, match=message):
        read_wording(CLASSES, tmp_path / "t.csv", [])


def test_script_uses_only_translatable_keys():
    script = "".join(file.read_text("utf-8") for file in STATIC.glob("*.js"))
    keys = set(re.findall(r'(?:formatText|renderText|showProblem|onProblem)\("(\w+)"', script))
    assert len(keys) > 10
    assert keys <= set(ENGLISH)


def test_runtime_with_wrong_checksum_is_refused(tmp_path, monkeypatch):
    def write_wrong_archive(package, directory):
        (tmp_path / directory / f"litertjs-core-{litert.VERSION}.tgz").write_text("other")

    monkeypatch.setattr(litert, "_run_npm_pack", write_wrong_archive)
    with pytest.raises(KcottonError, match="SHA-512"):
        litert.fetch_runtime(tmp_path)
    assert not list(tmp_path.rglob("*.tgz"))
