"""Writes runtime/loader/fixtures: one state dict in each of torch's formats, and its values as safetensors."""

from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

FIXTURES = Path(__file__).parents[2] / "runtime/loader/fixtures"


def main() -> None:
    numbers = torch.arange(120.0)
    matrix = numbers[:12].clone().view(3, 4)
    state: Any = OrderedDict(
        matrix=matrix,
        tied=matrix,
        transposed=matrix.T,
        rows=matrix[1:],
        columns=matrix[:, 1:3],
        stepped=numbers.view(2, 60)[:, 3::25],
        permuted=numbers[5:17].view(2, 3, 2).permute(2, 0, 1),
        parameter=torch.nn.Parameter(matrix.half()),
        bfloat=matrix.bfloat16()[1],
        scalar=numbers[7],
        empty=torch.zeros(0, 3),
        position_ids=torch.arange(4).expand(2, -1),
    )
    state._metadata = OrderedDict({"": {"version": 1}})

    FIXTURES.mkdir(exist_ok=True)
    for name, is_zip in (("zip", True), ("old", False)):
        for suffix, protocol in (("", 2), ("-protocol-4", 4)):
            path = FIXTURES / f"{name}{suffix}.bin"
            torch.save(state, path, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    copies = {name: tensor.detach().clone(memory_format=torch.contiguous_format) for name, tensor in state.items()}
    save_file(copies, FIXTURES / "expected.safetensors")


if __name__ == "__main__":
    main()
