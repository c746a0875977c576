"""The report's description of each heatmap method, and its recommendation."""

from typing import NamedTuple

from kcotton.xai.records import MIN_PHOTOS_TO_RANK, Explanations

METHODS = {
    "gradcam": "Marks the broad areas that raise the class. It is the usual choice.",
    "gradcam++": "Like gradcam, but tries to cover every patch of the disease.",
    "scorecam": "Hides parts of the photo and watches the answer. It is slow.",
    "layercam": "Like gradcam, but judges each position on its own.",
    "eigencam": "Shows what stands out in the photo, whatever the class.",
    "ablationcam": "Switches off each of the model's features and watches the answer.",
    "detail": "Uses earlier layers of the model, and so can show single lesions.",
    "centre": "A control that never looks at the photo: a blob in the middle.",
    "random": "A control that never looks at the photo: noise.",
}


class Advice(NamedTuple):
    method: str | None
    """None if the evidence supports no choice."""
    text: str


def recommend_method(explanations: Explanations) -> Advice:
    advice = _recommend_by_scores(explanations)
    if explanations.masks != "synthetic":
        return advice
    caveat = "The masks are synthetic, so this does not show that any method finds lesions."
    return advice._replace(text=f"{advice.text} {caveat}")


def _recommend_by_scores(explanations: Explanations) -> Advice:
    ranked_methods = [
        summary for summary in explanations.methods.values() if summary.beats_controls is not None
    ]
    if not ranked_methods:
        return Advice(
            None,
            "The methods are not ranked, since that takes scores for at least "
            f"{MIN_PHOTOS_TO_RANK} distinct photos. Treat the pictures as hints.",
        )
    criterion = (
        "at finding the masks"
        if explanations.ranked_by == "mean"
        else "at showing what the model uses"
    )
    if top_methods := [summary.name for summary in ranked_methods if summary.beats_controls]:
        text = f"Believe {top_methods[0]}. It clearly beats both controls {criterion}."
        if top_methods[1:]:
            verb = "do" if top_methods[2:] else "does"
            text += (
                f" So {verb} {', '.join(top_methods[1:])}, with a lower score, which may be chance."
            )
        return Advice(top_methods[0], text)
    if informative_methods := [summary.name for summary in ranked_methods if summary.beats_random]:
        return Advice(
            informative_methods[0],
            f"Use {informative_methods[0]}, as a rough guide. "
            f"It scores highest of those that clearly beat noise {criterion}. "
            "But no method clearly beats a blob in the middle of the photo, so do not "
            "read single lesions from any of them.",
        )
    return Advice(
        None, f"Believe none of them for this model. None clearly beats noise {criterion}."
    )
