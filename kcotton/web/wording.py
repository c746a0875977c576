"""The page's UI strings: English defaults, overridden by the user's wording table."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kcotton.datasets.dataset import normalize_name
from kcotton.datasets.directory_names import split_words
from kcotton.datasets.label_schema import GRADE_PREFIX, LabelSchema
from kcotton.datasets.tables.sheets import Row, read_sheets
from kcotton.inference.prediction import PLAIN_SCHEMA
from kcotton.utils.errors import KcottonError, suggest_choice
from kcotton.utils.spreadsheets import write_csv

ENGLISH = {
    "language": "en",
    "direction": "ltr",
    "crop": "",
    "title": "Leaf check",
    "knows": "For {crop} leaves only. It knows: {conditions}.",
    "knows_no_crop": "Only for the crop that it was trained on. It knows: {conditions}.",
    "confirm_with_expert": "It can be wrong. Confirm with an expert before you treat a plant.",
    "synthetic": "This model was trained on drawings, and cannot diagnose a real plant.",
    "plot": "Plot",
    "record_place": "Record where each plant is",
    "no_place": "This phone did not give its position, so none is recorded.",
    "no_saved_place": "{file} does not say where it was taken, so no position is recorded.",
    "place_needs_https": "To record positions, open this page from an https:// address.",
    "no_plot": "No plot",
    "plant": "Plant",
    "plot_kept": "This plant stays in {old}. New plants go in {new}.",
    "move_plant": "Move this plant to {new}",
    "rename_plot": "Rename {old} to {new} (plants: {count})",
    "editing": "You are editing an earlier plant",
    "edited_plot": "Plot of this plant",
    "add_to_edited": "Add a leaf to plant {number}",
    "finish_editing": "Finish editing",
    "take_photo": "Take a photo",
    "add_leaf": "Add another leaf",
    "choose_photos": "Choose saved photos",
    "next_plant": "Next plant",
    "loading": "Getting ready…",
    "ready": "Ready. Fill the picture with one leaf.",
    "working": "Looking at the leaf…",
    "this_plant": "This plant",
    "leaves": "Leaves: {count}",
    "leaf": "Leaf {number}",
    "very_likely": "Very likely ({percent})",
    "likely": "Likely ({percent})",
    "possible": "Possible ({percent})",
    "not_sure": "Not sure",
    "ambiguous": "It fits more than one condition. Try the leaf that shows the signs most clearly.",
    "maybe_damaged": "It looks most like a healthy leaf, but may be damaged. Look at it closely, "
    "and add more leaves. If they look damaged too, ask an expert.",
    "unfamiliar": "It is unlike the leaves that this model knows. Try one leaf that fills the "
    "picture, sharp and in even light. If that fails, ask an expert.",
    "too_far": "It was taken from too far away. Come closer, so that one leaf fills the picture.",
    "undecided": "Too few leaves have a clear answer. Add more leaves of this plant. If they are "
    "not clear either, ask an expert.",
    "no_answer": "No answer yet",
    "pending": "{file} is waiting for its answer.",
    "retry": "Try again (photos with no answer: {count})",
    "photo": "Your photo",
    "heatmap": "Where it looked",
    "label_heatmap": "Where it looked: {name}",
    "less": "little",
    "more": "most",
    "mean_grade": "Mean grade: {grade}",
    "severity": "Lesions cover about {percent} of the leaf.",
    "mean_severity": "Lesions cover about {percent} of these leaves.",
    "no_severity": "No leaf was found to measure. Lay one leaf flat, and fill the picture with it.",
    "lesions": "The lesions that were measured, in pink",
    "method": "Kind of heatmap",
    "similar": "Similar training photos",
    "is_it_right": "Is this right?",
    "tick_labels": "Is this right? Tick everything that the leaf has.",
    "is_grade_right": "Is the grade right?",
    "unchecked": "Not checked",
    "it_is": "It is: {name}",
    "something_else": "Something else",
    "something_else_advice": "You marked a condition that is not listed. Show it to an expert.",
    "checked": "Checked by you",
    "remove": "Remove this photo",
    "undo": "Undo: put the photo back",
    "unreadable": "{file} cannot be opened as a photo. Take it again, or save it as JPEG.",
    "too_large": "{file} is too large. A photo may be up to {megabytes} MB.",
    "too_many": "You chose {count} photos. Choose up to {most} at a time.",
    "failed": "{file} got no answer. The photo is kept. Check the connection and try again.",
    "cannot_start": "This browser cannot run the model. Open the page in a recent Chrome.",
    "log": "Plants so far: {count}",
    "plot_healthy": "Healthy plants: {count} of {total}. No disease was named.",
    "plot_diseased": "Diseased plants: {count} of {total}",
    "plot_undecided": "Too few plants have a clear answer.",
    "time": "Time",
    "answer": "Answer",
    "download": "Download the photos and table",
    "print": "Print",
    "clear": "Delete all plants",
    "confirm_clear": "Delete all plants from this phone? Download them first if you need them.",
    "cannot_keep": "This browser cannot keep the plants. Download them before you close the page.",
    "licence": "Licence of LiteRT.js, which runs the model",
    "gradcam": "Overview (Grad-CAM)",
    "gradcam++": "Overview (Grad-CAM++)",
    "scorecam": "Overview, slow (ScoreCAM)",
    "layercam": "Overview (LayerCAM)",
    "eigencam": "Outline (EigenCAM)",
    "ablationcam": "Overview (AblationCAM)",
    "detail": "Fine detail",
    "none": "No heatmap",
}
_PREFIX = "page."
_KEY_HEADINGS = {"key", "class", "label", "id", "folder"}
_TEXT_HEADINGS = {"text", "name", "display_name", "display", "translation"}
_ADVICE_HEADINGS = {"advice", "recommendation", "treatment"}
_PLACEHOLDER = re.compile(r"\{\w*\}")
_CROPS = (
    "apple banana barley bean cassava chilli citrus cocoa coffee corn cotton cucumber grape "
    "groundnut maize mango millet okra pepper potato rice sorghum soybean sugarcane tea tobacco "
    "tomato wheat"
).split()


@dataclass(frozen=True)
class Wording:
    text: dict[str, str]
    """Every key of `ENGLISH`."""
    names: dict[str, str]
    """What each class and each grade is shown as."""
    advice: dict[str, str]
    """From the user's table only; there is no default advice."""

    def save(self, file: Path) -> None:
        """Write the table that `read_wording` reads, for the user to edit."""
        rows = [[label, name, self.advice.get(label, "")] for label, name in self.names.items()]
        rows += [[_PREFIX + key, text, ""] for key, text in self.text.items()]
        write_csv(file, ["key", "text", "advice"], rows)


def read_wording(
    classes: Sequence[str],
    table: Path | None,
    sources: Sequence[str],
    schema: LabelSchema = PLAIN_SCHEMA,
) -> Wording:
    """Return the UI strings for `classes` and `schema`, with the overrides in `table` applied.

    Unless `table` sets the crop, it is inferred from the names in `sources` and `classes`.
    """
    words = {word.removesuffix("s") for name in (*sources, *classes) for word in split_words(name)}
    crops = [crop for crop in _CROPS if crop.removesuffix("s") in words]
    text = ENGLISH | {"crop": ", ".join(crops)}
    healthy_names = [schema.healthy_name] if schema.kind == "multi_label" else []
    labels = [*classes, *healthy_names, *(GRADE_PREFIX + name for name in schema.grades)]
    wording = Wording(text, {label: _format_display_name(label) for label in labels}, {})
    for row in _read_rows(table) if table else ():
        try:
            _apply_row(wording, *row.cells)
        except ValueError as error:
            raise KcottonError(f"{table}, line {row.line}: {error}") from None
    return wording


def _format_display_name(label: str) -> str:
    display_name = " ".join(label.replace("_", " ").split()) or label
    return display_name[0].upper() + display_name[1:]


def _read_rows(table: Path) -> list[Row]:
    """Return the key, text and advice cells of each row in `table`."""
    if not table.is_file():
        raise KcottonError(f"The wording table {table} does not exist.")
    for sheet in read_sheets(table, None):
        headings = [normalize_name(cell) for cell in sheet.rows[0].cells] if sheet.rows else []
        column_indices = [
            next((index for index, heading in enumerate(headings) if heading in aliases), None)
            for aliases in (_KEY_HEADINGS, _TEXT_HEADINGS, _ADVICE_HEADINGS)
        ]
        if column_indices[0] is None or column_indices[1:] == [None, None]:
            continue
        rows = []
        for line, cells in sheet.rows[1:]:
            if any(cells[len(headings) :]):
                raise KcottonError(
                    f"{table}, line {line}: there are more cells than headings. "
                    "Put quotes around a text that holds a comma."
                )
            padded_cells = cells + [""] * len(headings)
            rows.append(
                Row(
                    line, ["" if index is None else padded_cells[index] for index in column_indices]
                )
            )
        return rows
    raise KcottonError(f"The first row of {table} must be the headings key, text and advice.")


def _apply_row(wording: Wording, key: str, text: str, advice: str) -> None:
    labels = {normalize_name(label): label for label in wording.names}
    if label := labels.get(normalize_name(key)):
        wording.names[label] = text or wording.names[label]
        wording.advice[label] = advice
        return
    page_key = key.lower().removeprefix(_PREFIX)
    if page_key not in ENGLISH:
        hint = suggest_choice(key, [*wording.names, *(_PREFIX + name for name in ENGLISH)])
        raise ValueError(f"{key!r} is not a model class or a page text key. {hint}")
    placeholders = set(_PLACEHOLDER.findall(ENGLISH[page_key]))
    if unknown_placeholders := set(_PLACEHOLDER.findall(text)) - placeholders:
        raise ValueError(
            f"{min(unknown_placeholders)} cannot be filled in. Use only the placeholders of "
            f"{ENGLISH[page_key]!r}."
        )
    wording.text[page_key] = text or wording.text[page_key]
