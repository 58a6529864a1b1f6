import torch


class Model(torch.nn.Module):
    """A linear layer, and then the mean over its outputs."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.linear = torch.nn.Linear(inputs, outputs)

    def forward(self, x):
        return self.linear(x).mean(dim=1)


def get_inputs():
    return [torch.randn(256, 512)]


def get_init_inputs():
    return [512, 2048]
