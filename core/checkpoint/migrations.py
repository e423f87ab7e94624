"""Translates format versions 1 to 4 into the keys of the current version.

In versions 1 to 3, the mini-batch state and Kronecker factors need the model to be converted. So
they pass through as plain dicts, which `legacy_state` converts once the model is known to match.
"""

from typing import Any

# Each tag of versions 1 to 3, with its new one, and its renamed keys.
_RECORDS: dict[str, tuple[str, dict[str, str]]] = {
    "State": (
        "solver_state",
        {"fit": "gauss_newton", "secants": "lbfgs", "factors": "kronecker", "drift": "training"},
    ),
    "Fit": ("gauss_newton_state", {"length": "step_norm"}),
    "Secants": ("lbfgs_history", {}),
    "Pair": ("lbfgs_pair", {"reach": "norm_ratio"}),
    "Growth": ("batch_growth", {"logs": "log_losses"}),
    **dict.fromkeys(("dict", "Drift", "BlockRadii", "FreshLoss", "Factors"), ("dict", {})),
}
# The renamed keys of each dict, by its path in the new keys. A parent comes before its children.
_COMPONENTS: dict[tuple[str, ...], dict[str, str]] = {
    (): {
        "meter": "counters",
        "model_progress": "model",
        "region": "minimizer",
        "stopping": "termination",
        "calls": "run_log",
    },
    ("minimizer", "sampling"): {
        "exact": "is_deterministic",
        "lacks_products": "hvp_fallback_reason",
        "takes_all": "is_full_batch",
        "knows_noise": "is_noise_known",
        "is_ready": "is_sample_current",
        "place": "data_position",
    },
    ("termination",): {
        "trend": "loss_history",
        "cooling": "cooldown",
        "floor": "stagnation",
        "exact": "is_deterministic",
        "far": "max_step_norm",
    },
    ("termination", "cooldown"): {"rounds": "round_count", "left": "remaining"},
    ("termination", "stagnation"): {"idle": "stalled_count", "is_blurred": "is_at_rounding"},
    ("validation",): {"best": "best_snapshot", "checks": "check_count"},
    ("identity",): {
        "weights' shapes": "parameter_shapes",
        "number of other arrays": "other_array_count",
        "samples": "sample_counts",
        "validation": "has_validation",
        "processes": "process_count",
    },
}
_LOSS_KINDS = {
    "the given objective": "objective",
    "the given loss": "loss",
    "the given residuals": "residuals",
    "the model's own loss": "model_loss",
    "reconstruction error (inferred)": "reconstruction",
    "mean squared error (inferred)": "squared_error",
    "cross-entropy (inferred)": "cross_entropy",
}


def migrate_record(version: int, tag: str, values: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the current tag and keys of one record that was stored in format `version`."""
    if version < 4:
        tag, renamed = _RECORDS[tag]
        return tag, {renamed.get(key, key): value for key, value in values.items()}
    # Version 4 also stored the covariances from which the mini-batch roots were computed.
    if version == 4 and tag == "group_state":
        values["inverse_roots"] = values.pop("factors").inverse_roots
    if version == 4 and tag == "stochastic_state":
        del values["covariance_count"]
    return tag, values


def migrate_tree(version: int, tree: dict[str, Any]) -> dict[str, Any]:
    """Rename the keys of the components in `tree`, in place."""
    if "identity" not in tree:  # a `TROptimizer` stores one record
        return tree
    tree.setdefault("fingerprint", None)
    if version >= 4:
        return tree
    for path, renamed in _COMPONENTS.items():
        component = tree
        for key in path:
            component = component[key]
        for old, new in renamed.items():
            if component and old in component:
                component[new] = component.pop(old)
    tree["minimizer"]["sampling"]["planned_batch_size"] = None
    cooldown = tree["termination"]["cooldown"]
    if not cooldown["remaining"]:  # a round that had ended kept its length
        cooldown["length"] = 0
    if loss := tree["identity"].get("loss"):
        loss[0] = _LOSS_KINDS[loss[0]]
    return tree
