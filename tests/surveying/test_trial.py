import datetime
import itertools
from pathlib import Path

import numpy as np
import pytest
from helpers import read_rows
from scipy import special, stats

from kcotton.datasets.dataset import Design
from kcotton.reporting.survey import format_survey_summary, write_survey_report
from kcotton.reporting.survey_ranking import build_answer
from kcotton.surveying import trial_anova
from kcotton.surveying.records import Assessment, Estimate, Plant, PlotSummary, Survey
from kcotton.surveying.trial import analyze_trial
from kcotton.surveying.trial_anova import assign_group_letters, compare_treatments, fit_block_model
from kcotton.surveying.trial_tables import write_trial_tables

EFFECTS = {"A": 0.1, "B": 0.12, "C": 0.5}


def create_plot(value, day=None, **design):
    low, high = (0, 1) if value is None else (max(value - 0.05, 0), min(value + 0.05, 1))
    if day is not None:
        design["date"] = (datetime.date(2026, 7, 1) + datetime.timedelta(day)).isoformat()
    counts = dict.fromkeys("declined unresolved maybe_damaged relabelled checked".split(), 0)
    estimate = Estimate(value=value, low=low, high=high)
    return PlotSummary(
        **({"plot": design.get("treatment")} | design),
        **counts,
        photos=20,
        plants=20,
        corrected=False,
        incidence={},
        any_disease=estimate,
        disease_index=estimate,
    )


def analyze_plots(plots):
    survey = Survey(
        warnings=[],
        classes=[],
        healthy=[],
        grades=["0", "1", "2"],
        plots={
            f"unit{index}" if plot.date or plot.block else plot.plot: plot
            for index, plot in enumerate(plots)
        },
        dates={},
        overall=create_plot(float(np.mean([plot.any_disease.value or 0 for plot in plots]))),
        notes=[],
        skipped=[],
    )
    return analyze_trial(survey)


def create_trial(days=(0, 10, 20), block_count=3, effects=EFFECTS, stagger=0, **design):
    """Each plot's disease grows by 0.01 a day, and block 2 has 0.1 more than block 0."""
    return [
        create_plot(
            effect + 0.05 * block + 0.01 * (day + stagger * block) + 0.01 * ((block + index) % 3),
            day + stagger * block,
            **({"block": str(block), "treatment": name, "plot": f"{block}{index}"} | design),
        )
        for block in range(block_count)
        for index, (name, effect) in enumerate(effects.items())
        for day in days
    ]


def get_audpcs(result):
    return {name: treatment.audpc.value for name, treatment in result.treatments.items()}


def test_audpc_matches_agricolae():
    """The example of `audpc` in agricolae (F. de Mendiburu): 1015, or 0.725 relative."""
    plots = [create_plot(value, day, plot="1") for day, value in [(14, 0.4), (21, 0.8), (28, 0.9)]]
    result = analyze_plots(plots)
    assert result.trial.plots["plot 1"].audpc.value == pytest.approx(1015 / 100)
    assert result.trial.plots["plot 1"].mean.value == pytest.approx(0.725)
    assert "treatments" not in result.model_dump()


def test_incomplete_blocks_match_agricolae():
    """`BIB.test(test="tukey")` in agricolae's tutorial (F. de Mendiburu), on Joshi's wheat."""
    varieties = "123 124 135 146 156 236 245 256 345 346".replace(" ", "")
    yields = (
        "69 54 50 77 65 38 72 45 54 63 60 39 70 65 54 65 68 67 57 60 62 59 65 63 75 62 61 59 55 56"
    )
    result = analyze_plots(
        [
            create_plot(int(value) / 100, block=str(index // 3), treatment=varieties[index])
            for index, value in enumerate(yields.split())
        ]
    )
    anova = result.trial.anova
    assert (anova.treatment_df, anova.error_df, round(anova.error_variance * 1e4, 1)) == (
        5,
        15,
        57.5,
    )
    assert (round(anova.f_value, 2), round(anova.p_value, 3)) == (4.02, 0.016)
    means = [result.treatments[name].mean for name in "123456"]
    assert [round(100 * mean.value) for mean in means] == [75, 59, 59, 55, 60, 54]
    assert round(100 * (means[0].high - means[0].value) / stats.t.ppf(0.975, 15), 1) == 3.7
    pairs = sorted(result.trial.comparisons, key=lambda pair: sorted([pair.first, pair.second]))
    assert [round(100 * pair.value, 2) for pair in pairs[:5]] == [16.42, 16.58, 20.17, 15.08, 20.75]
    assert [pair.p_value for pair in pairs] == pytest.approx(
        [0.07, 0.067, 0.019, 0.11, 0.015, 1, 0.979, 1, 0.962, 0.983, 1, 0.967, 0.927, 1, 0.891],
        abs=6e-4,  # The tutorial prints three decimals.
    )
    assert [pair.first + pair.second for pair in pairs if pair.differs] == ["14", "16"]
    assert [row.groups for row in result.treatments.values()] == ["a", "ab", "ab", "ab", "b", "b"]


def test_complete_blocks_match_agricolae():
    """The clone and nitrogen trial in agricolae's tutorial (F. de Mendiburu), as 9 treatments."""
    yields = [
        [6, 7, 9, 13, 16, 20, 8, 8, 9],
        [7, 8, 8, 12, 17, 18, 10, 9, 12],
        [9, 9, 9, 14, 18, 21, 11, 12, 11],
        [8, 10, 10, 15, 16, 22, 9, 9, 9],
    ]
    fit = fit_block_model(np.ravel(yields), list("abcdefghi") * 4, np.repeat(range(4), 9))
    error_variance = fit.error_sum_of_squares / fit.error_df
    assert (fit.error_df, round(error_variance, 1)) == (24, 1.2)
    assert fit.treatment_sum_of_squares == pytest.approx(498 + 54 + 43, abs=1)
    lower_bounds = (fit.means - fit.compute_margins(error_variance)).round(1)
    assert lower_bounds.tolist() == [6.4, 7.4, 7.9, 12.4, 15.6, 19.1, 8.4, 8.4, 9.1]


@pytest.mark.parametrize("max_integrals", [48, 24])
def test_unequal_groups_without_blocks_match_scipy(max_integrals, monkeypatch):
    monkeypatch.setattr(trial_anova, "_MAX_INTEGRALS", max_integrals)
    random = np.random.default_rng(0)
    groups = [
        random.normal(index / 2, 1, 2 + index % 3)
        for index in range(4 if max_integrals > 24 else 8)
    ]
    names = [str(index) for index, group in enumerate(groups) for _ in group]
    fit = fit_block_model(np.concatenate(groups), names, [None] * len(names))
    test = compare_treatments(fit, fit.error_sum_of_squares / fit.error_df)
    assert test.compute_p_values() == pytest.approx(stats.tukey_hsd(*groups).pvalue, abs=2e-3)


def test_letters_are_shared_by_exactly_the_pairs_that_do_not_differ():
    differs = np.triu(np.random.default_rng(0).random((9, 9)) < 0.4, 1)
    differs |= differs.T
    letters = assign_group_letters(differs)
    assert [
        [not set(first) & set(second) for second in letters] for first in letters
    ] == differs.tolist()


@pytest.mark.parametrize(("log_odds", "missing_share"), [(-1, 0), (-4, 0.05)])
def test_equal_varieties_rarely_differ(log_odds, missing_share, monkeypatch):
    """6 varieties, 3 blocks and 3 dates of 20 plants, with block and plot effects."""
    # The decisions use the critical range, so the slow p-values are not needed.
    monkeypatch.setattr(trial_anova.TukeyTest, "compute_p_values", lambda test: test.margins * 0)
    random, false_claim_count = np.random.default_rng(0), 0
    for _ in range(200):
        effects = log_odds + random.normal(0, 0.5, (3, 1)) + random.normal(0, 0.4, (3, 6))
        plots = [
            create_plot(
                random.binomial(20, special.expit(effects[block, variety] + day / 28)) / 20,
                day,
                block=str(block),
                treatment=str(variety),
            )
            for block, variety, day in itertools.product(range(3), range(6), (0, 14, 28))
            if random.random() >= missing_share
        ]
        false_claim_count += any(pair.differs for pair in analyze_plots(plots).trial.comparisons)
    assert false_claim_count <= 0.07 * 200


def test_trial_is_ranked_in_summary_page_and_tables(tmp_path):
    result = analyze_plots(create_trial(effects={"<A>": 0.1, "=B": 0.11, "C": 0.5}))
    assert get_audpcs(result) == pytest.approx({"C": 13.2, "=B": 5.4, "<A>": 5.2})
    assert [row.groups for row in result.treatments.values()] == ["a", "b", "b"]
    assert [point.value for point in result.treatments["C"].curve] == pytest.approx(
        [0.56, 0.66, 0.76]
    )
    summary = format_survey_summary(result, Path("out"))
    assert summary.startswith("C is the most diseased treatment.")
    assert "<A> has the least, 26.0%, but =B may be as good." in summary
    write_survey_report(tmp_path, "trial", result, [])
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<h2>C is the most diseased treatment</h2>" in page
    assert "<A>" not in page
    assert page.count("data:image/svg+xml") == 3
    units = {
        name: [Plant(Design(treatment=plot.treatment), [], Assessment(None, None, None, None))]
        for name, plot in result.plots.items()
    }
    write_trial_tables(tmp_path, result, units)
    names = ("treatments", "audpc", "curves", "comparisons")
    tables = [read_rows(tmp_path / f"{name}.csv") for name in names]
    assert list(map(len, tables)) == [3, 9, 9, 3]
    assert float(tables[3][0]["audpc_difference"]) == pytest.approx(7.8)


def test_missing_middle_visit_is_interpolated():
    plots = create_trial()
    result = analyze_plots(plots[:1] + plots[2:])
    assert get_audpcs(result) == pytest.approx({"C": 13.2, "B": 5.6, "A": 5.2})
    assert result.trial.notes == ["A straight line bridges a missing visit in: plot 00."]


def test_plot_without_last_visit_is_excluded_and_blocks_adjust_for_it():
    plots = create_trial()
    plots[-1] = create_plot(None, 20, block="2", treatment="C", plot="22")
    result = analyze_plots(plots)
    assert (result.trial.days, result.treatments["C"].plots) == (20, 2)
    # The mean of the two remaining plots is 12.2.
    assert result.treatments["C"].audpc.value == pytest.approx(13.2, abs=0.1)
    assert "first or last visit is missing: plot 22" in result.trial.notes[-1]


def test_staggered_visits_share_one_period():
    result = analyze_plots(create_trial(stagger=1))
    assert result.trial.days == 18
    assert result.treatments["A"].audpc.value == pytest.approx(18 * 0.27)
    assert [(point.date, point.plots) for point in result.treatments["A"].curve] == [
        ("2026-07-02", 3),
        ("2026-07-12", 3),
        ("2026-07-22", 3),
    ]


def test_sites_have_their_own_blocks_and_periods():
    reversed_effects = {"A": 0.3, "B": 0.12, "C": 0.1}
    plots = create_trial(site="east") + create_trial(
        (-9, 31), effects=reversed_effects, site="west"
    )
    result = analyze_plots(plots)
    assert (result.trial.anova.blocks, result.trial.days) == (6, 30)
    assert [point.site for point in result.treatments["A"].curve] == ["east"] * 3 + ["west"] * 2
    assert "change from site to site" in result.trial.notes[-1]


def test_one_date_is_tested_without_audpc():
    result = analyze_plots(create_trial(days=[0], block=None))
    assert (result.trial.anova.blocks, result.trial.anova.error_df) == (1, 6)
    assert [(row.audpc, row.groups) for row in result.treatments.values()] == [
        (None, "a"),
        (None, "b"),
        (None, "b"),
    ]


@pytest.mark.parametrize(
    ("plots", "reason"),
    [
        (create_trial(block_count=1), "no replicates"),
        (
            create_trial(effects={"A": 0.1}, site="east")
            + create_trial(effects={"B": 0.5}, site="west"),
            "never share a block",
        ),
    ],
)
def test_design_without_a_test_says_so(plots, reason):
    result = analyze_plots(plots)
    assert (result.trial.anova, result.trial.comparisons) == (None, [])
    assert all(
        row.audpc.low < row.audpc.value < row.audpc.high for row in result.treatments.values()
    )
    summary = format_survey_summary(result, Path("out"))
    assert "no test is possible" in summary.splitlines()[0]
    assert reason in summary


@pytest.mark.parametrize(("value", "differs"), [(0, False), (0.02, False), (1, True)])
def test_zero_variance_uses_the_sampling_error(value, differs):
    result = analyze_plots(
        [
            create_plot(level, treatment=name, block=block)
            for block in "123"
            for name, level in (("A", 0), ("B", value))
        ]
    )
    assert [pair.differs for pair in result.trial.comparisons] == [differs]
    assert result.treatments["A"].mean.high > 0


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ((0.1, 0.5, 0.2), "b is the most diseased plot"),
        ((0.1, 0.5, 0.45), "b is among the most diseased plots"),
        ((0.48, 0.5, 0.45), "No plot is clearly the most diseased"),
    ],
)
@pytest.mark.parametrize("days", [[None], [0, 7]])
def test_plots_are_ranked_without_treatments(values, expected, days):
    plots = [
        create_plot(value, day, plot=name)
        for name, value in zip("abc", values, strict=True)
        for day in days
    ]
    assert build_answer(analyze_plots(plots)).headline == expected
