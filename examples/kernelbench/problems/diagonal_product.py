import torch


class Model(torch.nn.Module):
    """Multiplies a diagonal matrix by a full one."""

    def forward(self, diagonal, matrix):
        return torch.diag(diagonal) @ matrix


def get_inputs():
    return [torch.randn(1024), torch.randn(1024, 256)]


def get_init_inputs():
    return []
