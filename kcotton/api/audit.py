"""`audit`, which checks a dataset without training on it."""

from collections.abc import Mapping

from kcotton.api.arguments import (
    PathLike,
    Sources,
    check_dict,
    check_optional_path,
    check_sources,
    create_recipe,
)
from kcotton.api.run import execute_recipe
from kcotton.features.image_cache import ImageCache
from kcotton.model_selection.audit import audit_dataset
from kcotton.pipeline.context import inherit_split_settings, open_training_dataset
from kcotton.pipeline.masks import add_mask_audit
from kcotton.reporting import text
from kcotton.utils.environment import read_environment
from kcotton.utils.errors import KcottonError
from kcotton.utils.progress import log_warning
from kcotton.utils.report import Report


def audit(
    data: Sources, out: PathLike | None = None, settings: Mapping[str, object] | None = None
) -> Report:
    """Find copies, label conflicts, leaks and shortcuts in a dataset.

    Args:
        data: Labelled photos, in any form that `run` takes.
        out: A directory for a report and the split. With none, nothing is written.
        settings: `data.` and `split.` keys.

    Returns:
        The findings, as `audit.json` holds them.

    Example:
        >>> kcotton.audit("leaves")["distinct_photos"]
    """
    overrides = {"data.sources": check_sources(data, "data"), "stages": "audit"}
    recipe = create_recipe(check_dict(settings, "settings") | overrides)
    if output_directory := check_optional_path(out, "out"):
        if (output_directory / "model.keras").exists():
            raise KcottonError(
                f"{output_directory} holds a trained run. Choose another directory for the audit."
            )
        return execute_recipe(recipe, output_directory, until=None)
    images = ImageCache(read_environment().cache)
    dataset = open_training_dataset(recipe, images)
    recipe = inherit_split_settings(recipe, dataset)
    findings = add_mask_audit(audit_dataset(dataset, images, recipe.split), recipe, dataset)
    for warning in text.list_audit_warnings(findings):
        log_warning(warning)
    return Report.from_record(findings, text.format_audit_summary(findings))
