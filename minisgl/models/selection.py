"""Builds the model that a spec describes."""

from minisgl.core.model_spec import ModelSpec
from minisgl.layers.weights import Runtime
from minisgl.models.decoder import Decoder, Model
from minisgl.models.drafters.eagle3 import Eagle3
from minisgl.models.drafters.mtp import Mtp


def build_model(spec: ModelSpec, runtime: Runtime, target: Model | None = None) -> Model:
    """`target` is the model that a drafter serves, and borrows weights from."""
    if not spec.drafter:
        return Decoder(spec, runtime)
    assert isinstance(target, Decoder)
    return (Eagle3 if spec.drafter.kind == "eagle3" else Mtp)(spec, runtime, target)
