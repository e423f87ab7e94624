"""Equinox modules, which take one sample at a time."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax

from trsolver.adapters.jax.models import FunctionalModel, Tree, fill_tree
from trsolver.training.data.batches import count_rows
from trsolver.training.model.signatures import bind_inputs, filter_keywords


class EquinoxModel(FunctionalModel):
    """An Equinox `module`. The tree has it under "params" and its `state` under "state"."""

    output_is_first = True

    def __init__(self, module: eqx.Module, params: Any, state: Tree) -> None:
        super().__init__(module, module, state)
        self._filter = True if params is None else params
        if isinstance(module, eqx.nn.Sequential):
            self.last_layer = getattr(module.layers[-1], "fn", None)
        nodes = jax.tree.leaves(module, is_leaf=lambda node: isinstance(node, eqx.nn.BatchNorm))
        norms = [node for node in nodes if isinstance(node, eqx.nn.BatchNorm)]
        if norms and state is None:
            raise ValueError("This module has BatchNorm: pass state=, from eqx.nn.make_with_state.")
        self._axis_name = norms[0].axis_name if norms else "batch"
        # In "ema" mode, training uses the running statistics, so they need no recalibration.
        self._batch_norms = [norm for norm in norms if norm.mode == "batch"]

    def get_trainable_mask(self, tree: Tree) -> Tree:
        selected, unselected = eqx.partition(tree["params"], self._filter)
        mask = eqx.combine(fill_tree(selected, True), fill_tree(unselected, False))
        return {"params": mask, "state": fill_tree(tree["state"], False)}

    def is_trainable(self, leaf: Any) -> bool:
        return False  # a Python float is a hyperparameter, such as a dropout rate

    def get_statistics_mask(self, tree: Tree) -> Tree:
        moment_ids = {
            id(array)
            for norm in self._batch_norms
            for array in tree["state"].get(norm.batch_state_index)
        }
        return jax.tree.map(lambda leaf: id(leaf) in moment_ids, tree)

    def convert_statistics(self, tree: Tree) -> Tree:
        state = tree["state"]
        for norm in self._batch_norms:
            # In inference mode, BatchNorm divides its moments by this bias correction.
            correction = 1 - norm.momentum ** state.get(norm.batch_counter)
            moments = state.get(norm.batch_state_index)
            state = state.set(
                norm.batch_state_index,
                tuple((correction * moment).astype(moment.dtype) for moment in moments),
            )
        return {**tree, "state": state}

    def apply(
        self, tree: Tree, inputs: Any, key: jax.Array, training: bool, skips_last_layer: bool
    ) -> tuple[Any, Tree]:
        module = self._get_module_in_mode(tree, training)
        module = module[:-1] if skips_last_layer else module

        def apply_to_sample(sample: Any, sample_key: jax.Array) -> tuple[Any, Tree]:
            args, kwargs = bind_inputs(module.__call__, sample)
            kwargs |= filter_keywords(module.__call__, key=sample_key)
            if not self._has_state:
                return module(*args, **kwargs), None
            result: tuple[Any, Tree] = module(*args, tree["state"], **kwargs)
            return result

        keys = jax.random.split(key, count_rows(inputs))
        outputs, state = jax.vmap(apply_to_sample, out_axes=(0, None), axis_name=self._axis_name)(
            inputs, keys
        )
        return outputs, {**tree, "state": state}

    def call_objective(
        self, function: Callable[..., Any], tree: Tree, batch: Any, key: jax.Array, training: bool
    ) -> tuple[Any, Tree]:
        module = self._get_module_in_mode(tree, training)
        return self._call_function(function, module, (batch,), {}, tree, key, training)

    def get_module(self, tree: Tree) -> Any:
        return tree["params"]

    def _get_module_in_mode(self, tree: Tree, training: bool) -> Any:
        return tree["params"] if training else eqx.nn.inference_mode(tree["params"])
