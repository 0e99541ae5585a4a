"""The kinds of call that a campaign mixes. A setup's number tells its kind, so a seed alone replays."""

from __future__ import annotations

import numpy as np

from support.fuzz.contractions import ContractionsMachine
from support.fuzz.judge import Machine, OffloadMachine
from support.fuzz.layers import ExpertsMachine, LossMachine, MlpMachine
from support.fuzz.setups import pick

# Each with how often it is drawn.
KINDS = {
    "products": (Machine, 14),
    "gated_mlp": (MlpMachine, 1.5),
    "moe": (ExpertsMachine, 1.5),
    "loss": (LossMachine, 1.5),
    "contractions": (ContractionsMachine, 3),
    "offload": (OffloadMachine, 1),
}


def kind_of(setup: int) -> str:
    return pick(np.random.default_rng([setup, 9]), {name: weight for name, (_, weight) in KINDS.items()})


def machine_for(setup: int, name: str) -> Machine:
    return KINDS[kind_of(setup)][0](name)
