"""A CPU equivalent of CUDA graph capture, and access to a lab's kernels."""

from dataclasses import replace

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def get_loaded_model(lab, name):
    lab.model(name)
    return lab._backend._models[name]


def replace_kernels(lab, name, **kernels):
    model = get_loaded_model(lab, name)
    model.kernels = replace(model.kernels, **kernels)


class RecordedGraph(TorchDispatchMode):
    """Replays the recorded operators on the same tensors, without the Python that issued them.

    As in a CUDA graph, a host value that changes between steps is frozen, and an operator whose
    result the host needs cannot be recorded. Compiled kernels bypass the dispatcher, so only eager
    code can be recorded.
    """

    def __init__(self):
        super().__init__()
        self.calls = []
        self.replay_count = 0
        self._originals = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert "lift_fresh" not in op.__name__ or not args[0].ndim, "an upload during capture"
        names = (argument.name for argument in op._schema.arguments)
        values = dict(zip(names, args, strict=False)) | kwargs
        for argument in op._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                self._originals.append((values[argument.name], values[argument.name].clone()))
        result = op(*args, **kwargs)
        is_on_device = all(isinstance(leaf, Tensor) for leaf in tree_leaves(result))
        assert is_on_device and "nonzero" not in op.__name__, f"{op} waits for the device"
        self.calls.append((op, args, kwargs, result))
        return result

    def capture(self, run_step):
        """Record `run_step`, then undo its writes, since CUDA does not run a captured step."""
        with self:
            run_step()
        while self._originals:
            tensor, original = self._originals.pop()
            tensor.copy_(original)
        return self.replay

    def replay(self):
        self.replay_count += 1
        for op, args, kwargs, recorded in self.calls:
            results = tree_leaves(op(*args, **kwargs))
            for old, new in zip(tree_leaves(recorded), results, strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)
