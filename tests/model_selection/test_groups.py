import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageOps

import kcotton
from kcotton.model_selection.groups import find_groups


def test_groups_match_the_audit_in_input_order(leaves):
    original = leaves / "synthetic_healthy/00.png"
    ImageOps.mirror(Image.open(original)).save(original.with_name("mirror.jpg"))
    shutil.copy(original, original.with_name("copy.png"))
    rows = kcotton.audit(leaves)["images"][::-1]
    rows.append(rows[0])
    paths = [leaves / row["path"] for row in rows]
    groups = find_groups(paths)
    assert groups.dtype == "int64"
    assert groups.tolist() == [row["scene"] for row in rows]
    assert len(set(groups)) == 40
    names = list(map(str, paths))
    for container in (names, np.array(names), pd.Series(names, index=range(len(names), 0, -1))):
        assert find_groups(container).tolist() == groups.tolist()


def test_unreadable_files_are_named(leaves):
    (leaves / "empty.jpg").touch()
    paths = [leaves / "synthetic_healthy/00.png", leaves / "empty.jpg", leaves / "absent.jpg"]
    with pytest.raises(kcotton.KcottonError, match=r"2 file.*empty\.jpg.*is empty.*absent\.jpg"):
        find_groups(paths)
    with pytest.raises(kcotton.KcottonError, match=r"absent\.jpg"):
        find_groups(paths[2:])


@pytest.mark.parametrize(
    "paths", ["a.jpg", {"a.jpg"}, pd.DataFrame({"path": ["a.jpg"]}), ["a.jpg", np.nan], None]
)
def test_other_inputs_are_refused(paths):
    with pytest.raises(kcotton.KcottonError, match=r"`paths` must be.*Received"):
        find_groups(paths)


def test_empty_input_gives_empty_array():
    assert find_groups([]).shape == (0,)
