"""Splits a traced graph into two stages: the linearization, and the curvature product.

A persistent tape could also store the linearization, but across a `tf.function` it differentiates
every intermediate value, which is slower than recomputing them.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import tensorflow as tf

_STATELESS_OPS = {
    "RandomUniform": "StatelessRandomUniform",
    "RandomUniformInt": "StatelessRandomUniformInt",
    "RandomStandardNormal": "StatelessRandomNormal",
    "TruncatedNormal": "StatelessTruncatedNormal",
}
_STATEFUL_RANDOM_OPS = {
    *_STATELESS_OPS,
    "Multinomial",
    "RandomShuffle",
    "RandomGamma",
    "RandomPoissonV2",
}

# Takes the inputs, a seed, and replacements for captured handles, keyed by the handles' ids.
Stage = Callable[[Sequence[tf.Tensor], tf.Tensor, Mapping[int, tf.Tensor]], list[tf.Tensor]]


class TracedGraph:
    """The graph of `concrete`, a function of flat tensors, with stateless random operations.

    Its stages must be called inside another `tf.function`.
    """

    def __init__(self, concrete: Any) -> None:
        self._graph = concrete.graph
        self._definition = concrete.graph.as_graph_def()
        argument_count = len(concrete.inputs) - len(concrete.captured_inputs)
        self._inputs = concrete.inputs[:argument_count]
        self._captures = dict(
            zip(
                (t.name for t in concrete.inputs[argument_count:]),
                concrete.captured_inputs,
                strict=True,
            )
        )
        self._placeholders = {id(value): tensor for value, tensor in self._graph.captures}
        self._outputs = concrete.outputs
        self._seed_names = self._convert_random_ops()

    def convert_reads_to_inputs(self, variables: Sequence[tf.Variable]) -> list[int]:
        """Append an input for each read of those `variables` that the graph only reads directly.

        :return: the index in `variables` of each new input.
        """
        indices = []
        for index, variable in enumerate(variables):
            if not self.needs_handle(variable):
                reads = [operation.outputs[0] for operation in self._get_consumers(variable)]
                self._inputs += reads
                indices += [index] * len(reads)
        return indices

    def needs_handle(self, variable: tf.Variable) -> bool:
        """Return whether any operation but a read, such as a nested call, takes `variable`."""
        return any(op.type != "ReadVariableOp" for op in self._get_consumers(variable))

    def as_stage(self) -> Stage:
        """Return the whole graph as one stage."""
        return self._create_stage(
            {node.name for node in self._definition.node}, self._inputs, self._outputs
        )

    def split_stages(self) -> tuple[Stage, Stage, bool]:
        """Move the last output and all that depends on the last input to a second stage.

        :return: the first stage, which returns the other outputs and then the intermediate values;
            the second stage, which takes those values and the last input; and whether the second
            stage reads a variable.
        """
        second_names = {self._inputs[-1].op.name, self._outputs[-1].op.name}
        intermediates_by_name: dict[str, tf.Tensor] = {}
        copied_names = set()
        operations = self._graph.get_operations()
        while True:  # the gradient of a loop adds inputs, so the order is not topological
            dependent_names = {
                op.name for op in operations if any(t.op.name in second_names for t in op.inputs)
            }
            if dependent_names <= second_names:
                break
            second_names |= dependent_names
        for operation in (op for op in operations if op.name in second_names):
            for tensor in (t for t in operation.inputs if t.op.name not in second_names):
                if tensor.op.type == "Const" or tensor.name in self._captures:
                    copied_names.add(tensor.op.name)
                else:
                    intermediates_by_name[tensor.name] = tensor
        first_names = {node.name for node in self._definition.node} - second_names
        intermediates = list(intermediates_by_name.values())
        return (
            self._create_stage(
                first_names, self._inputs[:-1], [*self._outputs[:-1], *intermediates]
            ),
            self._create_stage(
                second_names | copied_names, [*intermediates, self._inputs[-1]], self._outputs[-1:]
            ),
            any(
                self._graph.get_operation_by_name(name).outputs[0].dtype == tf.resource
                for name in copied_names
            ),
        )

    def _get_consumers(self, variable: tf.Variable) -> list[tf.Operation]:
        placeholder = self._placeholders.get(id(variable.handle))
        return [] if placeholder is None else list(placeholder.consumers())

    def _create_stage(
        self, names: Collection[str], feeds: Sequence[tf.Tensor], fetches: Sequence[tf.Tensor]
    ) -> Stage:
        subgraph = tf.compat.v1.GraphDef(
            versions=self._definition.versions, library=self._definition.library
        )
        feed_names = {tensor.name: f"feed_{i}" for i, tensor in enumerate(feeds)}
        for tensor in feeds:
            _add_placeholder(subgraph, feed_names[tensor.name], tensor.dtype)
        names = set(names) - {tensor.op.name for tensor in self._inputs}
        for node in self._definition.node:
            if node.name in names:
                copy = subgraph.node.add()
                copy.CopyFrom(node)
                copy.attr.pop("_class", None)  # colocation may name a node of the other stage
                copy.input[:] = [
                    feed_names.get(source if ":" in source else f"{source}:0", source)
                    for source in node.input
                    if not source.startswith("^") or source[1:] in names
                ]
        fetch_names = [
            f"{feed_names[t.name]}:0" if t.name in feed_names else t.name for t in fetches
        ]

        def call_stage(
            values: Sequence[tf.Tensor], seed: tf.Tensor, handles: Mapping[int, tf.Tensor]
        ) -> list[tf.Tensor]:
            inputs = {f"{name}:0": v for name, v in zip(feed_names.values(), values, strict=True)}
            for name, captured in self._captures.items():
                if name.partition(":")[0] in names:
                    handle = handles.get(id(captured), captured)
                    inputs[name] = tf.compat.v1.get_default_graph().capture(handle)
            for i, name in enumerate(self._seed_names):
                if name in names:
                    inputs[f"{name}:0"] = tf.stack([seed, tf.constant(i, tf.int64)])
            for node in subgraph.node if handles else ():
                node.device = ""  # the caller sets the replica's device
            return list(tf.graph_util.import_graph_def(subgraph, inputs, fetch_names))

        return call_stage

    def _convert_random_ops(self) -> list[str]:
        """Replace `tf.random` operations by stateless ones, and return the seed inputs' names."""
        definition = self._definition
        seed_names: list[str] = []
        for node in [node for node in definition.node if node.op in _STATELESS_OPS]:
            seed_names.append(f"replay_seed_{len(seed_names)}")
            _add_placeholder(definition, seed_names[-1], tf.int64)
            node.op = _STATELESS_OPS[node.op]
            node.input.insert(1, seed_names[-1])
            if "Tout" in node.attr:
                node.attr["dtype"].type = node.attr.pop("Tout").type
            node.attr["Tseed"].type = tf.int64.as_datatype_enum
            node.attr.pop("seed", None)
            node.attr.pop("seed2", None)
        nested = [node for function in definition.library.function for node in function.node_def]
        for node in (*definition.node, *nested):
            if node.op in _STATEFUL_RANDOM_OPS:
                raise ValueError(
                    f"The model's {node.op} operation is stateful, so the loss cannot be evaluated "
                    "twice with the same random numbers. Use a Keras layer or a "
                    "tf.random.Generator, or move it out of the nested tf.function or loop."
                )
        return seed_names


def _add_placeholder(definition: Any, name: str, dtype: tf.DType) -> None:
    node = definition.node.add(name=name, op="Placeholder")
    node.attr["dtype"].type = dtype.as_datatype_enum
