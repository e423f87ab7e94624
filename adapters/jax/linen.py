"""Flax's linen modules."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import linen

from trsolver.adapters.jax.flax import BATCH_NORM_STATISTICS, create_module_caller
from trsolver.adapters.jax.models import FunctionalModel, Tree, get_mode_keywords
from trsolver.training.model.signatures import filter_keywords


class LinenModel(FunctionalModel):
    """A linen `module`. Its tree is the dict of variable collections in `params`."""

    def __init__(self, module: Any, params: Tree) -> None:
        if not isinstance(params, Mapping):
            raise ValueError("A linen module needs params=, the variables that its init returns.")
        self._module, self._is_params_only = module, "params" not in params
        self.initial_tree = {"params": params} if self._is_params_only else dict(params)
        self.last_layer = module.layers[-1] if isinstance(module, linen.Sequential) else None

    def get_statistics_mask(self, tree: Tree) -> Tree:
        return {
            name: _create_statistics_mask(collection, name == "batch_stats")
            for name, collection in tree.items()
        }

    def apply(
        self, tree: Tree, inputs: Any, key: jax.Array, training: bool, skips_last_layer: bool
    ) -> tuple[Any, Tree]:
        module = (
            self._module.clone(layers=self._module.layers[:-1])
            if skips_last_layer
            else self._module
        )
        return LinenModel(module, tree).call_objective(
            create_module_caller(training), tree, inputs, key, training
        )

    def call_objective(
        self, function: Callable[..., Any], tree: Tree, batch: Any, key: jax.Array, training: bool
    ) -> tuple[Any, Tree]:
        function_key, dropout_key, default_key = jax.random.split(key, 3)
        keywords = filter_keywords(function, key=function_key, **get_mode_keywords(training))
        value, updated_collections = self._module.apply(
            tree,
            method=lambda bound_module: function(bound_module, batch, **keywords),
            # Linen derives any other stream from "params".
            rngs={"dropout": dropout_key, "params": default_key},
            mutable=[name for name in tree if name != "params"],
        )
        return value, {**tree, **updated_collections}

    def get_params(self, tree: Tree) -> Tree:
        return tree["params"] if self._is_params_only else tree

    def get_state(self, tree: Tree) -> Tree:
        return {name: collection for name, collection in tree.items() if name != "params"}


def _create_statistics_mask(collection: Tree, is_statistics: bool) -> Tree:
    return jax.tree.map_with_path(
        lambda path, _: is_statistics and getattr(path[-1], "key", None) in BATCH_NORM_STATISTICS,
        collection,
    )
