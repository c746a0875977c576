"""Every recipe key, with its range and default. docs/recipes.md is generated from this file."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    model_validator,
)

from kcotton.recipe import catalog
from kcotton.utils.errors import suggest_choice

# Marks a registered fusion in a saved recipe, so that the run opens in any process.
_CUSTOM_PREFIX = "custom:"


def _create_choice_validator(choices: Any) -> Any:
    def validate_choice(value: str) -> str:
        if value not in choices:
            raise ValueError(f"{value!r} is not known. {suggest_choice(value, choices)}")
        return value

    return AfterValidator(validate_choice)


def _validate_backbone(name: str) -> str:
    # Whether a path exists is checked when a run starts: a stored recipe must open anywhere.
    if name in catalog.WINNERS or catalog.is_backbone_source(name):
        return name
    raise ValueError(
        f"{name!r} is not a backbone or directory. {suggest_choice(name, catalog.BACKBONES)}"
    )


def _validate_variant_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w+-]{0,59}", name):
        raise ValueError(f"{name!r} must be up to 60 letters, digits, '_', '+' or '-'")
    return name


def _validate_layout(pattern: str) -> str:
    levels = pattern.split("/")
    if "class" not in levels or not set(levels) <= {"class", "plot", "ignore"}:
        raise ValueError(
            f"{pattern!r} must be `class`, `plot` or `ignore` for each level of directories, "
            "with a `class`, as in plot/class"
        )
    return pattern


def _validate_fusion(name: str) -> str:
    if name.removeprefix(_CUSTOM_PREFIX) in catalog.list_fusions():
        return name.removeprefix(_CUSTOM_PREFIX)
    if name.startswith(_CUSTOM_PREFIX):
        return name
    raise ValueError(f"{name!r} is not known. {suggest_choice(name, catalog.list_fusions())}")


def _serialize_fusion(name: str) -> str:
    return _CUSTOM_PREFIX + name if name in catalog.REGISTERED_FUSIONS else name


def _get_default_hidden(model: dict[str, Any]) -> list[int]:
    return catalog.get_default_hidden_units(model.get("fusion"))


def _get_default_dropout(model: dict[str, Any]) -> float:
    return catalog.get_default_dropout(model.get("fusion"))


_Fusion = Annotated[str, AfterValidator(_validate_fusion), PlainSerializer(_serialize_fusion)]
_WrapScalar = BeforeValidator(lambda value: [value] if isinstance(value, str | int) else value)
_Backbone = Annotated[str, AfterValidator(_validate_backbone)]
_Fraction = Annotated[float, Field(ge=0, le=1)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
    )


class Data(Section):
    sources: Annotated[list[str], _WrapScalar] = []
    """Directories, archives, tables or `kaggle:owner/name`. Empty means the synthetic sample."""
    aliases: dict[str, str] = {}
    """Class names to rename or merge, as `theirs: ours`."""
    layout: Annotated[str, AfterValidator(_validate_layout)] | None = None
    """What each level of directories is: `class`, `plot` or `ignore`, as in `plot/class`."""
    subfolders: Literal["group", "ignore"] = "group"
    """Whether a class's subdirectory, or a table's group column, names a plant or plot."""
    path_column: str | None = None
    """The heading of a table's column of photos, if it is not a usual one."""
    label_column: Annotated[list[str], _WrapScalar] = []
    """The heading of its labels, or `none`, or a list of columns that hold 0 or 1 for a label."""
    label_separator: str | None = Field(None, min_length=1)
    """The text between a photo's labels, such as `;` or a space, if it can have several."""
    grade_column: str | None = None
    """The heading of its ordered grades, alone or beside the labels."""
    grade_order: Annotated[list[str], _WrapScalar] = []
    """The grades from lowest to highest. Without `grade_column`, the classes are the grades."""
    group_column: str | None = None
    """The heading of its plants or plots, or `none`. Unset, its design columns together."""
    group_scope: Literal["shared", "source"] = "shared"
    """Whether equal plant or plot names in two sources are the same plant or plot, or not."""
    split_column: str | None = None
    """The heading of its splits, or `none`."""
    encoding: str | None = None
    """The code page, such as `cp1252`, of a table or of a zip's names, if they are not Unicode."""
    masks: str | None = None
    """A directory of masks for some of the photos. With them, the model also measures severity."""
    mask_classes: dict[str, Literal["background", "leaf", "lesion", "ignore"]] = {}
    """What each pixel value, colour or shape name in the masks means, as in `2: lesion`."""
    per_class: int | None = Field(None, ge=1)
    """Use at most this many files of each class from each source, for a quick trial."""
    imbalance: float = Field(1, gt=0, le=1)
    """Each class keeps a random share of its files, between this and 1."""


class Split(Section):
    by: Literal["group", "image"] = "group"
    """`image` is the papers' protocol, which lets copies of test photos into training."""
    folds: int = Field(5, ge=0, le=20)
    """Cross-validation folds; 0 or 1 turns it off."""
    seed: int = Field(42, ge=0, lt=2**31)
    """Seeds the split and the training."""
    val: float = Field(0.18, gt=0, le=0.45)
    """Share for validation. If the folds make that needless, the saved model trains on it too."""
    test: float = Field(0.1, gt=0, le=0.45)
    """Share held out for testing."""


class Model(Section):
    backbones: Annotated[list[_Backbone], _WrapScalar] = Field(
        ["densenet121", "vit_base"], min_length=1, max_length=6
    )
    """One branch each: a built-in name, `hf://...`, `kaggle://...`, `preset://...` or a path."""
    weights: dict[str, str] = {}
    """Local copies of weights, by backbone name."""
    size: int = Field(224, ge=32, le=672)
    """Photos are resized to a square of this side."""
    enhance: bool = False
    """CLAHE and denoising before the branches."""
    class_token: bool = False
    """A transformer also hands the head its class token."""
    blend: bool = False
    """A transformer's map is the mean of four blocks', not the last one's, unless it is tuned."""
    attention: bool = False
    """Self-attention over each branch's map before pooling."""
    fusion: _Fusion = "concat"
    """`concat`, `cross_attention`, `alpha`, `average` (a vote), `masked_concat` or `peaks`."""
    hidden: Annotated[list[Annotated[int, Field(ge=1, le=8192)]], _WrapScalar] = Field(
        default_factory=_get_default_hidden, max_length=6
    )
    """Widths of the hidden layers; `[]` is a linear head, and the default with `peaks`."""
    dropout: float = Field(default_factory=_get_default_dropout, ge=0, lt=1)
    """Dropout in the head. With `peaks` the default is 0."""
    detectors: int = Field(1, ge=1, le=16)
    """With `peaks`, how many kinds of evidence the head looks for in each class."""
    pool_first: bool = False
    """`cross_attention` between pooled vectors, as in the paper."""
    mask_share: float = Field(0.3, gt=0, le=1)
    """Share of each branch's features that `masked_concat` keeps."""
    mask_photos: int = Field(30, ge=2)
    """Training photos that this mask is fitted on."""
    keep: int | None = Field(None, ge=1)
    """With `average`, only this many members vote: the best on validation."""

    @property
    def head_arguments(self) -> dict[str, Any]:
        """The keyword arguments of `models.fusions.HeadConfig`."""
        return {
            "fusion": self.fusion.removeprefix(_CUSTOM_PREFIX),
            "hidden_units": tuple(self.hidden),
            "dropout": self.dropout,
            "attention": self.attention,
            "class_token": self.class_token,
            "detector_count": self.detectors,
            "pool_first": self.pool_first,
            "mask_fraction": self.mask_share,
            "mask_sample_count": self.mask_photos,
        }

    @model_validator(mode="after")
    def _validate_fusion_options(self) -> Self:
        if self.fusion in catalog.PAIRWISE_FUSIONS and len(self.backbones) != 2:
            raise ValueError(f"{self.fusion} needs two backbones, not {len(self.backbones)}")
        if self.class_token and self.fusion == "cross_attention":
            raise ValueError(f"{self.fusion} reads only the maps, so it cannot use class_token")
        if self.keep and self.fusion != "average":
            raise ValueError("keep needs fusion: average")
        if len(set(self.backbones)) < len(self.backbones):
            raise ValueError(f"a backbone is listed twice in backbones={self.backbones}")
        return self


class Augment(Section):
    views: Annotated[int, Field(ge=1, le=256)] | Literal["auto"] = 3
    """Views of each distinct photo, made up by editing; `auto` is 3, or 1 if no class is small."""
    flips: Literal["none", "horizontal", "both"] = "both"
    """Which mirror images to use."""
    rotation: float = Field(25, ge=0, le=180)
    """Largest turn, in degrees."""
    zoom: tuple[Annotated[float, Field(ge=0.25)], Annotated[float, Field(le=4)]] = (1.0, 1.4)
    """Smallest and largest magnification."""
    brightness: float = Field(0.25, ge=0, lt=1)
    """Largest relative change in brightness."""
    colour: float = Field(0.2, ge=0, lt=1)
    """Largest relative change in contrast and saturation."""
    edits: int | None = Field(None, ge=1, le=5)
    """Apply only this many kinds of edit to a view, chosen at random."""


class Phase(Section):
    epochs: int = Field(15, ge=1, le=1000)
    """An epoch shows `augment.views` views of every distinct photo."""
    batch: int = Field(32, ge=1, le=4096)
    """Views in a step; a third as many if `augment.views=auto` gives one view."""
    rate: float = Field(1e-3, gt=0, le=1)
    """AdamW's learning rate."""
    decay: float = Field(1e-2, ge=0, le=10)
    """Weight decay."""
    patience: int | None = Field(None, ge=1)
    """Stop after this many epochs with no better validation loss, and keep the best weights."""
    plateau: int | None = Field(None, ge=1)
    """Halve the rate after this many such epochs. Unset, the rate follows a cosine."""

    warm_up: ClassVar[float] = 0.05
    """The share of the phase over which the rate first rises from zero, as is usual with AdamW."""
    clip_norm: ClassVar[float | None] = None
    """The longest that a step's gradient may be."""


class Train(Phase):
    smoothing: float = Field(0.1, ge=0, lt=1)
    """Label smoothing."""
    weigh: Literal["photo", "file"] = "photo"
    """Whether each distinct photo counts once or, as in the papers, each file."""
    class_weights: bool = False
    """Weigh rare classes up."""


class Finetune(Phase):
    blocks: Annotated[int, Field(ge=0)] | Literal["all"] = 0
    """How many last blocks of each branch to train after the head, or `all`."""
    epochs: int = Field(5, ge=1, le=1000)
    """Epochs of fine-tuning."""
    rate: float = Field(1e-4, gt=0, le=1)
    """AdamW's learning rate."""
    mixed_precision: bool = True
    """Compute in 16 bits when there is a GPU."""

    # AdamW's first steps move every weight by the full rate, which can undo the pretraining.
    warm_up: ClassVar[float] = 0.25
    # With BatchNorm frozen, nothing else keeps one odd batch from throwing a deep network off.
    clip_norm: ClassVar[float | None] = 1.0


class Distil(Section):
    student: _Backbone | None = None
    """A small backbone that learns from the model and is saved in its place."""
    size: int = Field(224, ge=32, le=672)
    """The student's photo size."""
    hint: float = Field(4, ge=0)
    """Weight of matching the map of the teacher's first branch, beside its probabilities."""
    tune_teacher: bool = False
    """`finetune.blocks` tunes the teacher first, and the student then trains all its blocks."""


class Severity(Section):
    measure: bool = False
    """Refuse to train without masks. They may also lie in `masks/`, beside the data's `images/`."""
    steps: int = Field(720, ge=10, le=100_000)
    """Steps of training on the masks. Scoring them on unseen leaves takes as many again."""
    views: int = Field(240, ge=1, le=10_000)
    """Edited views of the masked photos are added until there are this many in all."""


class NotSure(Section):
    unfamiliar: _Fraction = 0.1
    """Share of held-out photos that may be declined as unlike the training data; 0 is off."""
    too_far: _Fraction = 0.15
    """Share of held-out healthy photos that may be declined as taken from too far; 0 is off."""
    damaged: _Fraction = 0.1
    """Share of held-out healthy photos that the damage detector may decline; 0 is off."""
    doubtful: _Fraction = 0.125
    """Share of held-out healthy photos that may be declined for low odds of health; 0 is off."""
    confidence: _Fraction = 0.6
    """Decline when the top class is less likely than this; 0 is off."""
    healthy: Annotated[list[str] | None, _WrapScalar] = None
    """The healthy classes, which get a stricter bar. Unset, they are recognised by name."""
    healthy_confidence: _Fraction | None = None
    """Call a leaf healthy only at this probability or more. Unset, `doubtful` sets the bar."""
    decline: Annotated[list[str], _WrapScalar] = []
    """Photos, or directories of them, that must get "not sure": other crops, soil, hands."""


class Outside(Section):
    source: str
    map: dict[str, str] = {}
    drop_copies: bool = True


class Evaluate(Section):
    outside: dict[str, Outside] = {}
    """Named outside sets: `source`, a class `map`, and `drop_copies` of training photos (on)."""
    interval: Literal["smoothed", "percentile"] = "smoothed"
    """`percentile` is the papers' bootstrap, which collapses at 100%."""
    resamples: int = Field(500, ge=50, le=5000)
    """Bootstrap resamples."""


class Explain(Section):
    methods: Annotated[
        list[Annotated[str, _create_choice_validator(catalog.METHODS)]], _WrapScalar
    ] = Field([name for name in catalog.METHODS if name not in catalog.CONTROLS], min_length=1)
    """Heatmap methods. The `centre` and `random` controls are always added."""
    branch: str | None = None
    """Score this branch's map alone, as the paper does with its CNN."""
    photos: int | None = Field(None, ge=1)
    """Test photos to explain. Unset, 16, and ScoreCAM draws only two."""
    steps: Literal[0] | Annotated[int, Field(ge=2, le=100)] = 2
    """Steps of deletion and of insertion; 0 skips the faithfulness scores."""
    scorecam_channels: Annotated[int, Field(ge=2)] | Literal["all"] = 24
    """Forward passes that ScoreCAM may spend on a branch; `all` is the exact map."""
    masks: str | None = None
    """Directory of lesion masks, or `synthetic` for the paper's, which ignore the photo."""


class Export(Section):
    formats: Annotated[
        list[Annotated[str, _create_choice_validator(catalog.FORMATS)]], _WrapScalar
    ] = Field(["saved_model", "tflite"], min_length=1)
    """Any of `saved_model`, `tflite` and `web`, the offline page, which brings `tflite` too."""
    precision: Literal["float32", "float16", "int8"] = "float32"
    """Of the TFLite file."""
    max_drop: _Fraction = 0.03
    """Refuse a file that loses more held-out accuracy than this."""
    heatmap: bool = False
    """Also write `heatmap.tflite`, which has a heatmap as its second output."""
    wording: str | None = None
    """A table of names, advice and translations for the page."""


class Recipe(Section):
    stages: Annotated[
        list[Annotated[str, _create_choice_validator(catalog.STAGES)]], _WrapScalar
    ] = list(catalog.STAGES)
    """Stages to run. Those that they need run too."""
    paper: Literal["none", "fusion", "cottonleafnet"] = "none"
    """Also score each model by group, and write this paper's tables with its published values."""
    data: Data = Data()
    split: Split = Split()
    model: Model = Model()
    augment: Augment = Augment()
    train: Train = Train()
    finetune: Finetune = Finetune()
    distil: Distil = Distil()
    severity: Severity = Severity()
    not_sure: NotSure = NotSure()
    evaluate: Evaluate = Evaluate()
    explain: Explain = Explain()
    export: Export = Export()
    variants: dict[Annotated[str, AfterValidator(_validate_variant_name)], dict[str, Any]] = Field(
        {}, max_length=64
    )
    """Makes the recipe a study: each entry names a run and the keys that it changes."""

    @property
    def saved_size(self) -> int:
        """The input size of the saved model, in pixels."""
        return self.distil.size if self.distil.student else self.model.size

    @property
    def tunes_model(self) -> bool:
        """Whether `model`'s own branches are fine-tuned, and not only a student."""
        return bool(self.finetune.blocks) and (self.distil.tune_teacher or not self.distil.student)

    @property
    def measures_severity(self) -> bool:
        return self.severity.measure or self.data.masks is not None

    @property
    def can_export_heatmap(self) -> bool:
        """Whether the saved model can classify each feature map position, without gradients."""
        is_single_branch = len(self.model.backbones) == 1 and not self.model.attention
        return is_single_branch or self.distil.student is not None

    @property
    def needs_validation(self) -> bool:
        """Whether early stopping, rate decay or ensemble selection uses the validation split."""
        monitors_validation_loss = any(
            phase.patience or phase.plateau for phase in (self.train, self.finetune)
        )
        return monitors_validation_loss or self.model.keep is not None

    @model_validator(mode="after")
    def _validate_export(self) -> Self:
        if "export" in self.stages and self.model.enhance and not self.distil.student:
            raise ValueError(catalog.ENHANCED_EXPORT_ERROR + " Or leave `export` out of `stages`.")
        if self.export.heatmap and not self.can_export_heatmap:
            raise ValueError("export.heatmap needs a student, or one backbone without attention")
        return self
