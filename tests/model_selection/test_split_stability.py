"""A group's split and fold are stable across audits."""

import shutil

from PIL import Image, ImageOps

import kcotton


def get_assignments(audit):
    """Return the split and fold of each photo by digest, since files may move."""
    return {row["digest"]: (row["side"], row["fold"]) for row in audit["images"]}


def test_dataset_changes_preserve_other_assignments(leaves, tmp_path):
    for file in leaves.glob("*/0[6-9].png"):
        file.rename(tmp_path / f"{file.parent.name}-{file.name}")
    first = kcotton.audit(leaves, tmp_path / "run")
    tested = [leaves / row["path"] for row in first["images"] if row["split"] == "test"]

    for file in tmp_path.glob("*.png"):
        file.rename(leaves / file.name.replace("-", "/"))
    tested[0].rename(tested[1].with_name("relabelled.png"))
    next(leaves / row["path"] for row in first["images"] if row["split"] == "train").unlink()
    second = kcotton.audit(leaves, tmp_path / "run")

    before, after = get_assignments(first), get_assignments(second)
    assert (len(after), len(before.keys() & after.keys())) == (39, 23)
    assert all(after.get(digest, assignment) == assignment for digest, assignment in before.items())
    assert second["moved"] == []
    assert get_assignments(kcotton.audit(leaves, tmp_path / "run", {"split.seed": 1})) != after


def test_test_assignment_is_restored_after_conflict_is_resolved(leaves, tmp_path):
    first = kcotton.audit(leaves, tmp_path / "run")
    tested = [leaves / row["path"] for row in first["images"] if row["split"] == "test"]
    duplicate = shutil.copy(tested[0], tested[1].with_name("twin.png"))
    assert len(kcotton.audit(leaves, tmp_path / "run")["dropped"]) == 2
    duplicate.unlink()
    assert kcotton.audit(leaves, tmp_path / "run")["images"] == first["images"]


def test_merged_groups_take_the_held_out_split(leaves, tmp_path, capsys):
    first = kcotton.audit(leaves, tmp_path / "run")
    healthy = {row["split"]: row for row in first["images"] if "healthy" in row["path"]}
    trained, tested = healthy["train"], healthy["test"]
    # A mirror image of the training photo, said to be of the test photo's plant.
    ImageOps.mirror(Image.open(leaves / trained["path"])).save(leaves / "new.png")
    lines = ["path,label,group", "new.png,synthetic_healthy,p"]
    lines += [f"{r['path']},{r['label']},{'p' if r is tested else ''}" for r in first["images"]]
    (leaves / "list.csv").write_text("\n".join(lines))

    second = kcotton.audit(leaves / "list.csv", tmp_path / "run")
    assert second["moved"] == [trained["path"]]
    assert get_assignments(second)[trained["digest"]] == ("test", tested["fold"])
    assert "moved to the held-out side" in capsys.readouterr().err
