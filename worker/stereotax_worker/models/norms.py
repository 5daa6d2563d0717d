"""RMS norms by torch's own function, which on a GPU is one kernel in place of six."""

from typing import Any

from torch import Tensor, nn


class FusedNorm(nn.Module):
    """An RMS norm that rounds as Llama's norm does: to the model's dtype, before the gain."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.original = original

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad:  # `torch.vmap` can batch only the original's backward pass
            output: Tensor = self.original(x)
            return output
        normed = nn.functional.rms_norm(x, x.shape[-1:], eps=self.original.variance_epsilon)
        return normed.mul_(self.original.weight)


def fuse_norms(root: nn.Module, norm_class: type[nn.Module]) -> None:
    for name, child in list(root.named_children()):
        if isinstance(child, norm_class):
            setattr(root, name, FusedNorm(child))
        else:
            fuse_norms(child, norm_class)
