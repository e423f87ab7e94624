"""CUDA graph capture, emulated on a CPU: operations are recorded, and replayed on the same memory.

As in a real graph, capture changes no tensor, Python values are frozen, and a replay overwrites
the earlier outputs.
"""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class EmulatedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.originals = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, schema = kwargs or {}, operation._schema
        values = (
            dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
        )
        for argument in schema.arguments:
            is_statistic = argument.name.startswith("running_")  # its schema hides this write
            if is_statistic or (argument.alias_info and argument.alias_info.is_write):
                written = filter(torch.is_tensor, tree_leaves(values.get(argument.name)))
                self.originals += [(tensor, tensor.clone()) for tensor in written]
        result = operation(*args, **kwargs)
        self.operations.append((operation, args, kwargs, result))
        return result

    @torch.inference_mode()
    def undo_writes(self):
        for tensor, original in reversed(self.originals):
            tensor.copy_(original)

    @torch.inference_mode()
    def replay(self):
        for operation, args, kwargs, result in self.operations:
            outputs = tree_leaves(operation(*args, **kwargs))
            for target, output in zip(tree_leaves(result), outputs, strict=True):
                if torch.is_tensor(target) and target.data_ptr() != output.data_ptr():
                    target.copy_(output)


def capture_graph(function, device):
    with EmulatedGraph() as graph:
        result = function()
    graph.undo_writes()
    return graph, result


@contextmanager
def forbid_synchronization():
    class Guard(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if "_local_scalar_dense" in str(operation):
                raise RuntimeError("called a synchronizing operation")
            return operation(*args, **(kwargs or {}))

    with Guard():
        yield
