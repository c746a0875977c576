"""The headings that are recognised for each column role."""

import re
from collections.abc import Sequence

from kcotton.datasets.directory_names import split_words

# Normalised headings, in tiers. The first tier that has a match is used.
PATH_HEADINGS = (
    "path",
    "filepath imagepath imgpath photopath relativepath relpath filename file imagefile "
    "imagefilename imagename imgname photoname photofile",
    "image img photo picture images imageurl foto imagem imagen arquivo archivo fichier",
    "imageid imgid photoid fileid",
    "id idcode name url",
)
LABEL_HEADINGS = (
    "label",
    "labels class classes classname labelname category categoryname disease diseasename "
    "diagnosis choice choices classe clase etiqueta rótulo doença enfermedad maladie",
    "target condition annotation classid labelid classlabel categoryid",
)
GRADE_HEADINGS = (
    "grade",
    "severity severitygrade diseasegrade severityscore diseasescore severitylevel diseaseseverity "
    "grado grau severidad severidade",
    "score rating level",
)
GROUP_HEADINGS = ("group", "groupid")
SPLIT_HEADINGS = ("split", "set subset partition dataset datasplit splitname usage phase fold")
# Roles are resolved in this order, and a column takes the first role that it matches.
ROLE_HEADINGS = {
    "plot": ("plot plotid plotno plotnumber plotname plotcode parcela parcelle talhão",),
    "plant": ("plant plantid plantno plantnumber plantcode planta plante treeid",),
    "site": ("site siteid sitename",),
    "block": ("block blockid blockno blocknumber bloque bloco bloc",),
    "date": (
        "date",
        "surveydate visitdate samplingdate sampledate observationdate assessmentdate "
        "collectiondate dateofvisit datetime fecha datum",
        "today timestamp",
    ),
    "treatment": ("treatment", "treatmentname treatmentid trt tratamiento tratamento traitement"),
    "position": ("gps geopoint coordinates geocoordinates position location",),
    "latitude": ("latitude lat latitud",),
    "longitude": ("longitude lon long lng longitud",),
}
# Lower tiers for surveys. In a training table, `rep` or `location` may vary within one plant,
# and a group key that included it would put that plant in two splits.
SURVEY_HEADINGS = {
    "plot": ("field fieldid fieldname",),
    "plant": ("tree", "group groupid"),
    "site": ("farm station location locality village", "field fieldid fieldname"),
    "treatment": (
        "variety varietyname cultivar genotype germplasmname variedad variedade variété",
    ),
    "block": ("rep replicate replication", "field fieldid fieldname"),
}
TRAINING_HEADINGS = {"plant": ("leafid",)}


def normalize_heading(heading: str) -> str:
    """Remove case, spaces and punctuation."""
    return "".join(split_words(heading))


def match_headings(headings: Sequence[str], tiers: Sequence[str]) -> list[int]:
    """Return the indices of the headings in the first tier that has any."""
    keys = list(map(normalize_heading, headings))
    for tier in tiers:
        if indices := [index for index, key in enumerate(keys) if key in tier.split()]:
            return indices
    return []


def match_named_heading(headings: Sequence[str], name: str) -> list[int]:
    """Return the indices of the heading that a setting names. An exact match is preferred."""
    exact_indices = [index for index, heading in enumerate(headings) if heading == name]
    return exact_indices or match_headings(headings, [normalize_heading(name)])


def strip_qualifiers(heading: str) -> str:
    """Remove a unit, as in `Date (d/m/y)`, and a form's group or question name.

    ODK Central writes `group-plot` and `gps-Latitude`; Kobo, `group/plot` and `_gps_latitude`.
    """
    heading = re.sub(r"\(.*\)", "", heading)
    if coordinate := re.search(
        r"(?:latitude|longitude|(?<=[\W_])(?:lat|lon))\s*$", heading.lower()
    ):
        return coordinate[0]
    return re.split(r"[/:-]", heading)[-1]
