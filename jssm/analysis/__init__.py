"""What a model's state remembers, and what happens if it changes: under `jit`, `vmap` and `grad`.

A layer here is an index into `model.blocks`, and so into a state. A negative one counts from the end.
"""

from jssm.analysis.algebra import forget, index, join, mix, stack
from jssm.analysis.attention import attention_distance, hidden_attention
from jssm.analysis.attribution import gradient_times_input, integrated_gradients
from jssm.analysis.corpus import run_texts
from jssm.analysis.dynamics import closed_loop_exponents, lyapunov_exponents
from jssm.analysis.jacobians import Jacobian, jacobian
from jssm.analysis.memory import half_life, retention, state_norms
from jssm.analysis.patching import estimate_patching, patching
from jssm.analysis.readout import token_losses
from jssm.analysis.running import Run, edited, embed, layers_with, recurrent_layers, run
from jssm.analysis.sites import SITES, Edit, Record
from jssm.analysis.tuning import tune_state

__all__ = [
    "SITES",
    "Edit",
    "Jacobian",
    "Record",
    "Run",
    "attention_distance",
    "closed_loop_exponents",
    "edited",
    "embed",
    "estimate_patching",
    "forget",
    "gradient_times_input",
    "half_life",
    "hidden_attention",
    "index",
    "integrated_gradients",
    "jacobian",
    "join",
    "layers_with",
    "lyapunov_exponents",
    "mix",
    "patching",
    "recurrent_layers",
    "retention",
    "run",
    "run_texts",
    "stack",
    "state_norms",
    "token_losses",
    "tune_state",
]
