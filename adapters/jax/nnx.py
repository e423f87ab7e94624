"""Flax's NNX modules."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from trsolver.adapters.jax.flax import BATCH_NORM_STATISTICS, create_module_caller
from trsolver.adapters.jax.models import FunctionalModel, Tree, fill_tree, get_mode_keywords
from trsolver.training.model.signatures import filter_keywords


class NNXModel(FunctionalModel):
    """An NNX `module`, trained in place. `params` filters its state, which is the tree."""

    is_stateful = True

    def __init__(self, module: nnx.Module, params: Any) -> None:
        self._module = module
        self._filter = nnx.filterlib.to_predicate(nnx.Param if params is None else params)
        self.initial_tree = self.get_current_tree()
        self.last_layer = module.layers[-1] if isinstance(module, nnx.Sequential) else None

    def get_current_tree(self) -> Tree:
        self._graph_def, state = nnx.split(self._module)
        self.mode = self._graph_def  # contains each layer's training or evaluation flags
        return state

    def store_tree(self, tree: Tree) -> None:
        nnx.update(self._module, tree)

    def get_trainable_mask(self, tree: Tree) -> Tree:
        return nnx.map_state(
            lambda path, variable: fill_tree(variable, self._filter(path, variable)), tree
        )

    def get_statistics_mask(self, tree: Tree) -> Tree:
        return nnx.map_state(
            lambda path, variable: fill_tree(
                variable, isinstance(variable, nnx.BatchStat) and path[-1] in BATCH_NORM_STATISTICS
            ),
            tree,
        )

    def apply(
        self, tree: Tree, inputs: Any, key: jax.Array, training: bool, skips_last_layer: bool
    ) -> tuple[Any, Tree]:
        def call_module(module: Any, inputs: Any) -> Any:
            return create_module_caller(training)(
                nnx.Sequential(*module.layers[:-1]) if skips_last_layer else module, inputs
            )

        return self.call_objective(call_module, tree, inputs, key, training)

    def call_objective(
        self, function: Callable[..., Any], tree: Tree, batch: Any, key: jax.Array, training: bool
    ) -> tuple[Any, Tree]:
        module = nnx.merge(self._graph_def, tree, copy=True)
        if not training:
            module.eval()
        streams = [node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.RngStream)]
        saved_streams = [(stream.key[...], stream.count[...]) for stream in streams]
        for i, stream in enumerate(streams):
            keys = jax.random.split(jax.random.fold_in(key, i), stream.key.shape)
            stream.key[...] = keys
        value = function(
            module, batch, **filter_keywords(function, key=key, **get_mode_keywords(training))
        )
        for stream, (saved_key, saved_count) in zip(streams, saved_streams, strict=True):
            stream.key[...], stream.count[...] = saved_key, saved_count
        return value, nnx.state(module)

    def get_params(self, tree: Tree) -> Tree:
        return nnx.filter_state(tree, self._filter)

    def get_state(self, tree: Tree) -> Tree:
        return nnx.filter_state(tree, nnx.Not(self._filter))
