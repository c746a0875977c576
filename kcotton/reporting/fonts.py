"""Finds installed fonts for the characters that matplotlib's default font lacks."""

import contextlib
import functools
import re

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text

from kcotton.utils.progress import log_warning


def add_fallback_fonts(figure: Figure) -> bool:
    """Give each text in `figure` the font families that it needs, and return whether any did."""
    has_fallback = False
    for text in figure.findobj(Text):
        if families := _find_fallback_families(text.get_text())[0]:
            text.set_fontfamily([*text.get_fontfamily(), *families])
            has_fallback = True
    return has_fallback


def replace_undrawable_labels(figure: Figure) -> None:
    """Reduce each numbered name that no installed font can draw to its number."""
    for axes in figure.axes:
        for axis in (axes.xaxis, axes.yaxis):
            labels = [label.get_text() for label in axis.get_ticklabels()]
            if (replacements := list(map(_get_drawable_label, labels))) != labels:
                axis.set_ticklabels(replacements)
    for legend in figure.legends:
        for text in legend.get_texts():
            text.set_text(_get_drawable_label(text.get_text()))


def _get_drawable_label(label: str) -> str:
    number = re.match(r"\d+(?=\. )", label)
    if not number or _find_fallback_families(label)[1]:
        return label
    _warn_of_missing_font()
    return number[0]


@functools.cache
def _warn_of_missing_font() -> None:
    log_warning(
        "no installed font can draw some names, so the PDF charts show their numbers. "
        "The SVG charts have the names. Install a font for their script, such as Noto Sans."
    )


@functools.lru_cache(maxsize=1024)
def _find_fallback_families(text: str) -> tuple[tuple[str, ...], bool]:
    """Return the extra font families for `text`, and whether they cover all its characters."""
    if text.isascii():
        return (), True
    default_font = font_manager.findfont(font_manager.FontProperties())
    missing = {ord(character) for character in text if character.isprintable()}
    missing -= font_manager.get_font(default_font).get_charmap().keys()
    families = []
    # matplotlib's cached font list omits the fonts that were installed after it was built.
    for path in sorted(font_manager.findSystemFonts()) if missing else ():
        # Damaged and bitmap fonts raise these errors.
        with contextlib.suppress(OSError, RuntimeError):
            font = font_manager.get_font(path)
            covered = {code for code in missing if font.get_char_index(code)}
            # A Last Resort font maps every character to a box.
            if covered and "lastresort" not in font.family_name.replace(" ", "").lower():
                font_manager.fontManager.addfont(path)
                families.append(font.family_name)
                missing -= covered
        if not missing:
            break
    return tuple(families), not missing
