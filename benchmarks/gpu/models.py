"""The models of the GPU benchmark."""

import torch
from torch import Tensor, nn

from benchmarks.layers import TransformerBlock, build_conv_block


class Autocast(nn.Module):
    """Runs `model` in bfloat16 on CUDA, and returns float32."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor) -> Tensor:
        # A CUDA graph cannot reuse cached casts of the weights.
        with torch.autocast("cuda", torch.bfloat16, enabled=inputs.is_cuda, cache_enabled=False):
            return self.model(inputs).float()


class ByteGpt(nn.Module):
    def __init__(self, depth: int, width: int, context_length: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(context_length, width)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)
        blocks = (TransformerBlock(width, max(1, width // 64), True) for _ in range(depth))
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(width))
        self.head = nn.Linear(width, 256)

    def forward(self, codes: Tensor) -> Tensor:
        return self.head(self.blocks(self.tokens(codes) + self.positions.weight))


class ResidualPair(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*(build_conv_block(width, width, pools=False) for _ in range(2)))

    def forward(self, features: Tensor) -> Tensor:
        return features + self.body(features)


class ResNet9(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            build_conv_block(3, width, pools=False),
            build_conv_block(width, 2 * width, pools=True),
            ResidualPair(2 * width),
            build_conv_block(2 * width, 4 * width, pools=True),
            build_conv_block(4 * width, 8 * width, pools=True),
            ResidualPair(8 * width),
            nn.MaxPool2d(4),
            nn.Flatten(),
        )
        self.head = nn.Linear(8 * width, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.body(images)) / 8  # max-pooled features are large
