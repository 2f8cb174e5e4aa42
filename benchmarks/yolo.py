"""A detector with the layout of YOLOv8, from a letterboxed image to boxes and class scores, without NMS."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BINS, CLASSES, STRIDES = 16, 80, (8, 16, 32)


def conv(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.SiLU(inplace=True))


class C2f(nn.Module):
    def __init__(self, inputs: int, outputs: int, depth: int = 1, residual: bool = False) -> None:
        super().__init__()
        half, self.residual = outputs // 2, residual
        self.first, self.last = conv(inputs, outputs, 1), conv((2 + depth) * half, outputs, 1)
        self.blocks = nn.ModuleList(nn.Sequential(conv(half, half), conv(half, half)) for _ in range(depth))

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.first(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]) if self.residual else block(parts[-1]))
        return self.last(torch.cat(parts, 1))


class PoolingPyramid(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.last = conv(width, width // 2, 1), conv(2 * width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        parts = [self.first(x)]
        for _ in range(3):
            parts.append(F.max_pool2d(parts[-1], 5, 1, 2))
        return self.last(torch.cat(parts, 1))


class Head(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.sides, self.classes = (
            nn.Sequential(conv(inputs, hidden), conv(hidden, hidden), nn.Conv2d(hidden, outputs, 1))
            for hidden, outputs in ((4 * BINS, 4 * BINS), (width, CLASSES))
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.sides(x), self.classes(x)], 1).flatten(2)


class Yolo(nn.Module):
    """The default width is that of YOLOv8s."""

    def __init__(self, side: int, width: int = 32) -> None:
        super().__init__()
        w1, w2, w3, w4, w5 = (width << level for level in range(5))
        self.stage3 = nn.Sequential(
            conv(3, w1, 3, 2), conv(w1, w2, 3, 2), C2f(w2, w2, 1, True), conv(w2, w3, 3, 2), C2f(w3, w3, 2, True)
        )
        self.stage4 = nn.Sequential(conv(w3, w4, 3, 2), C2f(w4, w4, 2, True))
        self.stage5 = nn.Sequential(conv(w4, w5, 3, 2), C2f(w5, w5, 1, True), PoolingPyramid(w5))
        self.up4, self.up3 = C2f(w5 + w4, w4), C2f(w4 + w3, w3)
        self.shrink3, self.shrink4 = conv(w3, w3, 3, 2), conv(w4, w4, 3, 2)
        self.down4, self.down5 = C2f(w3 + w4, w4), C2f(w4 + w5, w5)
        self.heads = nn.ModuleList(Head(size, w3) for size in (w3, w4, w5))
        grids = [torch.cartesian_prod(*[torch.arange(side // stride) + 0.5] * 2).flip(1).T for stride in STRIDES]
        strides = [torch.full_like(grid[0], stride) for grid, stride in zip(grids, STRIDES, strict=True)]
        self.centers, self.strides = nn.Buffer(torch.cat(grids, 1)), nn.Buffer(torch.cat(strides))
        self.expectation = nn.Conv2d(BINS, 1, 1, bias=False)
        self.expectation.weight.data.copy_(torch.arange(BINS).view(1, BINS, 1, 1))

    def features(self, image: Tensor) -> list[Tensor]:
        p3 = self.stage3(image)
        p4 = self.stage4(p3)
        p5 = self.stage5(p4)
        p4 = self.up4(torch.cat([F.interpolate(p5, scale_factor=2.0), p4], 1))
        p3 = self.up3(torch.cat([F.interpolate(p4, scale_factor=2.0), p3], 1))
        p4 = self.down4(torch.cat([self.shrink3(p3), p4], 1))
        return [p3, p4, self.down5(torch.cat([self.shrink4(p4), p5], 1))]

    def forward(self, image: Tensor) -> Tensor:
        levels = [head(level) for head, level in zip(self.heads, self.features(image), strict=True)]
        sides, logits = torch.cat(levels, 2).split([4 * BINS, CLASSES], 1)
        distances = self.expectation(sides.view(image.shape[0], 4, BINS, -1).transpose(1, 2).softmax(1))[:, 0]
        before, after = distances.chunk(2, 1)
        boxes = torch.cat([self.centers + (after - before) / 2, before + after], 1)
        return torch.cat([boxes * self.strides, logits.sigmoid()], 1)
