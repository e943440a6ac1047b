"""DFlash 2's convolutions, which let a row of a block read the rows before it on both sides of every sublayer."""

from dataclasses import dataclass

from torch import Tensor

from draftwood.drafts.files.weights_file import Shapes
from draftwood.spec.models.layers.loader import WeightLoader
from draftwood.spec.models.layers.weights import Projection, RMSNorm
from draftwood.verify_kernels.batch import Batch
from draftwood.verify_kernels.interface import Sublayer

SIDES = 2  # a sublayer's input, and its output


@dataclass(frozen=True)
class ConvolutionConfig:
    module: str
    norm: RMSNorm  # the sublayer's, which now comes before the convolution
    taps: int
    groups: int  # of channels. A row's kernel is a fixed one for each channel, plus one of its own for each group
    block_size: int

    @property
    def projection(self) -> Projection:
        return Projection.whole(f"{self.module}.kernel_projection", SIDES * self.taps * self.groups, self.norm.width)

    @property
    def base_kernel(self) -> str:
        return f"{self.module}.base_kernel"

    @property
    def shapes(self) -> Shapes:
        return {self.base_kernel: (SIDES, self.taps, self.norm.width), self.projection.weight: self.projection.shape}


class Convolution:
    def __init__(self, config: ConvolutionConfig, loader: WeightLoader) -> None:
        self.block_size, self.norm = config.block_size, loader.kernels.norm(loader.norm(config.norm))
        self.project = loader.linear(config.projection, sensitive=True, fp32_output=True)
        self.base = loader.floats(config.base_kernel).unflatten(2, (config.groups, -1))

    def around(self, sublayer: Sublayer, residual: Tensor, batch: Batch) -> None:
        """Run a sublayer that has no norm, and add to the residual, which is whole blocks end to end."""
        normed = self.norm(residual)
        own = self.project(normed).view(-1, self.block_size, *self.base.shape[:3], 1)
        before, after = (self.base + own).flatten(4).unbind(2)
        inputs, outputs = residual.new_zeros(SIDES, *residual.shape)
        add_convolved(normed, before, inputs)
        sublayer(inputs, outputs, batch)
        add_convolved(outputs, after, residual)


def add_convolved(x: Tensor, kernel: Tensor, add_to: Tensor) -> None:
    """`kernel` is [blocks, block size, taps, channels]. Tap `t` reads the row `t` earlier, if its block has one."""
    blocks, size, taps, _ = kernel.shape
    x, add_to = x.view(blocks, size, -1), add_to.view(blocks, size, -1)
    for tap in range(taps):
        add_to[:, tap:].addcmul_(kernel[:, tap:, tap], x[:, : size - tap])
