"""The stage runner: executes the stages of one run that are missing or outdated."""

from kcotton.model_selection.split import check_trainable
from kcotton.model_selection.split_table import SplitTable
from kcotton.pipeline.context import RunContext
from kcotton.pipeline.plan import Plan, create_plan
from kcotton.pipeline.stages import Stages
from kcotton.pipeline.web_export import WebExport
from kcotton.reporting.report import write_run_report
from kcotton.storage.run_directory import RunDirectory
from kcotton.utils.errors import KcottonError
from kcotton.utils.process import allocate_gpu_memory_on_demand
from kcotton.utils.progress import log_info
from kcotton.utils.random_state import preserve_random_state
from kcotton.utils.tensorflow_process import TensorFlowChild


def run_stages(context: RunContext, until: str | None) -> None:
    """Execute the stages up to `until` in the run directory, and write the report."""
    directory = context.directory
    with directory.acquire_lock():
        if directory.state.variants:
            raise KcottonError(f"{directory.path} contains a study. Choose another directory.")
        plan = create_plan(context, until)
        for stage in plan.requested:
            if stage not in plan.to_run:
                log_info(f"{stage}: already done")
        try:
            with preserve_random_state(), allocate_gpu_memory_on_demand():
                _execute_plan(plan, context)
        except KcottonError:
            # Report the finished stages, unless they belong to a different dataset.
            if directory.is_stage_finished("audit") and context.has_same_files("audit"):
                update_report(context)
            raise
        update_report(context)


def update_report(context: RunContext) -> None:
    with context.directory.replace_report():
        write_run_report(context.directory, context.dataset)


def _execute_plan(plan: Plan, context: RunContext) -> None:
    directory, stages = context.directory, Stages(context)
    # Validate the masks and the web export's inputs before training; the results are unused here.
    if "explain" in plan.to_run:
        stages.get_explanation_masks()
    if "train" in plan.to_run:
        stages.check_severity_masks()
    if "export" in plan.to_run:
        WebExport.from_context(context)
    audit = stages.run_audit_stage() if "audit" in plan.to_run else directory.read_audit()
    table = SplitTable.from_audit(context.dataset, audit)

    trained = None
    if "train" in plan.to_run and directory.is_stage_finished("train"):
        # Train before discarding, so that a failure leaves the existing model intact.
        check_trainable(table)
        trained = stages.run_train_stage(table)
    _discard_outdated_stages(plan, directory)
    if "audit" in plan.to_run:
        stages.save_audit(audit)
    if "train" in plan.to_run:
        check_trainable(table)
        directory.update_state(class_mappings=dict(context.class_mappings))
        stages.save_training(trained or stages.run_train_stage(table))
        del trained

    if "evaluate" in plan.to_run:
        stages.run_evaluate_stage()
    if "export" in plan.to_run:
        # Started first, so that it imports TensorFlow while explaining leaves a core idle.
        with TensorFlowChild() as converter:
            if "explain" in plan.to_run:
                stages.run_explain_stage()
            stages.run_export_stage(converter)
    elif "explain" in plan.to_run:
        stages.run_explain_stage()


def _discard_outdated_stages(plan: Plan, directory: RunDirectory) -> None:
    """Back up the run, then delete the results of `plan.outdated`."""
    if plan.outdated:
        log_info(
            f"The photos or settings changed for: {', '.join(plan.outdated)}. "
            f"The earlier run is kept in {directory.create_backup()}."
        )
        directory.delete_stage_outputs(plan.outdated)
    elif occupied := [stage for stage in plan.to_run if directory.has_stage_files(stage)]:
        log_info(
            f"{', '.join(occupied)}: the existing files are kept in {directory.create_backup()}."
        )
    # Migrating needs the stored recipe, so it comes first.
    directory.update_state()
    directory.save_recipe(plan.recipe)
