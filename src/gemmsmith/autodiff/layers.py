"""The rule of each kind of call that has several products or several results."""

from __future__ import annotations

from gemmsmith.autodiff.compounds import Compound, SeveralOutputs
from gemmsmith.autodiff.cross_entropy import CrossEntropy
from gemmsmith.autodiff.experts import EXPERTS
from gemmsmith.autodiff.gated_mlp import GatedMlp
from gemmsmith.call.call import Call

GATED_MLP = GatedMlp()
_LAYERS: dict[str, Compound] = {
    "gated_mlp": GATED_MLP,
    "moe": EXPERTS,
    **{f"cross_entropy_{name}": CrossEntropy(name) for name in ("mean", "sum", "none")},
}


def rule_for(call: Call) -> Compound:
    """That of a layer, or else of a product with several outputs."""
    return _LAYERS.get(call.kind, SeveralOutputs())
