"""Estimates incidence, disease index and severity for a plot, a date or a whole survey."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from kcotton.datasets.label_schema import LabelSchema
from kcotton.inference.prediction import list_healthy_labels
from kcotton.surveying.class_shares import ShareEstimator
from kcotton.surveying.grades import DiseaseIndexEstimator
from kcotton.surveying.intervals import compute_mean_interval
from kcotton.surveying.records import NO_CLASS, Assessment, Estimate, Incidence, Plant, PlotSummary

PLAIN_SCHEMA = LabelSchema()
_PRESENT, _ABSENT = "present", "absent"
# These two keep severity's coverage above 92% for skewed severities and 5 to 100 plants.
_SEVERITY_PRIOR_COUNT = 3
_SEVERITY_MARGIN = 1.5


class SurveyEstimator:
    """Summarizes subsets of `plants`. The whole survey supplies the priors of each subset."""

    def __init__(
        self,
        plants: Sequence[Plant],
        classes: Sequence[str],
        healthy: Sequence[str],
        with_severity: bool,
        schema: LabelSchema = PLAIN_SCHEMA,
    ) -> None:
        self._classes, self._with_severity, self._schema = classes, with_severity, schema
        self._healthy = [*list_healthy_labels(schema, healthy), *healthy]
        self._parse_labels = functools.cache(lambda text: schema.parse_annotation(text).labels)
        self._severity_bound = self._compute_severity_bound(plants)
        self._disease_index = DiseaseIndexEstimator(plants, schema)
        self._plants = plants
        self._shares, self._traits = None, []
        if schema.kind == "single_label":
            self._shares = ShareEstimator(plants, classes, healthy)
        else:
            self._traits = [
                _TraitEstimator(plants, functools.partial(self._has_label, name))
                for name in classes
            ]

    def summarize_plants(self, plants: Sequence[Plant]) -> PlotSummary:
        answer_counts = Counter(plant.assessment.answer for plant in plants)
        label_counts = Counter(
            name for plant in plants for name in self._parse_labels(plant.assessment.answer or "")
        )
        checked_count = sum(bool(plant.checked) for plant in plants)
        design_effect = _compute_design_effect(plants)
        shares = (
            self._shares.estimate_shares(plants, design_effect)
            if self._shares
            else [trait.estimate_share(plants, design_effect) for trait in self._traits]
        )
        incidence = {
            name: Incidence(
                **dict(share),
                counted=label_counts[name],
                least=label_counts[name] / len(plants),
                most=(label_counts[name] + answer_counts[None]) / len(plants),
            )
            for name, share in zip(self._classes, shares, strict=True)
        }
        estimates = {}
        if self._healthy:
            estimates["any_disease"] = self._estimate_any_disease(plants, design_effect, incidence)
        if self._schema.grades:
            estimates["disease_index"] = self._disease_index.estimate_index(plants, design_effect)
        if self._with_severity:
            estimates["severity"] = self._estimate_severity(plants, design_effect)
        leaves = [leaf for plant in plants for leaf in plant.leaves]
        return PlotSummary(
            photos=len(leaves),
            plants=len(plants),
            declined=answer_counts[None],
            unresolved=sum(not plant.assessment.counted_as for plant in plants),
            maybe_damaged=sum(plant.assessment.may_be_damaged for plant in plants),
            relabelled=sum(bool(leaf.correction or leaf.grade_correction) for leaf in leaves),
            checked=checked_count,
            checked_grades=sum(plant.checked_index is not None for plant in plants),
            corrected=checked_count > 0,
            incidence=incidence,
            **estimates,
        )

    @functools.cached_property
    def _any_disease(self) -> "_TraitEstimator":
        return _TraitEstimator(self._plants, self._is_disease)

    def _has_label(self, name: str, text: str) -> bool:
        return name in self._parse_labels(text)

    def _is_disease(self, text: str) -> bool:
        return text != NO_CLASS and text not in self._healthy

    def _estimate_any_disease(
        self, plants: Sequence[Plant], design_effect: float, incidence: dict[str, Incidence]
    ) -> Estimate:
        """Return the share with any disease, within the bounds that `incidence` implies.

        Unless plants are checked, those that may be damaged raise the upper bound.
        """
        diseases = [share for name, share in incidence.items() if self._is_disease(name)]
        share = (
            diseases[0]
            if len(diseases) == 1
            else self._any_disease.estimate_share(plants, design_effect)
        )
        value, low, high = share.value, share.low or 0, share.high or 0
        if value is not None and diseases:
            values = [share.value or 0 for share in diseases]
            minimum = sum(values) if self._shares else max(values)
            value = min(max(value, minimum), sum(values), 1)
            low, high = min(low, value), max(high, value)
        if not any(plant.checked for plant in plants):
            damaged_count = sum(plant.assessment.may_be_damaged for plant in plants)
            high = min(1, high + damaged_count / len(plants))
        return Estimate(value=value, low=low, high=high)

    def _estimate_severity(self, plants: Sequence[Plant], design_effect: float) -> Estimate:
        severities = [plant.assessment.severity for plant in plants]
        values = np.array([severity for severity in severities if severity is not None])
        if not len(values):
            return Estimate(value=None, low=None, high=None)
        upper_value = min(self._severity_bound, self._compute_severity_bound(plants))
        low, high = compute_mean_interval(values, upper_value, design_effect)
        return Estimate(value=values.mean(), low=low, high=high)

    def _compute_severity_bound(self, plants: Sequence[Plant]) -> float:
        """Return an upper bound on the severity of an unsampled plant.

        It decreases from 1 towards the observed maximum as the count of diseased `plants` grows.
        """
        assessments = [plant.assessment for plant in plants if plant.assessment.severity]
        diseased_count = sum(
            assessment.counted_as not in self._healthy for assessment in assessments
        )
        maximum = max((assessment.severity or 0 for assessment in assessments), default=0)
        prior_bound = _SEVERITY_PRIOR_COUNT / (_SEVERITY_PRIOR_COUNT + diseased_count)
        return min(1, max(prior_bound, _SEVERITY_MARGIN * maximum))


class _TraitEstimator:
    """Estimates the share of plants whose class has a trait, as one class against the rest.

    `plants` is the whole survey, and `has_trait` takes a value of `Prediction.label`.
    """

    def __init__(self, plants: Sequence[Plant], has_trait: Callable[[str], bool]) -> None:
        self._has_trait = has_trait
        binary_plants = list(map(self._binarize_plant, plants))
        self._shares = ShareEstimator(binary_plants, [_PRESENT, _ABSENT], [_ABSENT])

    def estimate_share(self, plants: Sequence[Plant], design_effect: float) -> Estimate:
        binary_plants = list(map(self._binarize_plant, plants))
        return self._shares.estimate_shares(binary_plants, design_effect)[0]

    def _binarize_plant(self, plant: Plant) -> Plant:
        answer, counted_as, suspected, checked = (
            text and (_PRESENT if self._has_trait(text) else _ABSENT)
            for text in (*plant.assessment[:3], plant.checked)
        )
        is_suspected = suspected == _PRESENT and counted_as != _PRESENT
        assessment = Assessment(
            answer if answer == counted_as else None,
            counted_as,
            _PRESENT if is_suspected else None,
            severity=None,
        )
        return Plant(plant.design, [], assessment, checked, plant.weight)


def _compute_design_effect(plants: Sequence[Plant]) -> float:
    """Return Kish's design effect, with the dates of one named plant as a cluster."""
    cluster_sizes = Counter(
        plant.design._replace(date=None) if plant.design.plant else index
        for index, plant in enumerate(plants)
    )
    return sum(size**2 for size in cluster_sizes.values()) / len(plants)
