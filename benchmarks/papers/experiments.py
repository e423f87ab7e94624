"""The runs of each experiment, and their published results."""

from dataclasses import dataclass, field

from trsolver import (
    AdaptiveMomentum,
    EisenstatWalker,
    FixedMomentum,
    FixedTolerance,
    LanczosDamping,
    SubspaceMomentum,
)

THESIS_SWEEPS = 40_000
OPTIMIZERS = ("step", "dogleg", "subspace", "low-cost", "sgd", "adam")
# Tables 5.7 to 5.10: test loss for the autoencoders, test accuracy for the classifiers.
THESIS_RESULTS = {
    "aem": (0.0078, 0.0054, 0.0067, 0.0065, 0.024, 0.0051),
    "aec": (0.062, 0.062, 0.062, 0.062, 0.065, 0.028),
    "lenet": (0.98, 0.95, 0.95, 0.95, 0.99, 0.99),
    "resnet18": (0.46, 0.48, 0.50, 0.49, 0.65, 0.61),
}
# Table 5.6: learning rate and batch size.
TUNED_SETTINGS = {
    "aem": {"sgd": (0.1, 32), "adam": (0.01, 128)},
    "aec": {"sgd": (0.01, 32), "adam": (0.01, 64)},
    "lenet": {"sgd": (0.1, 512), "adam": (0.001, 512)},
    "resnet18": {"sgd": (0.01, 512), "adam": (0.0001, 512)},
}
SLIDES_RESULTS = {"cifar": 0.7833, "cifar6": 0.8141}

# §5.3. Each varies one setting of the subspace method.
ABLATIONS = {
    "cg-tolerance": {
        "eisenstat-walker": {"forcing": EisenstatWalker()},
        **{str(eta): {"forcing": FixedTolerance(eta)} for eta in (0.1, 0.01, 0.001)},
    },
    "damping-decay": {str(z): {"damping": LanczosDamping(decay=z)} for z in (0.5, 0.9, 0.99)},
    "damping-form": {
        "curvature-only": {},
        "as-printed": {"damping": LanczosDamping(penalize_weights=True)},
    },
    "momentum": {
        "none": {},
        "fixed": {"momentum": FixedMomentum()},
        "subspace": {"momentum": SubspaceMomentum()},
        "adaptive": {"momentum": AdaptiveMomentum()},
    },
    "warm-start": {"on": {}, "off": {"warm_start": False}},
    "batch-size": {str(n): {"batch_size": n, "curvature_samples": 1.0} for n in (100, 1000, 10000)},
    "subsample": {str(n): {"curvature_samples": n} for n in (10, 100, 1000)},
    "first-radius": {str(radius): {"radius": radius} for radius in (0.001, 0.1, 10.0)},
}


@dataclass(frozen=True)
class Run:
    experiment: str
    model: str
    label: str
    optimizer: str
    settings: dict = field(default_factory=dict)
    weight_decay: float = 0.0
    max_sweeps: int = THESIS_SWEEPS
    max_iter: int | None = None
    published: float | None = None


def list_runs(experiment: str) -> list[Run]:
    if experiment == "thesis":
        return [
            Run(experiment, model, optimizer, optimizer, published=value)
            for model, values in THESIS_RESULTS.items()
            for optimizer, value in zip(OPTIMIZERS, values, strict=True)
        ]
    if experiment == "slides":
        common = {"weight_decay": 1 / (0.01 * 50_000), "max_sweeps": 10**6, "max_iter": 100}
        return [
            Run(experiment, model, "newton-cg", "newton-cg", published=value, **common)
            for model, value in SLIDES_RESULTS.items()
        ]
    return [
        Run(experiment, model, label, "subspace", settings)
        for model in ("aem", "lenet")
        for label, settings in ABLATIONS[experiment].items()
    ]
