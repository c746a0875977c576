"""Edits a TFLite file: selects its outputs, and adds the metadata that task libraries read.

The metadata's layout is TFLite's metadata_schema.fbs; the numbers below are its fields' slots.
Google's writer for it, tflite-support, has no release for current Pythons.
"""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kcotton.inference.named_outputs import list_score_outputs
from kcotton.inference.predictor import LITE_METADATA_FILE, LiteMetadata
from kcotton.recipe.catalog import NOT_SURE
from kcotton.tasks.scores import REASONS
from kcotton.tasks.task import Task

LABELS, GRADES = "labels.txt", "grades.txt"
_FEATURES, _IMAGE, _RGB, _NORMALIZATION, _AXIS_LABELS = 1, 2, 1, 1, 2
_NOT_SURE_DESCRIPTION = "0 for a sure answer; " + "; ".join(
    f"{level} if {reason}" for level, reason in REASONS.items()
)
_OUTPUT_DESCRIPTIONS = {
    "scores": f"Each class, then not_sure, which is {_NOT_SURE_DESCRIPTION}",
    "probabilities": f"Each class's probability; {LITE_METADATA_FILE} has any thresholds",
    "grade_probabilities": "Each grade's probability, lowest first; the grade is the median",
    "not_sure": _NOT_SURE_DESCRIPTION,
    "heatmap": "From 0 to 1, for the top class or, with several labels, for each class",
    "severity": "Lesion over leaf; -1 if no leaf is found, and -2 if unfamiliar or too far",
    "regions": "Each pixel's probabilities of being ground, leaf and lesion",
}


def select_outputs(flatbuffer: bytes, names: Sequence[str]) -> Any:
    """Return the unpacked `flatbuffer` with only the outputs `names`, in that order.

    Operators that no selected output depends on are removed.
    """
    model = schema.ModelT.InitFromPackedBuf(flatbuffer, 0)
    graph, signature = model.subgraphs[0], model.signatureDefs[0]
    outputs_by_name = {output.name.decode(): output for output in signature.outputs}
    signature.outputs = [outputs_by_name[name] for name in names]
    graph.outputs = [output.tensorIndex for output in signature.outputs]
    if "scores" in names:
        # Clients may look up such a file's outputs by these names, the converter's defaults.
        for index, output in enumerate(signature.outputs):
            output.name = f"output_{index}".encode()
    else:
        for output in signature.outputs:
            graph.tensors[output.tensorIndex].name = output.name

    required_tensors, operators = set(graph.outputs), []
    for operator in reversed(graph.operators):
        if not required_tensors.isdisjoint(operator.outputs):
            required_tensors.update(operator.inputs)
            operators.append(operator)
    graph.operators = operators[::-1]
    return model


def write_tflite(
    file: Path,
    model: Any,
    outputs: list[str],
    task: Task,
    healthy: list[str],
    precision: str,
) -> None:
    """Write `model`, an unpacked `ModelT`, to `file` with its metadata and labels."""
    entry, buffer = schema.MetadataT(), schema.BufferT()
    entry.name, entry.buffer = "TFLITE_METADATA", len(model.buffers)
    label_files = list_label_files(task)
    buffer.data = list(_build_metadata_buffer(outputs, label_files))
    model.metadata.append(entry)
    model.buffers.append(buffer)
    file.write_bytes(pack_model(model))
    with zipfile.ZipFile(file, "a") as archive:
        for file_name, text in label_files.values():
            archive.writestr(file_name, text)
        lite_metadata = _create_lite_metadata(model, task.classes, healthy, precision).model_copy(
            update={
                "outputs": tuple(outputs),
                "task": None if task.schema.is_plain else task.get_config(),
            }
        )
        archive.writestr(LITE_METADATA_FILE, lite_metadata.model_dump_json(exclude_none=True))


def pack_model(model: Any) -> bytes:
    """Serialize `model`, an unpacked `ModelT`."""
    weight_bytes = sum(len(item.data) for item in model.buffers if item.data is not None)
    builder = flatbuffers.Builder(weight_bytes + 2**21)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def get_builtin_code(operator_code: Any) -> int:
    """Return the `BuiltinOperator` value of an `OperatorCodeT`, which has two fields for it."""
    return int(max(operator_code.builtinCode, operator_code.deprecatedBuiltinCode))


def get_runtime_version_buffer(model: Any) -> Any:
    """Return the buffer that holds the oldest runtime version which can load `model`."""
    (entry,) = (entry for entry in model.metadata if entry.name == b"min_runtime_version")
    return model.buffers[entry.buffer]


def list_label_files(task: Task) -> dict[str, tuple[str, str]]:
    """Return, by output name, the name and the text of the file that names the output's entries."""
    files = {
        "scores": (LABELS, [*task.classes, NOT_SURE]),
        "probabilities": (LABELS, task.classes),
        "grade_probabilities": (GRADES, list(task.schema.grades)),
    }
    return {
        output: (file_name, "".join(f"{name}\n" for name in names))
        for output, (file_name, names) in files.items()
        if output in list_score_outputs(task)
    }


def _create_lite_metadata(
    model: Any, classes: list[str], healthy: list[str], precision: str
) -> LiteMetadata:
    names = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
    operators: dict[str, int] = {}
    for operator in model.operatorCodes:
        name = names[get_builtin_code(operator)]
        operators[name] = max(operator.version, operators.get(name, 0))
    return LiteMetadata(
        classes=classes,
        healthy=healthy,
        precision=precision,
        operators=dict(sorted(operators.items())),
        oldest_runtime=bytes(get_runtime_version_buffer(model).data).rstrip(b"\0").decode(),
    )


def _build_metadata_buffer(outputs: list[str], label_files: dict[str, tuple[str, str]]) -> bytes:
    builder = flatbuffers.Builder(1024)
    create_string = builder.CreateString

    def create_table(offsets: dict[int, int], byte_fields: dict[int, int] | None = None) -> int:
        builder.StartObject(8)
        for slot, offset in offsets.items():
            builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
        for slot, value in (byte_fields or {}).items():
            builder.PrependUint8Slot(slot, value, 0)
        return builder.EndObject()

    def create_vector(*offsets: int) -> int:
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    def create_tensor(
        name: str,
        description: str,
        content_type: int,
        properties: int,
        extra_fields: dict[int, int],
    ) -> int:
        return create_table(
            {
                0: create_string(name),
                1: create_string(description),
                3: create_table({1: properties}, {0: content_type}),
            }
            | extra_fields
        )

    # The graph normalizes its input, so the metadata declares an identity normalization.
    mean, std = (builder.CreateNumpyVector(np.array([value], "float32")) for value in (0, 1))
    identity = create_table({1: create_table({0: mean, 1: std})}, {0: _NORMALIZATION})
    input_tensor = create_tensor(
        "photo",
        "RGB from 0 to 255",
        _IMAGE,
        create_table({}, {0: _RGB}),
        {4: create_vector(identity)},
    )
    output_tensors = []
    for name in outputs:
        fields = {}
        if name in label_files:
            file = create_table({0: create_string(label_files[name][0])}, {2: _AXIS_LABELS})
            fields[6] = create_vector(file)
        output_tensors.append(
            create_tensor(name, _OUTPUT_DESCRIPTIONS[name], _FEATURES, create_table({}), fields)
        )
    graph = create_table({2: create_vector(input_tensor), 3: create_vector(*output_tensors)})
    builder.Finish(
        create_table(
            {
                0: create_string("kcotton classifier"),
                3: create_vector(graph),
                7: create_string("1.0.0"),
            }
        ),
        b"M001",
    )
    return bytes(builder.Output())
