"""The works that a run's methods paragraph cites."""

from kcotton.recipe.schema import Recipe

_RESNET = "He et al. 2016, arXiv:1512.03385"
_CITATIONS = {
    "deit_small": "Touvron et al. 2021, arXiv:2012.12877",
    "densenet121": "Huang et al. 2017, arXiv:1608.06993",
    "dinov2_small": "Oquab et al. 2023, arXiv:2304.07193",
    "efficientnet_b0": "Tan and Le 2019, arXiv:1905.11946",
    "mobilenetv2": "Sandler et al. 2018, arXiv:1801.04381",
    "mobilenetv4": "Qin et al. 2024, arXiv:2404.10518",
    "resnet18": _RESNET,
    "resnet50": _RESNET,
    "resnet101": _RESNET,
    "shufflenetv2": "Ma et al. 2018, arXiv:1807.11164",
    "squeezenet": "Iandola et al. 2016, arXiv:1602.07360",
    "vgg19": "Simonyan and Zisserman 2015, arXiv:1409.1556",
    "vit_base": "Dosovitskiy et al. 2021, arXiv:2010.11929",
    "gradcam": "Selvaraju et al. 2017, arXiv:1610.02391",
    "gradcam++": "Chattopadhay et al. 2018, arXiv:1710.11063",
    "scorecam": "Wang et al. 2020, arXiv:1910.01279",
    "layercam": "Jiang et al. 2021, doi:10.1109/TIP.2021.3089943",
    "eigencam": "Muhammad and Yeasin 2020, arXiv:2008.00299",
    "ablationcam": "Desai and Ramaswamy 2020, doi:10.1109/WACV45572.2020.9093360",
}
_FUSION_PAPER = (
    '"Cotton Leaf Disease Detection via Dual-Backbone CNN-Transformer Fusion with Quantitative '
    'XAI Comparison"'
)


def collect_references(recipe: Recipe, has_explanations: bool) -> dict[str, str]:
    """Return the citation of each component that the recipe uses. `head` cites its architecture."""
    names = [*recipe.model.backbones, recipe.distil.student or ""]
    names += recipe.explain.methods if has_explanations else []
    citations = {name: _CITATIONS[name] for name in names if name in _CITATIONS}
    if recipe.model.attention:
        citations["head"] = "Haque et al. 2026, doi:10.1038/s41598-025-34713-w"
    elif recipe.model.fusion == "peaks":
        citations["head"] = "Pinheiro and Collobert 2015, arXiv:1411.6228"
    elif len(recipe.model.backbones) > 1:
        citations["head"] = _FUSION_PAPER
    return citations
