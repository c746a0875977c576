site_name: kcotton
theme: {name: readthedocs, highlightjs: false}
validation: {anchors: warn}
nav:
  - index.md
  - tutorial.md
  - Guides: [photos.md, labels-and-grades.md, reports.md, not-sure.md, teaching.md, phone.md, severity.md, surveys.md, trials.md, explanations.md, troubleshooting.md]
  - For engineers: [keras.md, papers.md, runs.md, deployment.md, models.md, architecture.md]
  - Reference: [glossary.md, recipes.md, reference.md, keras-reference.md, results.md, benchmarks.md]
